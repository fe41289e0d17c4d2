"""Padding a step to the next of a few sizes, and replaying it from a CUDA graph. Only `cuda_graphs` needs a GPU."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from octavo_worker.kernels.interface import Recordable, Results
from octavo_worker.kernels.triton.launch import next_power_of_2

# Turns work into a quicker way to do the same work again.
Capture = Callable[[Callable[[], None]], Callable[[], None]]

SMALL_STEP_ROWS = 512  # up to here a step mostly decodes, and takes the tiles for that
MAX_GRAPH_ROWS = 1024  # a larger step keeps the device busy for longer than Python takes to launch it
MOST_UNPADDED_ROWS = 64  # above this even an eager step is padded, since cuBLASLt is checked for each size


def padded_size(rows: int) -> int:
    if rows <= 4:
        return next_power_of_2(rows)
    step = 8 if rows <= 128 else 16 if rows <= SMALL_STEP_ROWS else 64
    return rows + -rows % step


def padded_sizes(max_rows: int) -> list[int]:
    sizes = [1]
    while sizes[-1] < max_rows:
        sizes.append(min(padded_size(sizes[-1] + 1), max_rows))
    return sizes


def cuda_graphs() -> Capture:
    pool = torch.cuda.graph_pool_handle()

    def capture(work: Callable[[], None]) -> Callable[[], None]:
        work()  # cuBLAS and NCCL set themselves up on first use, which a graph cannot hold
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread goes on polling events meanwhile.
        with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
            work()
        return graph.replay

    return capture


def stand_in_graphs() -> Capture:
    """For the interpreter: the padded sizes and shared results, with nothing captured."""
    return lambda work: work


@contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing an old graph or pinned buffer in the middle of a capture would spoil the capture."""
    gc.collect()
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def without_graphs(function: Recordable, max_rows: int) -> Recordable:
    return lambda rows: function(rows if rows <= MOST_UNPADDED_ROWS else min(padded_size(rows), max_rows))


def with_graphs(function: Recordable, max_rows: int, capture: Capture) -> Recordable:
    sizes = padded_sizes(min(max_rows, MAX_GRAPH_ROWS))
    shared = function(sizes[-1])  # one set of results for all sizes: logits for each would take a gigabyte

    def run(size: int) -> None:
        for target, result in zip(shared, function(size), strict=True):
            target[:size].copy_(result)

    with _no_collection():  # largest first, so that the others fit in its memory
        graphs = {size: capture(partial(run, size)) for size in reversed(sizes)}

    def replay(rows: int) -> Results:
        size = min(padded_size(rows), max_rows)
        if size not in graphs:
            return function(size)
        graphs[size]()
        return shared

    return replay
