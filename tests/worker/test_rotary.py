"""Rotary tables, and the functions that they are made with."""

import json
import math
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from octavo_runtime.errors import StartupError
from octavo_runtime.model_files import ModelFiles
from octavo_worker.layers import portable_math
from octavo_worker.layers.rotary import PlainRope, QueryGrowth, rotary_table
from octavo_worker.models.registry import read_config
from tests.support import probes
from tests.support.tiny_models import SHAPES, random_model

_PRINT_DIGEST = """
import hashlib, torch
from octavo_worker.layers import portable_math, rotary as r

original = {"original_max_position_embeddings": 100}
ropes = [
    r.PlainRope(rope_theta=1e6),
    r.LinearRope(rope_type="linear", factor=3),
    r.Llama3Rope(rope_type="llama3", factor=7, low_freq_factor=1, high_freq_factor=4, **original),
    r.YarnRope(rope_type="yarn", factor=40, truncate=False, **original),
    r.ProportionalRope(rope_type="proportional", partial_rotary_factor=0.25),
]
tables = [r.rotary_table(rope, head_size, 3000) for rope in ropes for head_size in (96, 128)]
factors = {"short_factor": [1.1] * 48, "long_factor": [7.3] * 48, "max_position_embeddings": 4000}
tables.append(r.rotary_table(r.LongRope(rope_type="longrope", **factors, **original), 96, 3000))
tables.append(r.QueryGrowth(llama_4_scaling_beta=0.1, **original).factors(30_000))
tables.append(portable_math.exp(torch.arange(-500, 500) / 77))
print(hashlib.sha256(b"".join(table.numpy().tobytes() for table in tables)).hexdigest())
"""


def test_tables_have_the_same_bits_with_no_vector_instructions(capsys):
    exec(_PRINT_DIGEST, {})
    plain_cpu = {"ATEN_CPU_CAPABILITY": "default", "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-AVX2,-FMA"}
    there = subprocess.check_output([sys.executable, "-c", _PRINT_DIGEST], env=os.environ | plain_cpu, text=True)
    assert there == capsys.readouterr().out


def test_a_table_is_within_a_rounding_of_the_float32_angles_cosines_and_sines():
    length = 2**20 + 3
    frequencies = 1 / torch.tensor([1.0, 10.0, 100.0, 1000.0])
    angles = torch.outer(torch.arange(length, dtype=torch.float32), frequencies).double()
    table = rotary_table(PlainRope(), 8, length)
    assert (table - torch.cat([angles.cos(), angles.sin()], dim=1)).abs().max() < 2**-25 + 1e-9
    assert table[0].tolist() == [1] * 4 + [0] * 4


def test_queries_grow_with_each_whole_original_context():
    factors = QueryGrowth(llama_4_scaling_beta=0.5, original_max_position_embeddings=2).factors(5)
    assert factors.tolist() == pytest.approx([1 + 0.5 * math.log(count) for count in (1, 1, 2, 2, 3)])


def test_exp_is_rounded_once_and_passes_damage_on():
    values = torch.cat([5 * torch.randn(200), torch.tensor([0, 1e30, -1e30, math.inf, math.nan])])
    torch.testing.assert_close(portable_math.exp(values), values.double().exp().float(), rtol=0, atol=0, equal_nan=True)


ORIGINAL_CONTEXT = 48
FACTORS = {"short_factor": [1 + 0.1 * pair for pair in range(9)], "long_factor": [1.5**pair for pair in range(9)]}


def save_phi(folder, **rope):
    """Like Phi-4-mini, it turns three quarters of a head."""
    rope = {"rope_type": "longrope", "rope_theta": 300.0, "partial_rotary_factor": 0.75} | FACTORS | rope
    fields = {"hidden_size": 144, "sliding_window": None, "original_max_position_embeddings": ORIGINAL_CONTEXT}
    model = random_model("phi3", rope_parameters=rope, **fields)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("max_model_len", "prompt_length", "rope"),
    [(None, 44, {}), (128, 70, {}), (128, 70, {"factor": 3.0}), (48, 44, {"attention_factor": 0.7})],
)
@torch.no_grad()
def test_longrope_is_within_1e_3_of_transformers(tmp_path, max_model_len, prompt_length, rope):
    model = save_phi(tmp_path, **rope)
    job = {"prompt": list(range(3, 3 + prompt_length)), "new_tokens": 4, "allowed": [], "every_way": not rope}
    found = probes.traces(tmp_path, **job, flags={"max_model_len": max_model_len})
    expected = model(torch.tensor([found["alone"]["tokens"][:-1]])).logits[0].log_softmax(-1)
    np.testing.assert_allclose(found["alone"]["logprobs"], expected, atol=1e-3, rtol=0)
    if job["every_way"]:
        probes.assert_same_every_way(found)


def test_the_servers_context_chooses_longropes_factors_and_the_handshake_tells(tmp_path):
    save_phi(tmp_path)
    usual, short, long, longer = (probes.load(tmp_path, max_model_len=length) for length in (None, 20, 49, 4096))
    assert usual[1].capacity.max_model_len == ORIGINAL_CONTEXT
    assert usual[1].dtype == short[1].dtype == "float32"
    assert long[1].dtype == longer[1].dtype == "float32, with long rope factors"
    traces = [probes.trace(worker, [3, 4, 5], new_tokens=2) for worker in (usual, short, long, longer)]
    assert traces[0] == traces[1] != traces[2] == traces[3]


def published_phi(folder, **rope):
    fields = SHAPES["phi3"] | {"model_type": "phi3", "vocab_size": 99, "partial_rotary_factor": 0.75}
    fields |= {"original_max_position_embeddings": 64, "full_attn_mod": 1, "interpolate_factor": 1}
    (folder / "config.json").write_text(json.dumps(fields | {"rope_scaling": {"type": "longrope"} | FACTORS | rope}))
    return read_config(ModelFiles.open(str(folder)))


@pytest.mark.parametrize("name", ["longrope", "su"])
def test_longrope_as_published_configs_spell_it(tmp_path, name):
    config = published_phi(tmp_path, type=name)
    assert (config.usual_length, config.context_length) == (64, 4096)
    assert config.rope_parameters.amplitude == pytest.approx(math.sqrt(2))


@pytest.mark.parametrize(
    ("rope", "words"),
    [
        ({"long_factor": [2.0] * 12}, "short_factor and long_factor must each have 9 entries"),
        ({"short_factor": [0] * 9}, "short_factor.0 is 0"),
        ({"long_mscale": 1.2}, "long_mscale is 1.2"),
    ],
)
def test_a_longrope_that_cannot_be_honoured_is_refused_by_name(tmp_path, rope, words):
    with pytest.raises(StartupError, match=words):
        published_phi(tmp_path, **rope)
