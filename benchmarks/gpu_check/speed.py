"""Octavo's speed beside the device's own limits. Prints each figure as a line of JSON when it has it."""

import gc
import json
import random
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import torch

from benchmarks.gpu_check.workload import WORKLOADS, Workload, prompt
from octavo_proto.steps import Sampling, Step
from octavo_runtime.model_files import ModelFiles
from octavo_worker.link import serve_engines
from octavo_worker.models.registry import read_config
from tests.support.in_process import generate, load
from tests.support.services import Service, free_port, wait_until


def report(**figures: float) -> None:
    print(json.dumps(figures), flush=True)


def seconds(work: Callable[[], object], device: str, repeats: int = 1) -> float:
    synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None
    work()
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    synchronize()
    return (time.perf_counter() - start) / repeats


def measure_limits(workload: Workload) -> None:
    """The better of reading and copying; and a large product, for long enough that the clocks settle."""
    device, size = workload.device, workload.probe_matrix
    source = torch.ones(workload.probe_bytes // 4, device=device)
    target = torch.empty_like(source)
    quickest = min(seconds(source.sum, device, 20), seconds(lambda: target.copy_(source), device, 20) / 2)
    a, b = torch.randn(2, size, size, device=device, dtype=getattr(torch, workload.dtype))
    product = seconds(lambda: a @ b.T, device, 500 if device == "cuda" else 5)
    report(bandwidth=workload.probe_bytes / quickest, matmul_rate=2 * size**3 / product)


def decode_rate(workload: Workload, worker: Any, context: int, sampling: Sampling) -> float:
    """Of one request. With two steps in flight, a launch follows the end of the step before the last."""
    count, runner, times = workload.decode_tokens, worker[0], []
    launch = runner.launch

    def timed_launch(step: Step) -> Any:
        if step.counts:
            times.append(time.perf_counter())
        return launch(step)

    runner.launch = timed_launch
    generate(worker, [(prompt(random.Random(0), context), 1 + count, sampling)])
    del runner.launch
    return (count - 2) / (times[-1] - times[1 - count])


def prefill_rate(workload: Workload, worker: Any) -> float:
    rng, length = random.Random(0), workload.prefill_length
    batch = [(prompt(rng, length), 1, Sampling()) for _ in range(workload.prefill_requests)]
    return len(batch) * length / seconds(lambda: generate(worker, batch), workload.device)


def measure_steps(workload: Workload, worker: Any) -> None:
    config = read_config(ModelFiles.open(workload.model))
    layers, head = config.layer_parameters, config.vocab_size * config.hidden_size
    rate = decode_rate(workload, worker, 1, Sampling())
    report(decode_rate=rate, decode_bandwidth=2 * (layers + head) * rate)
    report(top_p_decode_rate=decode_rate(workload, worker, 1, Sampling(temperature=1.0, top_p=0.95)))
    for name, context in zip(("medium", "long"), workload.contexts, strict=True):
        rate = decode_rate(workload, worker, context, Sampling())
        report(**{f"{name}_context": context, f"{name}_decode_rate": rate})
    width = config.num_attention_heads * config.head_size
    attention = config.num_hidden_layers * width * workload.prefill_length  # causal: half
    rate = prefill_rate(workload, worker)
    report(prefill_rate=rate, prefill_matmul_rate=2 * (layers + attention) * rate)


def measure_quantized(workload: Workload, name: str) -> None:
    flags = workload.flags | {"quantization": name}
    worker = load(workload.model, dtype=workload.dtype, **flags)
    report(**{f"{name}_decode_rate": decode_rate(workload, worker, 1, Sampling())})
    report(**{f"{name}_prefill_rate": prefill_rate(workload, worker)})


class HostClock:
    """A stand-in for a CUDA event."""

    def record(self) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, later: "HostClock") -> float:
        return (later._time - self._time) * 1e3


def time_each_step(runner: Any, device: str) -> list[tuple[Any, Any]]:
    """Has the device note when it starts and ends each step, in the list that this returns."""
    spans, launch, forward = [], runner.launch, runner._forward

    def timed_forward(tokens: int) -> Any:
        """The step starts here: while the host prepares its inputs, the device may well be idle."""
        spans.append(tuple(torch.cuda.Event(enable_timing=True) if device == "cuda" else HostClock() for _ in range(2)))
        spans[-1][0].record()
        return forward(tokens)

    def timed_launch(step: Step) -> Any:
        pending = launch(step)
        if spans:
            spans[-1][1].record()
        return pending

    runner.launch, runner._forward = timed_launch, timed_forward
    return spans


def measure_serving(workload: Workload, worker: Any, sockets: str) -> None:
    """Over HTTP, through a real gateway and engine. This process is the worker."""
    spans, port = time_each_step(worker[0], workload.device), free_port()
    engine_link, worker_link = ("--engine-address", f"unix:{sockets}/e"), ("--worker-address", f"unix:{sockets}/w")
    threading.Thread(target=serve_engines, args=(worker_link[1], None, *worker, lambda _: None), daemon=True).start()

    def complete(request: tuple[list[int], int]) -> int:
        body = {"prompt": request[0], "max_tokens": request[1], "ignore_eos": True, "temperature": 0}
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/v1/completions", json.dumps(body).encode()) as reply:
            return int(json.load(reply)["usage"]["completion_tokens"])

    with (
        Service("engine", *engine_link, *worker_link),
        Service("api", workload.model, *engine_link, "--port", port) as api,
    ):
        wait_until(lambda: "serving" in api.log() or api.process.poll() is not None, 90)
        if api.process.poll() is not None:
            raise SystemExit(api.log())
        requests, start = workload.mixed_requests(), time.perf_counter()
        with ThreadPoolExecutor(len(requests)) as clients:
            throughput = sum(clients.map(complete, requests)) / (time.perf_counter() - start)
    idle = sum(earlier[1].elapsed_time(later[0]) for earlier, later in pairwise(spans))
    report(throughput=throughput, idle_share=idle / spans[0][0].elapsed_time(spans[-1][1]))


def main(device: str, mode: str) -> None:
    workload = WORKLOADS[device]
    if mode == "quantized":
        for name in ("int8", "int4"):
            measure_quantized(workload, name)
            gc.collect()
            torch.cuda.empty_cache()
        return
    measure_limits(workload)
    torch.cuda.empty_cache()
    worker = load(workload.model, dtype=workload.dtype, batch_invariant=mode == "invariant", **workload.flags)
    measure_steps(workload, worker)
    with tempfile.TemporaryDirectory() as sockets:
        measure_serving(workload, worker, sockets)


if __name__ == "__main__":
    main(*sys.argv[1:])
