"""Small checkpoints in the layouts that DeepSeek, Z.ai, Moonshot and NVIDIA publish, against their weights expanded."""

import json
from functools import cache, partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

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
_WIDTHS = {"hidden_size": 160, "moe_intermediate_size": 160}
_FLOAT32_BLOCKS = partial(layouts.fp8_blocks, ending=".weight_scale_inv", scale_dtype=torch.float32)
_BUT_THE_INDEXERS_WEIGHTS = r"(?<!weights)_proj|\.wk|\.wq_b"
# Two ranks cut a group of 16, as eight do in Nemotron 3 Nano's 1856.
_NEMOTRON_WIDTHS = {"hidden_size": 80, "moe_intermediate_size": 48, "moe_shared_expert_intermediate_size": 112}
_NEMOTRON = ("nemotron_h", _NEMOTRON_WIDTHS | {"moe_latent_size": None})
_LATENT_NEMOTRON = ("nemotron_h", _NEMOTRON_WIDTHS | {"moe_latent_size": 32})
_MIXED = {
    "backbone.layers.0.mixer.in_proj": {"quant_algo": "FP8"},
    "backbone.layers.1.mixer.experts": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
}
_EXPERT = r"\.experts\."


def by_modelopt(algorithm, **settings):
    return {
        "hf_quant_config.json": {"quantization": {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", **settings}}
    }


# A family and changes to its config; the layouts of its layers; and what its files say of them.
CASES = {
    "deepseek-v3.2": (
        ("deepseek_v32", _WIDTHS),
        {_BUT_THE_INDEXERS_WEIGHTS: _FLOAT32_BLOCKS},
        {"config.json": {"quantization_config": _FP8}},
    ),
    "glm-5.2": (
        ("glm_moe_dsa", _WIDTHS),
        {_BUT_THE_INDEXERS_WEIGHTS: _FLOAT32_BLOCKS},
        {"config.json": {"quantization_config": _FP8 | {"modules_to_not_convert": ["model.layers.1.mlp.gate"]}}},
    ),
    "deepseek-v4": (
        ("deepseek_v4", _WIDTHS),
        {
            _EXPERT: layouts.deepseek_fp4,
            r"\.w[123]$|\.w[qo]_[ab]|attn\.wkv": partial(
                layouts.fp8_blocks, ending=".scale", scale_dtype=torch.float8_e8m0fnu
            ),
        },
        {"config.json": {"quantization_config": _FP8, "expert_dtype": "fp4"}},
    ),
    "kimi-k2.5": (
        ("deepseek_v3", _WIDTHS),
        {_EXPERT: layouts.packed_int4},
        {"config.json": {"quantization_config": _KIMI}},
    ),
    "nemotron-fp8": (_LATENT_NEMOTRON, {"_proj": layouts.modelopt_fp8}, by_modelopt("FP8")),
    "nemotron-nvfp4": (
        _NEMOTRON,
        {r"experts\.|\.in_proj": layouts.modelopt_nvfp4},
        by_modelopt("NVFP4", group_size=16, exclude_modules=["lm_head", "backbone.layers.2.mixer.q_proj"]),
    ),
    "nemotron-mixed": (
        _NEMOTRON,
        {r"experts\.|lm_head": layouts.modelopt_nvfp4, r"\.(in|out)_proj": layouts.modelopt_fp8},
        by_modelopt("MIXED_PRECISION", quantized_layers=_MIXED),
    ),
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
@pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered:RuntimeWarning")  # in rows of padding
@pytest.mark.parametrize("case", ["nemotron-fp8", "nemotron-nvfp4"])
def test_experts_with_no_gate_in_triton(folders, case):
    expanded, quantized = folders(case)
    assert_matches_expanded(probes.traces(**job(quantized, **INTERPRETED)), expanded)


def test_fused_experts_with_no_gate_give_the_bits_of_separate_ones(tmp_path):
    model = random_model("nemotron_h")
    model.save_pretrained(tmp_path / "separate")
    model.save_pretrained(tmp_path / "fused", save_original_format=False)
    assert "model.layers.1.mixer.experts.up_proj" in load_file(tmp_path / "fused" / "model.safetensors")
    assert probes.next_logprobs(tmp_path / "fused", PROMPT) == probes.next_logprobs(tmp_path / "separate", PROMPT)


@pytest.mark.exhaustive
def test_on_two_ranks(folders, tmp_path):
    jobs = {
        f"{case} {is_dealt}": job(folders(case)[1], enable_expert_parallel=is_dealt)
        for case in CASES
        for is_dealt in (False, True)
    }
    for name, found in on_two_ranks(jobs, tmp_path, timeout=300).items():
        assert_matches_expanded(found, expanded=folders(name.split()[0])[0])
