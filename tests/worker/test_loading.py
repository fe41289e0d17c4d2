"""Model folders, through the worker's own loading path."""

import json
import os
import shutil

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from octavo_proto.steps import Sampling
from octavo_runtime.errors import StartupError
from octavo_runtime.model_files import ModelFiles
from octavo_worker.checkpoint import checksum
from octavo_worker.models.registry import read_config
from tests.support.in_process import generate, load
from tests.support.probes import next_logprobs
from tests.support.shapes.basic import VOCAB_SIZE
from tests.support.tiny_models import SAMPLES, convert_to_bin, edit_config, reference_logprobs, save_model

TOKENS = list(range(3, 203))


def assert_matches_transformers(folder, reference=None, tolerance=1e-3, **settings):
    ((output,),) = generate(load(folder, device="cpu", **settings), [(TOKENS, 1, Sampling(logprobs=VOCAB_SIZE))])
    expected = reference_logprobs(str(reference or folder), [TOKENS])[0][-1]
    assert output.logprobs.top_logprobs == pytest.approx(expected[output.logprobs.top_tokens].tolist(), abs=tolerance)


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32])
def test_each_family_and_stored_type(tmp_path, family, stored):
    assert_matches_transformers(save_model(tmp_path, family, stored), dtype="float32", block_size=32)


def test_a_16_bit_cache_stays_close(tmp_path):
    assert_matches_transformers(save_model(tmp_path, dtype=torch.float16), tolerance=2e-2)


@pytest.mark.parametrize(
    "scaling", [{}, {"type": "linear", "factor": 2.0}, {"rope_type": "yarn", "factor": 4.0}], ids=str
)
def test_both_spellings_of_rope_give_identical_logprobs(tmp_path, scaling):
    kind = scaling.get("type", scaling.get("rope_type", "default"))
    parameters = {"rope_type": kind, "rope_theta": 500.0} | ({"factor": scaling["factor"]} if scaling else {})
    new = save_model(tmp_path / "new", rope_parameters=parameters)
    old = shutil.copytree(new, tmp_path / "old")
    edit_config(old, rope_parameters=None, rope_theta=500, rope_scaling=scaling or None)
    assert_matches_transformers(new)
    assert next_logprobs(old, TOKENS) == next_logprobs(new, TOKENS)
    assert load(old)[1].capacity.max_model_len == 4096 * scaling.get("factor", 1)


def test_a_scaling_added_beside_rope_parameters_keeps_their_base(folder):
    edit_config(folder, rope_parameters={"rope_theta": 1e6}, rope_scaling={"type": "yarn", "factor": 4.0})
    assert "1000000" in read_config(ModelFiles.open(str(folder))).model_dump_json()


def test_a_stale_index_hides_no_weights_and_pickles_can_be_refused(folder):
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "gone.safetensors"}}')
    assert_matches_transformers(folder)
    (folder / "model.safetensors.index.json").unlink()
    convert_to_bin(folder)
    with pytest.raises(StartupError, match=r"has no model\.safetensors"):
        load(folder, load_format="safetensors")


def test_qwens_window_as_transformers_4_writes_it(tmp_path):
    expected = next_logprobs(save_model(tmp_path, "qwen2"), TOKENS)
    edit_config(tmp_path, layer_types=None)
    assert next_logprobs(tmp_path, TOKENS) == expected
    edit_config(tmp_path, use_sliding_window=False)
    assert_matches_transformers(tmp_path)
    assert next_logprobs(tmp_path, TOKENS) != expected


@pytest.mark.parametrize(("shard_size", "zipped"), [("1GB", True), ("200KB", True), ("1GB", False)])
def test_bin_files(tmp_path, tiny_llama, shard_size, zipped):
    convert_to_bin(save_model(tmp_path, max_shard_size=shard_size), _use_new_zipfile_serialization=zipped)
    assert next_logprobs(tmp_path, TOKENS) == next_logprobs(tiny_llama, TOKENS)


def test_a_bin_file_whose_tensors_are_views_of_one_another(folder, tiny_llama):
    tensors = {name: tensor.t().contiguous().t() for name, tensor in load_file(folder / "model.safetensors").items()}
    pair = [f"model.layers.0.mlp.{part}_proj.weight" for part in ("gate", "up")]
    tensors |= zip(pair, torch.stack([tensors[name] for name in pair]), strict=True)
    torch.save(tensors, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert next_logprobs(folder, TOKENS) == next_logprobs(tiny_llama, TOKENS)


def test_no_code_in_a_bin_file_runs(folder):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(folder / "made"),)

    (folder / "model.safetensors").unlink()
    torch.save({"weight": MakesAFolder()}, folder / "pytorch_model.bin")
    with pytest.raises(StartupError, match=r"pytorch_model\.bin.*runs no code"):
        load(folder)
    assert not (folder / "made").exists()


def test_names_without_the_prefix_in_a_read_only_folder(folder, tiny_llama):
    tensors = {name.removeprefix("model."): tensor for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors")
    for path in (*folder.iterdir(), folder):
        path.chmod(0o555)
    before = sorted(folder.iterdir())
    assert next_logprobs(folder, TOKENS) == next_logprobs(tiny_llama, TOKENS)
    assert sorted(folder.iterdir()) == before


@pytest.mark.parametrize("dropped", ["lm_head.weight", "model.embed_tokens.weight"])
def test_one_stored_table_serves_as_both(folder, dropped):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors, folder / "model.safetensors")
    expected = next_logprobs(folder, TOKENS)
    del tensors[dropped]
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, tie_word_embeddings=True)
    assert next_logprobs(folder, TOKENS) == expected


def test_a_missing_shard_is_named(tmp_path):
    save_model(tmp_path, max_shard_size="200KB")
    (shard := next(tmp_path.glob("model-00002*"))).unlink()
    with pytest.raises(StartupError, match=f"has no {shard.name}"):
        load(tmp_path)


def test_every_byte_of_every_file_counts_in_the_checksum(tmp_path, monkeypatch):
    monkeypatch.setattr(checksum, "_PIECE_BYTES", 16)
    monkeypatch.setattr(checksum, "_READ_BYTES", 4)
    paths = [tmp_path / "first", tmp_path / "second"]

    def of(content, threads=2):
        paths[0].write_bytes(content[:32])
        paths[1].write_bytes(content[32:])
        return checksum.Checksum(paths, threads).wait()

    changed = {of(bytes(place) + b"\x01" + bytes(69 - place)) for place in range(70)}
    assert len(changed | {of(bytes(70))}) == 71
    assert of(bytes(70), threads=1) == of(bytes(70))


def test_a_worker_names_its_weights_and_their_quantization(folder, tmp_path):
    def identity(model, **flags):
        info = load(model, **flags)[1]
        return info.weights_hash, info.quantization

    (plain, none), int4 = identity(folder), identity(folder, quantization="int4")
    assert (none, int4) == ("", (plain, "int4"))
    (folder / "stray.safetensors").write_bytes(b"stray")
    assert identity(folder) == (plain, "")
    assert identity(save_model(tmp_path / "other", dtype=torch.float16))[0] != plain
    assert identity(SAMPLES / "awq")[1] == identity(SAMPLES / "awq", quantization="awq_marlin")[1] == "awq"
    assert identity(SAMPLES / "awq", load_format="dummy") == ("dummy", "awq")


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
        ({"architectures": ["T5Model"]}, "T5Model.*GPT2LMHeadModel, .*LlamaForCausalLM"),
        ({"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ({"rope_scaling": {"type": "dynamic"}}, "'dynamic'.*'linear', 'llama3', 'yarn'"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta is 0.1"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"is_causal": False}, "is_causal is False"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention is True"),
        ({"model_type": "mistral", "architectures": ["MistralForCausalLM"]}, "attention_bias is True"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "'bitsandbytes'.*'gptq', 'awq', 'compressed-t"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, "bits is 3.*4 or 8"),
        ({"quantization_config": {"quant_method": "awq", "version": "GEMV"}}, "version is 'gemv'.*'gemm'"),
        ({"quantization_config": {"quant_method": "fp8", "fmt": "e5m2"}}, "fmt is 'e5m2'"),
        ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}}, "'NVFP4_AWQ'"),
        ({"quantization": {"bits": 4}}, "quant_method is '\\(none"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_hidden_layers": 3}, "lacks the tensor layers.2"),
        ({"intermediate_size": 99}, r"gate_proj.weight is \[100, 72\].*\[99, 72\]"),
    ],
)
def test_a_config_that_we_cannot_honour_is_refused_by_name(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(StartupError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": "marlin-24"}, "'marlin-24'.*'pack-quantized'"),
        ({"transform_config": {"config_groups": {"R1": {}}}}, "transform_config"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ({"config_groups": {"a": {"weights": {"num_bits": 4, "type": "float"}}}}, "only symmetric FP8"),
        ({"config_groups": {"a": {"weights": {"num_bits": 4, "group_size": 16}}}}, "q_proj.*fit no config group"),
    ],
)
def test_compressed_tensors_that_we_cannot_honour_are_refused_by_name(tmp_path, changes, message):
    folder = shutil.copytree(SAMPLES / "compressed-w4a16", tmp_path / "model")
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_config(folder, quantization_config=settings | changes)
    with pytest.raises(StartupError, match=message):
        load(folder)


def test_a_quantization_flag_that_contradicts_the_checkpoint(tiny_llama):
    with pytest.raises(StartupError, match="is int8, but the model is gptq already"):
        load(SAMPLES / "gptq-4", quantization="int8")
    with pytest.raises(StartupError, match="is awq, but the model is not quantized"):
        load(tiny_llama, quantization="awq")


@pytest.mark.parametrize("in_config", [None, {"producer": {"name": "modelopt", "version": "0.31.0"}, "ignore": []}])
def test_modelopt_settings_in_a_file_of_their_own(tmp_path, in_config):
    folder = shutil.copytree(SAMPLES / "modelopt-fp8", tmp_path / "model")
    edit_config(folder, quantization_config=in_config)
    settings = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    assert next_logprobs(folder, [1, 2, 3]) == next_logprobs(SAMPLES / "modelopt-fp8", [1, 2, 3])


def test_gptq_as_its_first_tools_wrote_it(tmp_path):
    folder = shutil.copytree(SAMPLES / "gptq-4", tmp_path / "model")
    edit_config(folder, quantization_config=None)
    (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 32}')
    tensors = {name: t for name, t in load_file(folder / "model.safetensors").items() if "g_idx" not in name}
    save_file(tensors, folder / "gptq_model-4bit-32g.safetensors")
    (folder / "model.safetensors").unlink()
    assert next_logprobs(folder, [1, 2, 3]) == next_logprobs(SAMPLES / "gptq-4", [1, 2, 3])


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_cut_off_file_is_named(folder, name):
    if name.endswith(".bin"):
        convert_to_bin(folder)
    (folder / name).write_bytes((folder / name).read_bytes()[:-100])
    with pytest.raises(StartupError, match=f"cannot read {name}.*cut off"):
        load(folder)
    (folder / name).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(StartupError, match=f"cannot read {name}.*git lfs pull"):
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


def test_weights_that_do_not_fit_are_refused_before_they_are_read(folder):
    edit_config(folder, num_hidden_layers=10**8)
    with pytest.raises(StartupError, match=r"the weights take 1\d{4}.\d GiB on each rank, and .* GiB are usable"):
        load(folder)
