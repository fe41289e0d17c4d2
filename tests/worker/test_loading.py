"""Model folders, through the worker's own loading path."""

import json
import shutil
from pathlib import Path

import psutil
import pytest
import torch

from octavo_proto.steps import Sampling
from octavo_runtime.errors import StartupError
from octavo_runtime.model_files import ModelFiles
from octavo_worker.config import read_config
from tests.support.in_process import generate, load
from tests.support.tiny_models import VOCAB_SIZE, reference_logprobs, save_model

TOKENS = list(range(3, 203))


def assert_matches_transformers(folder, reference=None, tolerance=1e-3, **settings):
    ((output,),) = generate(load(folder, device="cpu", **settings), [(TOKENS, 1, Sampling(logprobs=VOCAB_SIZE))])
    expected = reference_logprobs(str(reference or folder), [TOKENS])[0][-1]
    assert output.logprobs.top_logprobs == pytest.approx(expected[output.logprobs.top_tokens].tolist(), abs=tolerance)


def edit_config(folder, **changes):
    path = Path(folder) / "config.json"
    fields = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({name: value for name, value in fields.items() if value is not None}))


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32])
def test_each_family_and_stored_type(tmp_path, family, stored):
    assert_matches_transformers(save_model(tmp_path, family, stored), dtype="float32", block_size=32)


def test_a_16_bit_cache_stays_close(tmp_path):
    assert_matches_transformers(save_model(tmp_path, dtype=torch.float16), tolerance=2e-2)


def test_both_spellings_of_rope(tmp_path):
    new = save_model(tmp_path / "new", rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    old = shutil.copytree(new, tmp_path / "old")
    edit_config(old, rope_parameters=None, rope_theta=500)
    assert_matches_transformers(new)
    assert_matches_transformers(old, reference=new)


def test_the_index_decides_among_shards(tmp_path, tiny_llama):
    save_model(tmp_path, max_shard_size="200KB")
    (tmp_path / "model.safetensors").write_bytes(b"stray")
    assert_matches_transformers(tmp_path, reference=tiny_llama)


def test_stored_tensors_decide_about_tied_embeddings(folder, tiny_llama, caplog):
    edit_config(folder, tie_word_embeddings=True)
    assert_matches_transformers(folder, reference=tiny_llama)
    assert "tie_word_embeddings" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["BertModel"]}, "BertModel.*LlamaForCausalLM, GPT2LMHeadModel"),
        ({"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ({"rope_scaling": {"type": "longrope"}}, "'longrope'"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quantized"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_hidden_layers": 3}, "lacks the tensor layers.2"),
        ({"intermediate_size": 99}, r"gate_proj.weight is \[100, 72\].*\[99, 72\]"),
    ],
)
def test_a_config_that_we_cannot_honour_is_refused_by_name(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(StartupError, match=message):
        load(folder)


def test_a_cut_off_file_is_named(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(StartupError, match=r"cannot read model\.safetensors"):
        load(folder)


def test_the_context_is_shortened_to_the_pool_unless_it_was_asked_for(tiny_llama):
    assert load(tiny_llama, num_gpu_blocks_override=4)[1].capacity.max_model_len == 64
    with pytest.raises(StartupError, match=r"holds 64 tokens.*context of 65"):
        load(tiny_llama, num_gpu_blocks_override=4, max_model_len=65)
    with pytest.raises(StartupError, match=r"5000.*4096"):
        load(tiny_llama, max_model_len=5000)


def test_the_pool_is_not_touched_until_used(tiny_llama):
    load(tiny_llama)
    before = psutil.Process().memory_info().rss
    loaded = load(tiny_llama, kv_cache_memory_bytes="1G")
    assert psutil.Process().memory_info().rss - before < loaded[1].capacity.num_blocks * 16 * 100


def test_dummy_weights_need_no_file_and_are_the_same_each_time(folder):
    (folder / "model.safetensors").unlink()
    first, second = (generate(load(folder, load_format="dummy"), [(TOKENS, 3, Sampling(logprobs=1))]) for _ in range(2))
    assert first == second
    assert all(-20 < output.logprobs.logprob < 0 for output in first[0])


def test_the_built_in_shapes_have_the_named_sizes():
    counts = [read_config(ModelFiles.open(f"shape:{name}")).parameter_count for name in ("llama-3.1-8b", "qwen3-0.6b")]
    assert counts == pytest.approx([8.03e9, 0.596e9], rel=1e-3)


def test_weights_that_do_not_fit_are_refused_before_they_are_read(folder):
    edit_config(folder, num_hidden_layers=10**8)
    with pytest.raises(StartupError, match=r"the weights take 1\d{4}.\d GiB on each rank, and .* GiB are usable"):
        load(folder)
