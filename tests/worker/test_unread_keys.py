"""Keys of config.json that a family does not read."""

import dataclasses
import json
import re

import pytest
import transformers

from octavo_runtime.errors import StartupError
from octavo_runtime.model_files import ModelFiles
from octavo_worker.models import registry
from octavo_worker.models.registry import FAMILIES, read_config

# Of the keys that transformers' classes declare, those that change no logit and no vector.
IDLE_IN_TRANSFORMERS = re.compile(
    r".*(dropout|dropout_prob|pdrop|_token_id)|summary_.*|router_aux_loss_coef|router_jitter_noise|output_router_logits"
    r"|pretraining_tp|reorder_and_upcast_attn"
    # Nemotron-H's choice of kernels, its first weights, and a width that follows from its heads.
    r"|use_mamba_kernels|chunk_size|mamba_ssm_cache_dtype|moe_shared_expert_overlap|residual_in_fp32|num_logits_to_keep"
    r"|time_step_(min|max|floor)|expand"
)


def config_with(folder, family, overrides=None, **keys):
    fields = transformers.AutoConfig.for_model(family).to_dict()
    fields.get("text_config", fields).update(keys)
    (folder / "config.json").write_text(json.dumps(fields))
    return read_config(ModelFiles(name="model", folder=folder, overrides=overrides or {}))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_reads_every_key_that_transformers_declares_for_it(family):
    def declared(config_class):
        return {field.name for field in dataclasses.fields(config_class)}

    model_type = (family.text_model_type or family.model_type).replace("kimi_k2", "deepseek_v3")  # as transformers does
    theirs = declared(transformers.CONFIG_MAPPING[model_type])
    unread = theirs - declared(transformers.PreTrainedConfig) - registry._names_read(family)
    assert [name for name in unread if not IDLE_IN_TRANSFORMERS.fullmatch(name)] == []


@pytest.mark.parametrize(
    ("family", "name", "value"),
    [
        ("llama", "attn_logit_softcapping", 50.0),
        ("llama", "sliding_window", 64),
        ("llama", "layer_types", ["full_attention", "sliding_attention"]),
        ("llama", "no_rope_layers", [1, 1, 1, 0]),
        ("llama", "use_rope", False),
        ("llama", "position_embedding_type", "alibi"),
        ("llama", "attention_multiplier", 1.0),
        ("llama", "layer_norm_eps", 1e-3),
        ("llama", "scale_emb", 12),
        ("mistral", "use_qk_norm", True),
        ("qwen3", "per_layer_config", {"1": {"head_dim": 8}}),
        ("qwen3_moe", "moe_topk", 3),
        ("gpt2", "rope_theta", 500.0),
        ("gpt2", "num_attention_heads", 6),
        ("qwen3_5", "attention_chunk_size", 64),
        ("gemma3", "logit_scale", 0.5),
    ],
)
def test_a_key_that_asks_for_other_arithmetic_is_refused(tmp_path, family, name, value):
    with pytest.raises(StartupError, match=f"{name} is"):
        config_with(tmp_path, family, **{name: value})


@pytest.mark.parametrize(
    "keys",
    [
        {"unsloth_version": "2025.1", "use_flash_attn": True, "attention_softmax_in_fp32": True, "max_grad_norm": 2},
        {"sliding_window": None, "clip_qkv": None, "alibi": False, "logit_scale": 1.0, "layer_norm_eps": 1e-6},
        {"sliding_window": 64, "use_sliding_window": False, "max_window_layers": 28},
        {"sliding_window": 2048, "layer_types": ["full_attention"] * 32},
    ],
)
def test_keys_that_ask_for_nothing_are_skipped(tmp_path, keys):
    assert config_with(tmp_path, "llama", **keys) == config_with(tmp_path, "llama")


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_qwen3_coders_keys_say_what_its_family_does_anyway(tmp_path, family):
    keys = {"use_qk_norm": True, "qkv_bias": False}
    assert config_with(tmp_path, family, **keys) == config_with(tmp_path, family)


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_the_refusal_gives_the_override_that_clears_a_leftover(tmp_path, family):
    with pytest.raises(StartupError) as refusal:
        config_with(tmp_path, family, logit_scale=2, alibi=True)
    cleared = json.loads(str(refusal.value).split("'")[-2])
    assert config_with(tmp_path, family, cleared, logit_scale=2, alibi=True) == config_with(tmp_path, family)
    with pytest.raises(StartupError, match="logit_scale is 3"):
        config_with(tmp_path, family, {"logit_scale": 3}, logit_scale=2)
