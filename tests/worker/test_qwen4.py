"""Qwen4's table of n-grams as checkpoints store it, its cached state, and its configs."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from octavo_runtime.errors import StartupError
from octavo_runtime.model_files import ModelFiles
from octavo_worker.checkpoint.quantization.formats import choose_quantization
from octavo_worker.models.registry import read_config
from tests.support import drafts, probes
from tests.support.guided import Run
from tests.support.tiny_models import SHAPES, edit_config, edit_tensors, random_model, sentencepiece_tokenizer

FAMILY = "qwen4_exp_text"
NGRAMS = "model.layers.0.ple.ple_embedding"
TABLE = f"{NGRAMS}.ngram_embedding"
TOKENS = [5, 6, 7, 2, 8, 9, 2, 2, 10, 11, 12, 13]  # 2 is the end token


@pytest.fixture
def model(tmp_path):
    model = random_model(FAMILY, ple_layer_ids=[1], num_hidden_layers=2, layer_types=None, full_attention_interval=2)
    model.save_pretrained(tmp_path)
    return model.requires_grad_(False)


def stored_parts(folder):
    return {name: part for name, part in load_file(folder / "model.safetensors").items() if name.startswith(TABLE)}


def assert_matches(folder, model):
    found = probes.trace(probes.load(folder), TOKENS, new_tokens=1)["logprobs"]
    np.testing.assert_allclose(found, model(torch.tensor([TOKENS])).logits[0].log_softmax(-1), atol=1e-3, rtol=0)


def test_a_table_in_fp8_has_one_scale_for_all_its_parts(tmp_path, model):
    table = model.get_parameter(f"{TABLE}.weight")
    table.copy_((table / 0.003).to(torch.float8_e4m3fn).float() * 0.003)
    codes = {name: (part / 0.003).to(torch.float8_e4m3fn) for name, part in stored_parts(tmp_path).items()}
    assert len(codes) == 5
    edit_config(tmp_path, ple_embedding_dtype="float8_e4m3fn")
    edit_tensors(tmp_path, codes)
    with pytest.raises(StartupError, match=r"shard_0.weight is torch.float8_e4m3fn"):
        probes.load(tmp_path)
    edit_tensors(tmp_path, {f"{TABLE}.weight_scale": torch.tensor([0.003])})
    assert_matches(tmp_path, model)
    assert np.isfinite(probes.trace(probes.load(tmp_path, load_format="dummy"), TOKENS, new_tokens=1)["logprobs"]).all()


def test_a_whole_table_with_its_own_hashes_and_leftovers_from_training(tmp_path, model):
    hashes = {f"{NGRAMS}.{name}": buffer for name, buffer in model.get_submodule(NGRAMS).named_buffers()}
    for buffer in hashes.values():
        buffer.copy_(buffer.flip(0))
    leftovers = [f"{NGRAMS}.hashstats_count", "model.hyper_connection_mixer.block_inject_weight.weight"]
    whole = dict.fromkeys(stored_parts(tmp_path)) | {f"{TABLE}.weight": model.get_parameter(f"{TABLE}.weight")}
    edit_tensors(tmp_path, whole | hashes | dict.fromkeys(leftovers, torch.ones(1)))
    assert_matches(tmp_path, model)


@drafts.at_any_cost()
def test_rejected_drafts_and_a_cached_prefix_leave_the_ngrams_and_their_convolution_as_they_are(tmp_path, model):
    """The requests run past a span, after which the windows' first blocks are freed."""
    sentencepiece_tokenizer().save_pretrained(tmp_path)
    request = {"prompt": [7, 8, 9, 2, 7, 8, 8] * 20, "temperature": 0, "allowed_tokens": [7, 8, 9]}
    request |= {"frequency_penalty": 0.05}
    plain = Run(probes.load(tmp_path), tmp_path).add(0, 40, **request).finish()
    worker = probes.load(tmp_path, speculative_config={"method": "ngram"})
    speculating = Run(worker, tmp_path).add(0, 40, **request).finish().add(1, 40, **request).finish()
    assert 0 < speculating.accepted < speculating.scheduler._totals.draft_tokens
    assert speculating.scheduler._totals.prefix_cache_hits == 128
    assert speculating.logprobs[0] == speculating.logprobs[1] == plain.logprobs[0]


def test_with_no_indexer_every_token_is_attended_to(tmp_path, model):
    """The tokens are within the reference's budget."""
    edit_config(tmp_path, **{name: None for name in SHAPES[FAMILY] if name.startswith("indexer_")})
    edit_tensors(tmp_path, {name: None for name in model.state_dict() if ".indexer." in name})
    assert_matches(tmp_path, model)


def config_of(folder, **changes):
    fields = SHAPES[FAMILY] | {"model_type": FAMILY, "vocab_size": 99, "eos_token_id": [2, 3]} | changes
    (folder / "config.json").write_text(json.dumps(fields))
    return read_config(ModelFiles.open(str(folder)))


def with_a_real_table(folder, **changes):
    """Qwen3.8-Flash-Next's has 320,001,536 rows of 160."""
    real = {"ngram_vocab_size_base": 20_000_000, "heads_per_ngram": 8, "make_ngram_vocab_size_divisible_by": 128}
    return config_of(folder, **real, ple_layer_ids=[1], ple_embed_dim=2560, split_ngram_parts=128, **changes)


@pytest.mark.parametrize(
    ("flag", "changes", "gib"),
    [
        ("int4", {}, 95),
        ("int4", {"ple_embedding_dtype": "float8_e4m3fn"}, 48),
        (None, {"quantization_config": {"quant_method": "awq"}}, 95),
        (None, {"quantization_config": {"quant_method": "fp8"}}, 48),
        (None, {"quantization_config": {"quant_method": "fp8", "ignored_layers": [TABLE]}}, 95),
    ],
)
def test_a_table_takes_the_memory_of_its_stored_type(tmp_path, flag, changes, gib):
    config = with_a_real_table(tmp_path, **changes)
    quantization = choose_quantization(flag, config.quantization_config)
    assert round(quantization.weight_bytes(config.parameters, itemsize=2) / 2**30) == gib


def test_the_size_of_a_table_is_known_without_its_memory(tmp_path):
    with_table = with_a_real_table(tmp_path)
    added = with_table.parameters.total - config_of(tmp_path, ple_layer_ids=[]).parameters.total
    assert added == 320_001_536 * 160 + 5 * 72 * 2560


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"eos_token_id": None}, "ple_layer_ids needs an eos_token_id"),
        ({"ple_embed_dim": 35}, "ple_embed_dim is not a multiple"),
        ({"ple_embedding_dtype": "nvfp4"}, "ple_embedding_dtype is 'nvfp4'"),
        ({"indexer_budget": None}, "indexer_n_heads needs indexer_budget"),
        ({"indexer_budget": 13}, "indexer_budget is not a multiple"),
        ({"indexer_compress_ratio": 3}, "indexer_compress_ratio is 3"),
        ({"indexer_kv_heads": 2}, "indexer_kv_heads is 2"),
        ({"indexer_head_dim": 8}, "indexer_head_dim is less than"),
        ({"output_gate_type": "tanh"}, "output_gate_type is 'tanh'"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, changes, words):
    with pytest.raises(StartupError, match=words):
        config_of(tmp_path, **changes)
