"""Every stored tensor is used, known to be harmless, or refused by name."""

import re
import shutil

import pytest
import torch

from octavo_runtime.errors import StartupError
from tests.support import pictures
from tests.support.probes import load, next_logprobs
from tests.support.shapes.basic import GEMMA4_SMALL
from tests.support.tiny_models import edit_config, edit_tensors, save_model

TOKENS = [3, 4, 5]


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


@pytest.mark.parametrize(
    "name",
    ["linear.weight", "lm_head.bias", "layers.0.self_attn.q_norm.weight", "layers.0.mlp.up_proj.pre_quant_scale"],
)
def test_a_tensor_that_nothing_reads_is_refused(folder, name):
    edit_tensors(folder, {name: torch.ones(2)})
    with pytest.raises(StartupError, match=f"does not use: {re.escape(name)}$"):
        load(folder)


def test_a_draft_with_a_tensor_that_nothing_reads_is_refused(folder, tiny_llama):
    edit_tensors(folder, {"fc.weight": torch.ones(2)})
    with pytest.raises(StartupError, match=r"does not use: fc\.weight"):
        load(tiny_llama, speculative_config={"model": str(folder)})


@pytest.mark.parametrize("family", ["llama", "glm4_moe"])
def test_a_layer_is_left_out_only_by_an_override(tmp_path, family):
    save_model(tmp_path, family)
    assert next_logprobs(tmp_path, TOKENS, hf_overrides={"num_hidden_layers": 1}) != next_logprobs(tmp_path, TOKENS)
    edit_config(tmp_path, num_hidden_layers=1)
    with pytest.raises(StartupError, match=r"does not use: layers\.1\..* more$"):
        load(tmp_path)


@pytest.mark.parametrize("part", ["blocks.1.norm1", "blocks.0.attn.q_norm", "post_projection"])
def test_a_tower_that_runs_uses_all_its_tensors(tmp_path, part):
    pictures.save_vision_model(tmp_path, "qwen3_vl")
    edit_tensors(tmp_path, {f"model.visual.{part}.weight": torch.ones(16)})
    with pytest.raises(StartupError, match=f"does not use: visual.{part}"):
        load(tmp_path)
    assert not load(tmp_path, language_model_only=True)[1].image_settings


def test_a_scale_that_is_beside_no_weight_is_part_of_the_model(folder):
    edit_tensors(folder, {"model.layers.0.mlp.output_scale": torch.ones(1)})
    with pytest.raises(StartupError, match=r"does not use: layers\.0\.mlp\.output_scale"):
        load(folder)


def test_harmless_tensors_change_nothing(folder, tiny_llama):
    attention = "model.layers.0.self_attn"
    parts = ["rotary_emb.inv_freq", "k_scale", "q_proj.input_scale", "q_proj.activation_scale"]
    names = [f"{attention}.{part}" for part in parts]
    names += ["mtp.fc.weight", "model.layers.2.eh_proj.weight", "model.layers.2.input_layernorm.weight"]
    edit_tensors(folder, dict.fromkeys(names, torch.ones(1)) | {"lm_head.bias": torch.zeros(9)})
    assert next_logprobs(folder, TOKENS) == next_logprobs(tiny_llama, TOKENS)


def test_gemma_4_may_store_keys_for_layers_that_share_them(tmp_path):
    expected = next_logprobs(save_model(tmp_path, "gemma4_text", **GEMMA4_SMALL), TOKENS)
    last = GEMMA4_SMALL["num_hidden_layers"] - 1
    edit_tensors(tmp_path, {f"model.layers.{last}.self_attn.k_proj.weight": torch.ones(2)})
    assert next_logprobs(tmp_path, TOKENS) == expected


def test_an_untied_model_needs_a_head_only_to_generate(folder):
    edit_tensors(folder, {"lm_head.weight": None})
    with pytest.raises(StartupError, match=r"lacks the tensor lm_head\.weight"):
        load(folder)
    assert load(folder, runner="pooling", max_model_len=64)[1].capacity.vector_size == 72
