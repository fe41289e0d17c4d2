"""Replaying a step from a CUDA graph of the next size up. Only `cuda_graphs` needs a GPU."""

import bisect
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from octavo_worker.kernels.interface import Recordable, Results

# Turns work into a quicker way to do the same work again.
Capture = Callable[[Callable[[], None]], Callable[[], None]]

MAX_GRAPH_ROWS = 512  # a larger step keeps the device busy for longer than Python takes to launch it


def padded_sizes(max_rows: int) -> list[int]:
    largest = min(max_rows, MAX_GRAPH_ROWS)
    return [*(size for size in (1, 2, 4, *range(8, 128, 8), *range(128, largest, 16)) if size < largest), largest]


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


def with_graphs(function: Recordable, max_rows: int, capture: Capture) -> Recordable:
    sizes = padded_sizes(max_rows)
    shared = function(sizes[-1])  # one set of results for all sizes: logits for each would take a gigabyte

    def run(size: int) -> None:
        for target, result in zip(shared, function(size), strict=True):
            target[:size].copy_(result)

    with _no_collection():  # largest first, so that the others fit in its memory
        graphs = {size: capture(partial(run, size)) for size in reversed(sizes)}

    def replay(rows: int) -> Results:
        if rows > sizes[-1]:
            return function(rows)
        graphs[sizes[bisect.bisect_left(sizes, rows)]]()
        return shared

    return replay
