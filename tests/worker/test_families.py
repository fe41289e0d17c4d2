"""What each family makes of its config.json."""

import json

import pytest
import transformers

from octavo_runtime.errors import StartupError
from octavo_runtime.model_files import ModelFiles
from octavo_worker.models.registry import FAMILIES, read_config
from tests.support.shapes.basic import GEMMA4_EXPERTS, GEMMA4_SMALL
from tests.support.tiny_models import NESTED, SHAPES, edit_config, random_model


def test_every_family_has_a_shape_to_test():
    assert {family.model_type for family in FAMILIES if not family.is_encoder} == {*SHAPES, *NESTED}


@pytest.mark.parametrize("family", SHAPES)
def test_a_config_with_only_its_sizes_has_transformers_defaults(tmp_path, family):
    sizes = {"vocab_size": 99, "hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 4}
    sizes = {} if family == "gpt2" else sizes | {"num_attention_heads": 32}
    configs = []
    for fields in (sizes, transformers.AutoConfig.for_model(family, **sizes).to_dict()):
        (tmp_path / "config.json").write_text(json.dumps(fields | {"model_type": family}))
        config = read_config(ModelFiles.open(str(tmp_path)))
        windows = [config.window(index) for index in range(3)] if sizes else []
        spelt_two_ways = {"sliding_window", "layer_types", "head_dim", "num_key_value_heads", "mlp_only_layers"}
        spelt_two_ways |= {"per_layer_config", "mlp_layer_types", "no_rope_layers", "indexer_types"}
        configs.append((config.model_dump(exclude=spelt_two_ways), windows, config.heads))
    assert configs[0] == configs[1]


@pytest.mark.parametrize(
    ("family", "changes"),
    [*((family, {}) for family in SHAPES), ("gemma4_text", GEMMA4_EXPERTS), ("gemma4_text", GEMMA4_SMALL)],
)
def test_a_dry_run_counts_the_matrices_that_transformers_has(tmp_path, family, changes):
    model = random_model(family, **changes)
    model.config.save_pretrained(tmp_path)
    counts = {"layers": 0, "tables": 0}
    for name, weight in model.named_parameters():
        if weight.dim() > 1 and not name.endswith(("_bias", "conv1d.weight", "fn")):  # kept as plain tensors
            is_table = any(part in name for part in ("embed_tokens", "embeddings", "lm_head", "wte", "wpe"))
            counts["tables" if is_table else "layers"] += weight.numel()
    by_layer, tables, _ = read_config(ModelFiles.open(str(tmp_path))).parameters
    assert {"layers": sum(by_layer.values()), "tables": tables} == counts


@pytest.mark.parametrize("family", ["mixtral", "phi3", "qwen3_moe"])
def test_a_family_with_one_window_for_all_layers_refuses_other_layer_types(tmp_path, family):
    transformers.AutoConfig.for_model(family, **SHAPES[family]).save_pretrained(tmp_path)
    edit_config(tmp_path, layer_types=["sliding_attention", "sliding_attention"])
    assert read_config(ModelFiles.open(str(tmp_path))).window(0) == 5
    edit_config(tmp_path, layer_types=["full_attention", "sliding_attention"])
    with pytest.raises(StartupError, match="layer_types"):
        read_config(ModelFiles.open(str(tmp_path)))


@pytest.mark.parametrize("keys", [{}, {"no_rope_layer_interval": 3}, {"no_rope_layers": [0, 1, 1, 0, 0, 1]}])
def test_smollm3_finds_its_layers_without_rope_as_transformers_does(tmp_path, keys):
    """A config that transformers saves has both lists, so the other tests never derive them."""
    fields = SHAPES["llama"] | {"vocab_size": 99, "num_hidden_layers": 6, "pad_token_id": 0}
    fields |= {"use_sliding_window": True, "sliding_window": 5} | keys
    (tmp_path / "config.json").write_text(json.dumps(fields | {"model_type": "smollm3"}))
    config = read_config(ModelFiles.open(str(tmp_path)))
    expected = transformers.AutoConfig.for_model("smollm3", **fields)
    assert list(map(config.has_rope, range(6))) == expected.no_rope_layers
    assert list(map(config.window, range(6))) == [5 * (kind == "sliding_attention") for kind in expected.layer_types]
