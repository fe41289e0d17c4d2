"""Every family, rope type and quantized format against transformers: on both kinds of kernel, on one rank and two."""

import json
import os

import pytest
import torch

from octavo_worker.checkpoint.quantization.rounding import quantize
from octavo_worker.kernels.interface import Code
from tests.support.ranks import next_logprobs, on_two_ranks
from tests.support.reference import expanded
from tests.support.tiny_models import SAMPLE_TOKENS, SAMPLES, SHAPES, random_model

ON_GPU = bool(os.environ.get("OCTAVO_TEST_CUDA"))
TRITON = {"device": "cuda" if ON_GPU else "interpreter", "max_num_batched_tokens": 8, "enforce_eager": not ON_GPU}
# The window is 5, and the ropes' original context 64. The interpreter is too slow to go past that.
TOKENS = {"cpu": list(range(3, 203)), "triton": list(range(3, 203 if ON_GPU else 10))}

_ORIGINAL = {"original_max_position_embeddings": 64, "rope_theta": 300.0}
ROPES = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "llama3": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_ORIGINAL},
    "yarn": {"rope_type": "yarn", "factor": 64.0, **_ORIGINAL},
    "yarn-tuned": {"rope_type": "yarn", "factor": 64.0, "beta_fast": 4.0, "truncate": False, **_ORIGINAL}
    | {"mscale": 0.7, "mscale_all_dim": 0.3},
}
# A family, changes to its config, and the quantization.
RANDOM = {family: (family, {}, None) for family in SHAPES}
RANDOM |= {name: ("llama", {"rope_parameters": rope}, None) for name, rope in ROPES.items()}
RANDOM |= {f"{family}-{kind}": (family, {}, kind) for family in ("qwen3", "gpt2") for kind in ("int8", "int4")}
FORMATS = sorted(folder.name for folder in SAMPLES.iterdir())
CASES = [*RANDOM, *FORMATS]
# The interpreter takes seconds for each case, so it runs these few unless OCTAVO_TEST_ALL_INTERPRETED is set.
INTERPRETED = ["mistral", "qwen3-int4", "compressed-fp8"]
INTERPRETED_ON_TWO = ["gptq-mixed-with-head"]


def round_in_place(model, quantization):
    for name, weight in model.named_parameters():
        is_table = any(part in name for part in ("embed_tokens", "wte", "lm_head"))
        code = Code.UINT4 if quantization == "int4" and not is_table else Code.UINT8
        if weight.dim() == 2 and "wpe" not in name:
            weight = weight.T if ".c_" in name else weight
            weight.copy_(expanded(quantize(weight, code), code))


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """For a name and a kind of kernel: the arguments of `next_logprobs`, and what it should give."""
    saved = {}

    @torch.no_grad()
    def case(name, kind):
        flags = TRITON if kind == "triton" else {}
        if name in FORMATS:
            return (SAMPLES / name, SAMPLE_TOKENS, flags), json.loads((SAMPLES / name / "logprobs.json").read_text())
        family, changes, quantization = RANDOM[name]
        if name not in saved:
            model, folder = saved[name] = random_model(family, **changes), tmp_path_factory.mktemp(name)
            model.save_pretrained(folder)
            if quantization:
                round_in_place(model, quantization)
        model, folder = saved[name]
        expected = model(torch.tensor([TOKENS[kind]])).logits[0, -1].log_softmax(-1).tolist()
        return (folder, TOKENS[kind], flags | {"quantization": quantization}), expected

    return case


def assert_within_1e_3(found, expected):
    print(f"logprobs differ by at most {max(abs(a - b) for a, b in zip(found, expected, strict=True)):.1e}")
    assert found == pytest.approx(expected, abs=1e-3)


ALL = bool(os.environ.get("OCTAVO_TEST_ALL_INTERPRETED"))
ON_ONE = [(name, "cpu") for name in CASES] + [(name, "triton") for name in (CASES if ON_GPU or ALL else INTERPRETED)]
ON_TWO = [(name, "cpu") for name in CASES] + [(name, "triton") for name in (CASES if ALL else INTERPRETED_ON_TWO)]


@pytest.mark.parametrize(("name", "kind"), ON_ONE)
def test_one_rank(cases, name, kind):
    (model, tokens, flags), expected = cases(name, kind)
    assert_within_1e_3(next_logprobs(model, tokens, **flags), expected)


@pytest.fixture(scope="module")
def two_ranks(cases, tmp_path_factory):
    jobs = {f"{name} {kind}": cases(name, kind)[0] for name, kind in ON_TWO}
    return on_two_ranks(jobs, tmp_path_factory.mktemp("ranks"))


@pytest.mark.skipif(ON_GPU, reason="one GPU cannot hold two ranks")
@pytest.mark.parametrize(("name", "kind"), ON_TWO)
def test_two_ranks(cases, two_ranks, name, kind):
    assert_within_1e_3(two_ranks[f"{name} {kind}"], cases(name, kind)[1])
