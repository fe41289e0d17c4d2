"""Sleeping gives memory back, and a worker wakes with the same bits. With `OCTAVO_TEST_CUDA=1`, on a GPU."""

import ctypes
import os
import shutil

import psutil
import pytest
import torch

from octavo_proto.steps import Sleep, SwapWeights, WakeUp
from tests.support import probes
from tests.support.commands import WAKE_ALL, attempt, bits, carry_out, retrained, stage
from tests.support.tiny_models import save_model

ON_GPU = bool(os.environ.get("OCTAVO_TEST_CUDA"))
POOL_BYTES = 64 << 20
MLP_BYTES = 48 << 20  # nearly all of the weights
FLAGS = {"kv_cache_memory_bytes": POOL_BYTES, "max_model_len": 64, "max_num_batched_tokens": 32}
FLAGS |= {"device": "cuda", "enable_sleep_mode": True} if ON_GPU else {}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its MLPs' matrices are larger than a GPU's page."""
    return save_model(tmp_path_factory.mktemp("wide"), hidden_size=128, num_attention_heads=4, intermediate_size=16384)


def held_bytes(executor):
    """As the driver or the system counts them. Other processes may share a GPU, so it is asked about each region."""
    if not ON_GPU:
        return psutil.Process().memory_info().rss
    regions = [region for tagged in executor.regions.values() for region in tagged]
    return sum(region.size for region in regions if _is_mapped(region))


def _is_mapped(region):
    address = ctypes.c_uint64(region.__cuda_array_interface__["data"][0])
    handle = ctypes.c_uint64()
    driver = ctypes.CDLL("libcuda.so.1")
    is_mapped = driver.cuMemRetainAllocationHandle(ctypes.byref(handle), address) == 0
    if is_mapped:
        driver.cuMemRelease(handle)
    return is_mapped


@pytest.mark.parametrize("level", [1, 2])
def test_memory_is_given_back_and_the_bits_return(wide, level):
    executor = probes.load_executor(wide, **FLAGS)
    expected = bits(executor)
    for region in executor.regions["kv_cache"]:
        region.as_tensor()[:POOL_BYTES].zero_()  # as requests would fill it
    awake = held_bytes(executor)
    assert carry_out(executor, Sleep(level)).worker.asleep == ["weights", "kv_cache"]
    freed = POOL_BYTES + (MLP_BYTES if ON_GPU or level == 2 else 0)
    assert awake - held_bytes(executor) > 0.9 * freed
    assert carry_out(executor, WakeUp(["weights"])).worker.asleep == ["kv_cache"]
    assert awake - held_bytes(executor) > 0.5 * POOL_BYTES
    assert carry_out(executor, WakeUp(["kv_cache"]), WAKE_ALL).worker.asleep == []
    assert bits(executor) == expected


@pytest.mark.parametrize("level", [1, 2])
def test_weights_that_come_during_a_sleep_need_no_files_at_waking(wide, tmp_path, level):
    old = shutil.copytree(wide, tmp_path / "old")
    new = retrained(old, tmp_path / "new")
    running, expected = probes.load_executor(old, **FLAGS), bits(probes.load_executor(new, **FLAGS))
    assert carry_out(running, Sleep(level), stage(new), SwapWeights()).worker.asleep == ["weights", "kv_cache"]
    for folder in (old, new):
        shutil.rmtree(folder)
    carry_out(running, WAKE_ALL)
    assert bits(running) == expected


def test_a_worker_stays_asleep_while_its_files_are_not_what_they_were(wide, tmp_path):
    model = shutil.copytree(wide, tmp_path / "model")
    executor = probes.load_executor(model, **FLAGS)
    expected = bits(executor)
    carry_out(executor, Sleep(1), Sleep(2))
    shutil.rmtree(model)
    assert "has no config.json" in attempt(executor, WAKE_ALL).error
    retrained(wide, model)
    assert "have changed since they were loaded" in attempt(executor, WAKE_ALL).error
    assert executor.describe().asleep == ["weights", "kv_cache"]
    shutil.copytree(wide, model, dirs_exist_ok=True)
    carry_out(executor, WAKE_ALL)
    assert bits(executor) == expected


def test_a_wake_that_finds_no_memory_can_be_tried_again(wide, monkeypatch):
    executor = probes.load_executor(wide, **FLAGS)
    expected = bits(executor)
    carry_out(executor, Sleep(1))

    def taken():
        raise torch.OutOfMemoryError("a stand-in for a trainer has the memory")

    with monkeypatch.context() as patch:
        patch.setattr(executor.regions["kv_cache"][0], "restore", taken)
        assert "has the memory" in attempt(executor, WAKE_ALL).error
    assert not (ON_GPU and held_bytes(executor))
    carry_out(executor, WAKE_ALL)
    assert bits(executor) == expected


if ON_GPU:

    def test_a_gpu_sleeps_only_with_its_flag(wide):
        executor = probes.load_executor(wide, **FLAGS | {"enable_sleep_mode": False})
        assert "--enable-sleep-mode" in attempt(executor, Sleep(1)).error
        assert executor.describe().asleep == []
