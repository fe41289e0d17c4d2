"""A worker that swaps its weights equals one that starts on them, and one that refuses them is unchanged."""

import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

from octavo_engine.request import Request
from octavo_engine.scheduling.scheduler import Scheduler
from octavo_proto.steps import DropWeights, Sampling, Sleep, StageWeights, SwapWeights
from octavo_worker.commands import executor as executing
from octavo_worker.commands import staging
from octavo_worker.kernels.cpu import jit
from tests.support import in_process, probes
from tests.support.adapters import save_adapter
from tests.support.commands import (
    PROMPT,
    WAKE_ALL,
    attempt,
    bits,
    carry_out,
    check_of,
    retrained,
    stage,
    swap_and_sleep,
)
from tests.support.mtp import Reference
from tests.support.pooling import save_body, save_modules
from tests.support.services import wait_until
from tests.support.tiny_models import edit_config, edit_tensors, random_model, save_model
from tests.worker.test_digests import DECODERS, QUANTIZED
from tests.worker.test_images_and_adapters import adapter_case, image_case
from tests.worker.test_mtp import MTP, drafts  # noqa: F401
from tests.worker.test_offload import PROMPTS, turn

ON_GPU = bool(os.environ.get("OCTAVO_TEST_CUDA"))
TRITON = {"device": "cuda", "enable_sleep_mode": True} if ON_GPU else {"device": "interpreter"}
_USUAL = ("llama", "qwen3_next-int8", "gptq-4-act-order")


def _cases(names):
    return [name if name in _USUAL else pytest.param(name, marks=pytest.mark.exhaustive) for name in names]


def _saved(name, folder):
    """The model's folder and its flags."""
    if name in QUANTIZED:
        return QUANTIZED[name], {}
    family, changes, flags = DECODERS[name]
    random_model(family, **changes).save_pretrained(folder)
    return folder, flags


@pytest.mark.parametrize("name", _cases([*DECODERS, *QUANTIZED]))
def test_a_swap_gives_the_bits_of_a_fresh_start(tmp_path, name):
    model, flags = _saved(name, tmp_path / "old")
    swap_and_sleep(model, retrained(model, tmp_path / "new"), flags)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["llama", "qwen3-int4", "gptq-4-act-order", "fp8-block-qwen3-moe"])
def test_in_triton(tmp_path, name):
    model, flags = _saved(name, tmp_path / "old")
    flags = flags | TRITON | {"dtype": "bfloat16"}
    swap_and_sleep(
        model, retrained(model, tmp_path / "new"), flags, prompt=PROMPT if ON_GPU else PROMPT[:2], new_tokens=1
    )


@pytest.mark.parametrize(("make", "name"), [(image_case, "gemma3"), (adapter_case, "some layers")])
def test_beside_images_and_adapters(tmp_path, make, name):
    (tmp_path / "old").mkdir()
    job, _ = make(name, tmp_path / "old")
    swap_and_sleep(other=retrained(job["model"], tmp_path / "new"), **job)


def test_a_model_that_pools(tmp_path):
    save_body(tmp_path / "old", "BertModel")
    save_modules(tmp_path / "old", {"pooling_mode": "mean"})
    new = retrained(tmp_path / "old", tmp_path / "new")
    running, fresh = probes.load_executor(tmp_path / "old"), probes.load_executor(new)

    def vector(executor):
        executor.runner.reset()
        scheduler = Scheduler(executor.info.capacity, prefix_caching=False)
        scheduler.add(Request(1, PROMPT, len(PROMPT), len(PROMPT) + 1, Sampling()))
        return executor.runner.launch(scheduler.schedule()).wait().vectors[1]

    assert vector(running) != vector(fresh)
    carry_out(running, stage(new), SwapWeights())
    assert vector(running) == vector(fresh)


def test_an_mtp_head_is_replaced_if_the_checkpoint_has_one(tmp_path, drafts):  # noqa: F811
    old = Reference(tmp_path / "old", "qwen3_5_text").folder
    new = retrained(old, tmp_path / "new")
    running, fresh = (probes.load_executor(folder, **MTP) for folder in (old, new))

    def run(executor):
        drafts.clear()
        outputs = in_process.generate((executor.runner, executor.info), [(PROMPT, 8, Sampling(temperature=0))])
        assert drafts
        return outputs, list(drafts)

    carry_out(running, stage(new), SwapWeights(), Sleep(2), WAKE_ALL)
    assert run(running) == run(fresh)
    edit_tensors(old, {name: None for name in load_file(f"{old}/model.safetensors") if name.startswith("mtp.")})
    carry_out(running, stage(old), SwapWeights(), Sleep(2), WAKE_ALL)
    assert bits(running) == bits(probes.load_executor(old))


def test_a_swap_compiles_nothing_and_random_weights_give_way_to_real_ones(tiny_llama):
    running, fresh = probes.load_executor(tiny_llama, load_format="dummy"), probes.load_executor(tiny_llama)
    random_bits = bits(running)
    compiled = jit.compiled.cache_info().currsize
    carry_out(running, Sleep(2), WAKE_ALL)
    assert bits(running) == random_bits
    assert carry_out(running, stage(tiny_llama), SwapWeights()).worker == fresh.info
    assert bits(running) == bits(fresh)
    assert jit.compiled.cache_info().currsize == compiled


def test_a_config_that_transformers_has_rewritten_is_the_same_model(tmp_path):
    old = save_model(tmp_path / "old", head_dim=12, rope_parameters={"rope_type": "default", "rope_theta": 300.0})
    new = retrained(old, tmp_path / "new")
    edit_config(old, head_dim=None, rope_parameters=None, rope_theta=300.0, dtype=None, torch_dtype="float32")
    swap_and_sleep(old, new)


def test_the_disk_tier_keeps_no_block_of_other_weights(tiny_llama, tmp_path):
    flags = {"block_size": 64, "kv_offloading_size": 0.001, "kv_offloading_dir": str(tmp_path / "kv")}
    flags |= {"max_model_len": 256, "kv_cache_memory_bytes": None, "num_gpu_blocks_override": 8}
    executor = probes.load_executor(tiny_llama, **flags)

    def fill():
        """Returns the folders that then hold blocks."""
        scheduler = Scheduler(executor.info.capacity, prefix_caching=True)
        for request_id, prompt in enumerate(PROMPTS[:4]):  # the pool holds two
            turn(executor.runner, scheduler, request_id, prompt)
        assert executor.describe().on_disk
        return {path.parent for path in tmp_path.glob("kv/*/0/*/*")}

    (old_folder,) = fill()
    assert carry_out(executor, Sleep(1), WAKE_ALL).worker.on_disk
    assert not carry_out(executor, stage(retrained(tiny_llama, tmp_path / "new")), SwapWeights()).worker.on_disk
    wait_until(lambda: not old_folder.exists())
    assert old_folder not in fill()


def _cut_short(path):
    path.write_bytes(path.read_bytes()[:-100])


def _with_own_head(folder):
    edit_tensors(folder, {"lm_head.weight": load_file(folder / "model.safetensors")["model.embed_tokens.weight"] + 1})


def _in_float16(folder):
    edit_tensors(folder, {name: each.half() for name, each in load_file(folder / "model.safetensors").items()})


# What is done to a copy of the model, and words of the refusal.
FAULTS = {
    "no folder": (shutil.rmtree, "is not a folder"),
    "no config": (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
    "half a config": (lambda folder: _cut_short(folder / "config.json"), "cannot read config.json"),
    "no weights": (lambda folder: (folder / "model.safetensors").unlink(), "has no model.safetensors"),
    "half the weights": (lambda folder: _cut_short(folder / "model.safetensors"), "it may be cut off"),
    "a tensor less": (lambda folder: edit_tensors(folder, {"model.norm.weight": None}), "lacks the tensor norm.weight"),
    "a tensor more": (lambda folder: edit_tensors(folder, {"model.gain": torch.ones(3)}), "does not use: gain"),
    "a wrong shape": (lambda folder: edit_tensors(folder, {"model.norm.weight": torch.ones(3)}), "norm.weight is [3]"),
    "another family": (lambda folder: save_model(folder, "qwen3"), "it is a Qwen3ForCausalLM"),
    "more layers": (lambda folder: save_model(folder, num_hidden_layers=3), "its num_hidden_layers is 3"),
    "another epsilon": (lambda folder: edit_config(folder, rms_norm_eps=0.5), "its rms_norm_eps is 0.5"),
    "another rope": (lambda folder: edit_config(folder, rope_parameters={"rope_theta": 77.0}), "rope_theta is 77"),
    "another dtype": (lambda folder: edit_config(folder, dtype="bfloat16"), "it would run in bfloat16"),
    "narrower tensors": (_in_float16, "would be torch.float16"),
    "an untied head": (_with_own_head, "the running model's is tied to model.embed"),
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A worker's folder, the worker, and its bits."""
    folder = save_model(tmp_path_factory.mktemp("served"), tie_word_embeddings=True)
    executor = probes.load_executor(folder, dtype="auto", enable_lora=True, max_lora_rank=8)
    return folder, executor, bits(executor)


def assert_refused(served, action, words):
    _, executor, expected = served
    before = executor.describe()
    done = attempt(executor, action)
    assert words in done.error and done.worker is None
    assert "no weights are staged" in attempt(executor, SwapWeights()).error
    assert (executor.describe(), bits(executor)) == (before, expected)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_checkpoint_is_refused_and_changes_nothing(served, tmp_path, fault):
    spoil, words = FAULTS[fault]
    spoil(retrained(served[0], tmp_path / "new"))
    assert_refused(served, stage(tmp_path / "new"), words)


def test_a_file_that_is_still_being_written_is_refused(served, tmp_path, monkeypatch):
    new = retrained(served[0], tmp_path / "new")

    def write_on(*_):
        with (new / "model.safetensors").open("ab") as file:
            file.write(b"more")

    monkeypatch.setattr(staging, "check_all_read", write_on)
    assert_refused(served, stage(new), "changed while it was read")


def test_weights_for_which_there_is_no_room_are_refused(served, monkeypatch):
    monkeypatch.setattr(executing, "available_memory", lambda: 1000)
    assert_refused(served, stage(served[0]), "MiB of host memory")


def test_a_number_that_the_steps_have_recorded_must_not_change(tmp_path):
    old = save_model(tmp_path / "old", "gemma4_text")
    edit_tensors(retrained(old, tmp_path / "new"), {"model.layers.1.layer_scalar": torch.tensor([0.25])})
    assert (
        "its model.blocks.1.scalar would be 0.25" in attempt(probes.load_executor(old), stage(tmp_path / "new")).error
    )


def test_staged_weights_outlast_a_refusal_but_not_a_drop_or_a_new_engine(tiny_llama, tmp_path):
    executor = probes.load_executor(tiny_llama)
    new = retrained(tiny_llama, tmp_path / "new")
    for forget in (lambda: carry_out(executor, DropWeights()), executor.attach):
        carry_out(executor, stage(new))
        forget()
        assert attempt(executor, SwapWeights()).error
    staged_hash = carry_out(executor, stage(new)).weights_hash
    assert attempt(executor, StageWeights("/nowhere", "")).error
    shutil.rmtree(new)
    assert carry_out(executor, SwapWeights()).worker.weights_hash == staged_hash


def test_an_adapter_is_checked(served, tiny_llama, tmp_path):
    executor = served[1]
    assert executor.info.capacity.max_lora_rank == 8
    model = random_model("llama")
    for name, options in {"good": {}, "cut": {}, "gone": {}, "wide": {"r": 9}}.items():
        save_adapter(model, tmp_path / name, **options)
    save_adapter(random_model("llama", intermediate_size=24), tmp_path / "foreign")
    _cut_short(tmp_path / "cut/adapter_model.safetensors")
    checks = {folder.name: check_of(folder) for folder in tmp_path.iterdir()}
    shutil.rmtree(tmp_path / "gone")
    carry_out(executor, checks["good"])
    assert_refused(served, checks["cut"], "it may be cut off")
    assert_refused(served, checks["gone"], "is not a folder")
    assert_refused(served, checks["wide"], "has rank 9, and --max-lora-rank is 8")
    assert_refused(served, checks["foreign"], "was made for another model")
    assert "--enable-lora" in attempt(probes.load_executor(tiny_llama), checks["good"]).error
