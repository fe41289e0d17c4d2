"""Small checkpoints in the layouts that DeepSeek, Z.ai, Moonshot and NVIDIA publish, against their weights expanded."""

import json
from functools import cache, partial

import numpy as np
import pytest
import torch

from tests.support import probes
from tests.support import published_layouts as layouts
from tests.support.ranks import on_two_ranks
from tests.support.tiny_models import edit_config, random_model

PROMPT = list(range(3, 21))
INTERPRETED = {"device": "interpreter", "enforce_eager": True, "max_num_batched_tokens": 32}

_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
_INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
_KIMI = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"0": {"weights": _INT4}}}
# Two ranks cut a block, and a group of 32.
_DEEPSEEK = ("deepseek_v3", {"hidden_size": 160, "moe_intermediate_size": 160})
_EXPERT = r"\.experts\."
# A family and changes to its config; the layouts of its layers; and what its files say of them.
CASES = {
    "deepseek-v3.2": (
        _DEEPSEEK,
        {"_proj": partial(layouts.fp8_blocks, ending=".weight_scale_inv", scale_dtype=torch.float32)},
        {"config.json": {"quantization_config": _FP8}},
    ),
    "deepseek-v4": (
        _DEEPSEEK,
        {
            _EXPERT: layouts.deepseek_fp4,
            "_proj": partial(layouts.fp8_blocks, ending=".scale", scale_dtype=torch.float8_e8m0fnu),
        },
        {"config.json": {"quantization_config": _FP8, "expert_dtype": "fp4"}},
    ),
    "kimi-k2.5": (_DEEPSEEK, {_EXPERT: layouts.packed_int4}, {"config.json": {"quantization_config": _KIMI}}),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    @cache
    def write(case):
        (family, changes), by_pattern, settings = CASES[case]
        expanded = tmp_path_factory.mktemp("expanded")
        quantized = tmp_path_factory.mktemp("quantized") / case
        random_model(family, **changes).save_pretrained(expanded)
        layouts.write_quantized(expanded, quantized, by_pattern)
        edit_config(quantized, **settings.get("config.json", {}))
        if "hf_quant_config.json" in settings:
            (quantized / "hf_quant_config.json").write_text(json.dumps(settings["hf_quant_config.json"]))
        return expanded, quantized

    return write


def job(folder, every_way=False, **flags):
    flags = {"cpu_threads": 1} | flags
    return {"model": folder, "prompt": PROMPT, "new_tokens": 2, "allowed": [9], "every_way": every_way, "flags": flags}


def assert_matches_expanded(found, expanded):
    expected = probes.traces(**job(expanded))
    np.testing.assert_allclose(found["alone"]["logprobs"], expected["alone"]["logprobs"], atol=1e-3, rtol=0)


@pytest.mark.parametrize("case", CASES)
def test_on_a_cpu(folders, case):
    expanded, quantized = folders(case)
    found = probes.traces(**job(quantized, every_way=True))
    assert_matches_expanded(found, expanded)
    probes.assert_same_every_way(found)


@pytest.mark.parametrize("case", CASES)
def test_with_random_weights(folders, case):
    _, quantized = folders(case)
    assert all(-20 < logprob < 0 for logprob in probes.next_logprobs(quantized, PROMPT, load_format="dummy"))


@pytest.mark.exhaustive
def test_on_two_ranks(folders, tmp_path):
    jobs = {
        f"{case} {is_dealt}": job(folders(case)[1], enable_expert_parallel=is_dealt)
        for case in CASES
        for is_dealt in (False, True)
    }
    for name, found in on_two_ranks(jobs, tmp_path, timeout=300).items():
        assert_matches_expanded(found, expanded=folders(name.split()[0])[0])
