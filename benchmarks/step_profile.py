"""Where a CPU step's time goes, kernel by kernel: `python -m benchmarks.step_profile [MODEL]`.

The steps are like those of the race's workloads. A step's limit is the longer of two times: that of its products at the
measured peak of arithmetic, and that of reading its weights, keys and values at the measured bandwidth of memory.
"""

import argparse
import functools
import itertools
import random
from collections import Counter
from unittest.mock import patch

import numba
import torch
from numba import types
from numba.core import cgutils

from benchmarks.common import timed, token_ids
from octavo_proto.steps import NewRequest, Sampling, Step
from octavo_worker.kernels.cpu import attention, bfloat16, matmul, simd
from octavo_worker.kernels.cpu.program import ALL_ROWS, Tasks
from octavo_worker.kernels.cpu.recorder import Recorder
from octavo_worker.kernels.memory import untouched
from tests.support.in_process import load

THREADS = 2
# Requests, the tokens that each has in the cache, and those that each computes in the step.
STEPS = {
    "single": (1, 96, 1),
    "4 tokens": (1, 96, 4),
    "8 tokens": (1, 96, 8),
    "17 tokens": (1, 96, 17),
    "batch": (32, 112, 1),
    "chat": (8, 640, 1),
    "chat's prompts": (8, 576, 48),
    "a prompt's start": (1, 0, 512),
    "a prompt's end": (1, 1392, 512),
}
SUMS = 20 if simd.HAS_AVX512 else 6  # independent ones, which hide the latency of a multiply-add
PRODUCTS_PER_LANE = 2 if simd.HAS_BFLOAT16_PRODUCTS else 1
read_clock = simd.operation(types.int64, types.int64)(
    lambda builder, _: simd.emit_call(builder, "llvm.readcyclecounter", simd.I64)
)


@simd.operation(simd.vector, simd.vector, types.int64)
def multiply_in_registers(builder, x, rounds):
    add = bfloat16.emit_add_pairs if simd.HAS_BFLOAT16_PRODUCTS else simd.emit_add_product
    cells = [cgutils.alloca_once_value(builder, simd.FLOATS(float(index))) for index in range(SUMS)]
    with cgutils.for_range(builder, rounds):
        for cell in cells:
            add(builder, cell, x, x)
    return functools.reduce(builder.fadd, map(builder.load, cells))


def compute(first, last, part, scratch, rounds):
    simd.store(scratch, 0, multiply_in_registers(simd.splat(1), rounds))


def read(first, last, part, scratch, x, width):
    sums = simd.splat(0)
    quarter = width // 4
    for column in range(first * width, first * width + quarter, simd.LANES):
        for stream in range(4):
            sums = sums + simd.load(x, column + stream * quarter)
    simd.store(scratch, 0, sums)


def measure_limits():
    """Operations and bytes a second."""

    def fastest(kernel, **arguments):
        calls = (timed(lambda: Recorder(THREADS).call(kernel, 64, Tasks(1, 1, 16), **arguments)) for _ in range(12))
        return min(seconds for _, seconds in calls)

    rounds = 1_000_000
    x = untouched((64, 2 << 20), torch.float32).fill_(1)
    operations = 64 * rounds * SUMS * simd.LANES * PRODUCTS_PER_LANE * 2
    return operations / fastest(compute, rounds=rounds), x.nbytes / fastest(read, x=x)


def lap(first, last, part, scratch, ticks, slot):
    now = read_clock(0)
    ticks[slot] += now - ticks[0]
    ticks[0] = now


class Profiler:
    """Follows each recorded call with a kernel that reads the clock, and counts the model's work."""

    def __init__(self):
        self.names = ["latest", "outside"]
        self.ticks = torch.zeros(256, dtype=torch.int64)
        self.weights = Counter()  # by kernel
        self.query_width = 0  # over all layers, as is the next
        self.cached_width = 0

    def around(self, call):
        def profiled(recorder, kernel, count, /, *tasks, **arguments):
            def end(name):
                if name not in self.names:
                    self.names.append(name)
                call(recorder, lap, count, Tasks(ALL_ROWS), ticks=self.ticks, slot=self.names.index(name))

            if recorder._recording is None:
                return call(recorder, kernel, count, *tasks, **arguments)
            name = kernel.__name__
            if kernel is matmul.linear:
                size = arguments["panels"].nbytes // 2
                name += f" {size // arguments['outputs']}>{arguments['outputs']}"
                self.weights[name] += size
            if kernel is attention.attend:
                self.query_width += arguments["query_heads"] * arguments["size"]
                self.cached_width += 2 * arguments["kv_heads"] * arguments["size"]
            if recorder._recording.open_program is None:
                end("outside")
            call(recorder, kernel, count, *tasks, **arguments)
            return end(name)

        return profiled

    def time(self, work):
        """The seconds of each kernel."""
        self.ticks.zero_()
        self.ticks[0] = first = now()
        _, seconds = timed(work)
        tick = seconds / (now() - first)
        by_name = Counter(dict(zip(self.names[2:], (self.ticks[2:] * tick).tolist(), strict=False)))
        by_name["Python"] = seconds - by_name.total()
        return by_name


@numba.njit
def now():
    return read_clock(0)


def fastest_step(worker, profiler, shape, rounds):
    runner, info = worker
    requests, cached, tokens = shape
    length = cached + tokens
    free_blocks = itertools.count()
    sampling = Sampling(temperature=0.7, top_p=0.95, top_k=40)
    new = []
    for index in range(requests):
        blocks = list(itertools.islice(free_blocks, length // info.capacity.block_size + 1))
        new.append(NewRequest(index, token_ids(random, length), length, cached, [blocks], sampling, length + 1))
    step = Step(new=new, counts=dict.fromkeys(range(requests), tokens))
    profiles = []
    for _ in range(rounds):
        runner.reset()
        profiles.append(profiler.time(lambda: runner.launch(step).wait()))
    return min(profiles, key=Counter.total)


def report(name, seconds, profiler, limits):
    requests, cached, tokens = STEPS[name]
    head = next(iter(profiler.weights))  # the readout is recorded first
    # By kernel, its multiply-adds and the 16-bit numbers that it reads.
    work = {
        kernel: (weights * requests * (1 if kernel == head else tokens), weights)
        for kernel, weights in profiler.weights.items()
    }
    pairs = requests * tokens * (cached + (tokens + 1) / 2)  # of a query and a key
    work["attend"] = 2 * pairs * profiler.query_width, requests * (cached + tokens) * profiler.cached_width
    work[name] = tuple(map(sum, zip(*work.values(), strict=True)))
    print()
    for kernel, spent in [(name, seconds.total()), *seconds.most_common()]:
        share = ""
        if kernel in work:
            arithmetic, memory = (2 * done / limit / spent for done, limit in zip(work[kernel], limits, strict=True))
            share = f"{arithmetic:5.0%} of the peak {memory:5.0%} of the bandwidth"
        if spent > seconds.total() / 500:
            print(f"{kernel:20}{spent * 1e3:9.2f} ms {share}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a dense one")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    profiler = Profiler()
    with patch.object(Recorder, "call", profiler.around(Recorder.call)):
        flags = {"kv_cache_memory_bytes": "1200M", "max_model_len": 2048}
        worker = load(arguments.model, device="cpu", cpu_threads=THREADS, **flags)
    for cache in worker[0].context.model.caches:  # memory that was never written would all be one page of zeros
        for pages in (cache.pages.keys, cache.pages.values):
            pages.copy_(torch.randn(pages.shape[1]))
    limits = measure_limits()
    print(f"The peak is {limits[0] / 1e9:.0f} GFLOP/s, and the bandwidth {limits[1] / 1e9:.1f} GB/s.")
    for name in arguments.steps:
        report(name, fastest_step(worker, profiler, STEPS[name], arguments.rounds), profiler, limits)


if __name__ == "__main__":
    main()
