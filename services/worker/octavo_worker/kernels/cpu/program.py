"""A list of kernel calls that all cores run through without returning to Python: a CPU's CUDA graph.

A kernel is `kernel(first, last, part, scratch, *arguments)` and computes one part of rows first to last. Each thread
takes these tasks from its own share and then from the others'. A call starts when the last one's tasks are all done,
whoever did them, so a thread that the system holds up delays nobody unless it is inside a task.
"""

import platform
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from octavo_worker.kernels.cpu import simd
from octavo_worker.kernels.cpu.jit import compiled, intrinsic, native, threaded
from octavo_worker.kernels.cpu.simd import I32, I64

# A tensor is passed as a pointer to its first element, and a float as a pointer to a float32.
Argument = Tensor | int | float

_ELEMENTS = {
    torch.float32: types.float32,
    torch.bfloat16: simd.BFLOAT16,
    torch.float16: simd.FLOAT16,
    torch.int32: types.int32,
    torch.int64: types.int64,
}
_MAX_ARGUMENTS = 20
_ADDRESS, _ROWS_PER_TASK, _PARTS, _ARGUMENTS = range(4)
_COUNTER_STRIDE = 16  # a counter to each pair of cache lines, which the hardware fetches together
_SPINS_BEFORE_YIELD = 2000
_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")


@cache
def _shared_scratch(threads: int, floats: int) -> np.ndarray:
    """Programs run one at a time, and under tensor parallelism each layer has its own."""
    return torch.empty(threads, (simd.vectors_for(floats) + 2) * simd.LANES).numpy()


class Program:
    _latest_counters: np.ndarray = np.zeros(1, np.int64)

    @classmethod
    def progress(cls) -> int:
        """The tasks taken in the latest run. Another thread may ask while it goes on."""
        return int(cls._latest_counters[..., 0].sum())

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._calls: list[list[int]] = []
        self._alive: list[Tensor] = []  # the calls hold bare addresses
        self._scratch_floats = 0
        self._buffers: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None

    def add(
        self,
        kernel: Callable[..., None],
        *arguments: Argument,
        rows_per_task: int,
        parts: int = 1,
        scratch_floats: int = 0,
    ) -> None:
        words, kinds = [], [types.int64, types.int64, types.int64, types.CPointer(types.float32)]
        for argument in arguments:
            value = torch.tensor(argument, dtype=torch.float32) if isinstance(argument, float) else argument
            if isinstance(value, Tensor):
                self._alive.append(value.detach())
                words.append(value.data_ptr())
                kinds.append(types.CPointer(_ELEMENTS[value.dtype]))
            else:
                words.append(int(value))
                kinds.append(types.int64)
        address = compiled(kernel, tuple(kinds)).address
        self._calls.append([address, rows_per_task, parts, *words, *[0] * (_MAX_ARGUMENTS - len(words))])
        self._scratch_floats = max(self._scratch_floats, scratch_floats)

    def run(self, rows: int) -> None:
        if not self._buffers:
            counters = np.empty((len(self._calls), self._threads + 1, _COUNTER_STRIDE), np.int64)
            scratch = _shared_scratch(self._threads, self._scratch_floats)
            self._buffers = np.array(self._calls, np.int64), counters, scratch
        calls, counters, scratch = self._buffers
        Program._latest_counters = counters
        _run_on_all_threads(calls, counters, scratch, rows)


@intrinsic
def _fetch_add(_: Any, address: Any, amount: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(args[0], I64.as_pointer()), args[1], "acq_rel")

    return types.int64(types.int64, types.int64), emit


@intrinsic
def _fetch(_: Any, address: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(args[0], I64.as_pointer()), "acquire", 8)

    return types.int64(types.int64), emit


@intrinsic
def _relax(_: Any, give_up_core: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        if _IS_X86:
            simd.emit_call(builder, "llvm.x86.sse2.pause", ir.VoidType())
        with builder.if_then(args[0]):
            simd.emit_call(builder, "sched_yield", I32)

    return types.void(types.boolean), emit


@intrinsic
def _invoke(_: Any, call: Any, first: Any, last: Any, part: Any, scratch: Any) -> Any:
    """Every argument is one machine word and the caller cleans up, so a kernel may declare fewer than it is given."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        record = builder.inttoptr(args[0], I64.as_pointer())
        words = [builder.load(builder.gep(record, [I64(index)])) for index in range(_ARGUMENTS + _MAX_ARGUMENTS)]
        values = [*args[1:], *words[_ARGUMENTS:]]
        shape = ir.FunctionType(ir.VoidType(), [I64] * len(values))
        builder.call(builder.inttoptr(words[_ADDRESS], shape.as_pointer()), values)

    return types.void(*[types.int64] * 5), emit


@native
def _work(calls: np.ndarray, counters: np.ndarray, scratch: np.ndarray, rows: int, thread: int) -> None:
    threads = len(scratch)
    for index in range(len(calls)):
        call = calls[index]
        parts, slices = call[_PARTS], (rows + call[_ROWS_PER_TASK] - 1) // call[_ROWS_PER_TASK]
        tasks, finished = slices * parts, counters[index, threads].ctypes.data
        for turn in range(threads):
            owner = (thread + turn) % threads
            start, share = tasks * owner // threads, tasks * (owner + 1) // threads - tasks * owner // threads
            taken, done = counters[index, owner].ctypes.data, 0
            while _fetch(taken) < share:
                offset = _fetch_add(taken, 1)
                if offset >= share:
                    break
                piece, part = (start + offset) // parts, (start + offset) % parts
                first, last = rows * piece // slices, rows * (piece + 1) // slices
                _invoke(call.ctypes.data, first, last, part, scratch[thread].ctypes.data)
                done += 1
            if done:
                _fetch_add(finished, done)
        spins = 0
        while _fetch(finished) < tasks:
            spins += 1
            _relax(spins > _SPINS_BEFORE_YIELD)


@native
def _clear(counters: np.ndarray) -> None:
    for index in range(counters.shape[0]):
        for slot in range(counters.shape[1]):
            counters[index, slot, 0] = 0


@threaded
def _run_on_all_threads(calls: np.ndarray, counters: np.ndarray, scratch: np.ndarray, rows: int) -> None:
    _clear(counters)
    for thread in numba.prange(len(scratch)):
        _work(calls, counters, scratch, rows, np.int64(thread))  # type: ignore[arg-type]
