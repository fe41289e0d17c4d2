"""Blocks that leave the pool for host memory or a disk, and come back, under the real scheduler."""

import os
import shutil
import threading
from types import SimpleNamespace

import pytest
import torch

from octavo_engine.request import Request
from octavo_engine.scheduling.scheduler import Scheduler
from octavo_proto.steps import Copy, Sampling, Step
from octavo_worker.offload import tiers
from octavo_worker.offload.copier import Copier
from tests.support import probes
from tests.support.outputs import each_output
from tests.support.services import wait_until
from tests.support.tiny_models import save_model

ON_GPU = bool(os.environ.get("OCTAVO_TEST_CUDA"))
BLOCK = 64
PROMPTS = [[seed + 3, *range(3, 3 + 3 * BLOCK)] for seed in range(8)]
POOL_BLOCKS = 8  # for two prompts
BLOCK_BYTES = BLOCK * 2 * 2 * 2 * 32 * 4  # at most: layers, keys and values, KV heads, their padded size, float32


def turn(runner, scheduler, request_id, prompt):
    """The bits of its answer, and how many tokens were cached."""
    sampling = Sampling(seed=1, temperature=1.0, logprobs=2)
    request = Request(request_id, list(prompt), len(prompt), len(prompt) + 3, sampling)
    scheduler.add(request)
    answer = []
    while step := scheduler.schedule():  # until the disk has caught up too
        outputs = each_output(scheduler.update(runner.launch(step).wait()))
        answer += [(output.token, output.logprobs) for output in outputs]
    assert len(answer) == 3
    return answer, request.cached_tokens


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_evicted_prompts_come_back_with_the_same_bits(tmp_path, tier):
    host_blocks = 64 if tier == "host" else 6  # the prompts fill 24
    runner, info = probes.load(
        save_model(tmp_path / "model"),
        device="cuda" if ON_GPU else "cpu",
        block_size=BLOCK,
        max_model_len=4 * BLOCK,
        kv_cache_memory_bytes=None,
        num_gpu_blocks_override=POOL_BLOCKS,
        kv_offloading_size=host_blocks * BLOCK_BYTES / 2**30,
        **{"kv_offloading_dir": str(tmp_path), "kv_offloading_disk_size": 0.01} if tier == "disk" else {},
    )
    assert (info.capacity.host_blocks + POOL_BLOCKS < 3 * len(PROMPTS)) == (tier == "disk")
    scheduler = Scheduler(info.capacity, prefix_caching=True)
    turns = [turn(runner, scheduler, *each) for each in enumerate(PROMPTS * 2)]
    answers, cached = map(list, zip(*turns, strict=True))
    assert answers[len(PROMPTS) :] == answers[: len(PROMPTS)]
    assert cached == [0] * len(PROMPTS) + [3 * BLOCK] * len(PROMPTS)


@pytest.mark.parametrize("fault", ["no lane", "no folder for the rank", "hangs"])
def test_a_worker_runs_without_a_folder_that_it_cannot_use(tiny_llama, tmp_path, monkeypatch, caplog, fault):
    answers = threading.Event()
    if fault == "hangs":
        monkeypatch.setattr(tiers, "claim_lane", lambda _: answers.wait())
        monkeypatch.setattr(tiers, "_CLAIM_SECONDS", 0)
    else:  # a file in a folder's place stops root too
        in_the_way = tmp_path / ("octavo-kv-0" if fault == "no lane" else "octavo-kv-0/0")
        in_the_way.parent.mkdir(exist_ok=True)
        in_the_way.touch()
    runner, info = probes.load(tiny_llama, kv_offloading_size=0.001, kv_offloading_dir=str(tmp_path))
    answers.set()
    assert info.capacity.host_blocks and not info.capacity.disk_blocks
    assert "running without the disk tier" in caplog.text
    assert turn(runner, Scheduler(info.capacity, prefix_caching=True), 0, PROMPTS[0])[1] == 0


@pytest.mark.parametrize("kind", ["read", "write"])
def test_a_disk_that_hangs_is_set_aside_and_tried_again_later(monkeypatch, caplog, kind):
    answers = threading.Event()
    calls = []

    def call(key, *_):
        calls.append(key)
        answers.wait()
        return bytearray(4)

    copier = Copier(torch.zeros(1, 1, 4, dtype=torch.uint8), num_slots=1, disk=SimpleNamespace(read=call, write=call))

    def start(number):
        return copier.run(Step(copies=[Copy(kind, key=bytes([number]), id=number)]))

    try:
        with monkeypatch.context() as patch:
            patch.setattr("octavo_worker.offload.copier._READ_SECONDS", 0.05)
            if kind == "write":
                patch.setattr("octavo_worker.offload.breaker._HUNG_SECONDS", 0.05)
            ended = start(1)
            wait_until(lambda: ended.update(copier.run(Step())) or ended)
        assert ended == {1: False}
        assert start(2) == {2: False}
        assert "set aside" in caplog.text
    finally:
        answers.set()
    monkeypatch.setattr("octavo_worker.offload.breaker._PAUSE_SECONDS", 0)
    wait_until(copier._breaker.allows_calls)
    ended = start(3)
    wait_until(lambda: ended.update(copier.run(Step())) or ended)
    assert ended == {3: True}
    assert b"\x02" not in calls


def test_weights_that_differ_in_one_bit_have_another_identity_and_a_copy_has_the_same(tiny_llama, tmp_path):
    weights = shutil.copytree(tiny_llama, tmp_path / "model") / "model.safetensors"

    def identity(folder):
        info = probes.load(weights.parent, kv_offloading_size=0.001, kv_offloading_dir=str(folder))[1]
        return info.weights_hash, next(folder.glob("octavo-kv-0/0/*")).name

    before = identity(tmp_path / "before")
    shutil.copyfile(f"{tiny_llama}/{weights.name}", weights)
    assert identity(tmp_path / "copied") == before
    times = weights.stat()
    content = bytearray(weights.read_bytes())
    content[(len(content) // 1024 * 500 - 8) // 4 * 4] ^= 1
    weights.write_bytes(content)
    os.utime(weights, ns=(times.st_atime_ns, times.st_mtime_ns))
    after = identity(tmp_path / "after")
    assert after[0] != before[0]
    assert after[1] != before[1]
