"""Where a full-size shape's time goes, with no server around it."""

import random
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.profiler import ProfilerActivity, profile

from benchmarks.gpu_check.record import report
from benchmarks.gpu_check.workload import WORKLOADS, prompt
from octavo_proto.steps import Sampling, Step
from tests.support.in_process import generate, load

_TRUNCATED = Sampling(temperature=0.6, top_k=20, top_p=0.95)  # as Qwen3's generation_config.json has it


def decode_rate(worker: Any, tokens: list[int], count: int, sampling: Sampling) -> float:
    """Of one request. With two steps in flight, a launch follows the end of the step before the last."""
    runner, _ = worker
    launch = runner.launch
    times = []

    def timed_launch(step: Step) -> Any:
        if step.counts:
            times.append(time.perf_counter())
        return launch(step)

    runner.launch = timed_launch
    generate(worker, [(tokens, 1 + count, sampling)])
    runner.launch = launch
    return (count - 2) / (times[-1] - times[1 - count])


def costliest_kernels(work: Callable[[], object], device: str) -> dict[str, float]:
    """Ten, each with its share of the time. On a CPU, torch's own operators stand in for them."""
    on_gpu = device == "cuda"
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
        work()
    events = profiler.key_averages()
    times = {event.key: event.self_device_time_total if on_gpu else event.self_cpu_time_total for event in events}
    total = sum(times.values())
    return {name: times[name] / total for name in sorted(times, key=times.__getitem__, reverse=True)[:10] if total}


def main(device: str, kind: str) -> None:
    workload = WORKLOADS[device]
    loads = workload.race
    model = workload.experts_model if kind == "experts" else workload.model
    worker = load(model, dtype=workload.dtype, max_model_len=loads.max_model_len, **workload.flags)
    _, count = loads.one_client
    tokens = prompt(random.Random(0), loads.long_prompt, worker[1].vocab_size)
    report(decode=decode_rate(worker, tokens[:1], count, Sampling()))
    report(truncated_decode=decode_rate(worker, tokens[:1], count, _TRUNCATED))
    report(long_decode=decode_rate(worker, tokens, count, Sampling()))
    # These come last, since a profiler that has once run may slow launches.
    for step, request in {"decode": (tokens[:1], count), "prompt": (tokens[: loads.medium_prompt], 1)}.items():
        work = partial(generate, worker, [(*request, Sampling())])
        report(**{f"costliest_in_{step}": costliest_kernels(work, device)})


if __name__ == "__main__":
    main(*sys.argv[1:])
