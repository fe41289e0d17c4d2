"""Timing work that a device does while the host goes on."""

import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile


def seconds(work: Callable[[], object], device: str, repeats: int = 1) -> float:
    """For one run, after one that is not timed."""
    synchronize = torch.get_device_module(device).synchronize
    work()
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    synchronize()
    return (time.perf_counter() - start) / repeats


def costliest_kernels(work: Callable[[], object], device: str) -> dict[str, float]:
    """Ten, each with its share of the time. On a CPU, torch's own operators stand in for them."""
    on_gpu = device == "cuda"
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
        work()
    events = profiler.key_averages()
    times = {event.key: event.self_device_time_total if on_gpu else event.self_cpu_time_total for event in events}
    total = sum(times.values())
    return {name: times[name] / total for name in sorted(times, key=times.__getitem__, reverse=True)[:10] if total}


class _HostClock:
    """A stand-in for a CUDA event."""

    def __init__(self) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, later: "_HostClock") -> float:
        return (later._time - self._time) * 1e3


class StepClock:
    """Has the device note when it starts and ends each of a runner's steps."""

    def __init__(self, runner: Any, device: str) -> None:
        self._device = device
        self._spans: list[list[Any]] = []
        launch = runner.launch
        forward = runner._forward

        def timed_forward(tokens: int) -> Any:
            """The step starts here: while the host prepares its inputs, the device may well be idle."""
            self._spans.append([self._now()])
            return forward(tokens)

        def timed_launch(step: Any) -> Any:
            pending = launch(step)
            if self._spans and len(self._spans[-1]) == 1:
                self._spans[-1].append(self._now())
            return pending

        runner.launch = timed_launch
        runner._forward = timed_forward

    def idle_share(self) -> float:
        torch.get_device_module(self._device).synchronize()
        spans = [span for span in self._spans if len(span) == 2]
        idle = sum(earlier[1].elapsed_time(later[0]) for earlier, later in pairwise(spans))
        return float(idle / spans[0][0].elapsed_time(spans[-1][1]))

    def _now(self) -> Any:
        if self._device != "cuda":
            return _HostClock()
        return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
