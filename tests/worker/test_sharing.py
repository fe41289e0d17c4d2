"""Models that share a GPU. Each is a thread here, and the GPU is a stand-in that only counts its free bytes."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from octavo_runtime import memory_ledger
from octavo_worker.settings import WorkerSettings
from octavo_worker.startup.devices import Cuda
from octavo_worker.startup.sharing import Sharing

GIB = 1 << 30


@pytest.fixture
def gpu(monkeypatch):
    gpu = SimpleNamespace(free=100 * GIB)
    answers = {"device_count": 1, "get_device_capability": (9, 0), "set_device": None, "synchronize": None}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (gpu.free, 100 * GIB))
    return gpu


def test_models_fill_the_gpus_share_together_and_a_restart_gets_the_same(gpu, tmp_path, monkeypatch):
    # For each: GiB of weights, whether it generates, and its flags. A fourth model has failed.
    models = [(16, True, {}), (1, False, {}), (4, True, {"gpu_memory_utilization": 0.1})]
    memory_ledger.waive(tmp_path, place=3)

    def worker(place):
        weights, generates, flags = models[place]
        monkeypatch.setenv(memory_ledger.VARIABLE, json.dumps([place, 4, 0.9]))
        settings = WorkerSettings(model="m", **flags)
        device = Cuda(settings, local_rank=0, local_size=1)
        sharing = Sharing(settings, SimpleNamespace(lasting_folder=tmp_path, local_rank=0), device)

        def load():
            sharing.claim(weights * GIB, generates)
            with sharing.turn_to_load():
                gpu.free -= weights * GIB
                time.sleep(0.05)  # in which another that loaded now would spoil the measurement
                pool = device.pool_bytes(rehearse=lambda: None).default
                gpu.free -= pool
            return pool / GIB

        return load

    with ThreadPoolExecutor() as threads:
        assert list(threads.map(lambda load: load(), list(map(worker, range(3))))) == [56, 7, 6]
    assert gpu.free == 10 * GIB
    gpu.free += (1 + 7) * GIB
    assert worker(1)() == 7
