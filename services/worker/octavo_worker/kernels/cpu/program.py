"""A list of kernel calls that all cores run through without returning to Python: a CPU's CUDA graph.

A kernel is `kernel(first, last, part, scratch, *arguments)` and computes one part of rows first to last. Each thread
takes these tasks from its own share and then from the others'. A call starts when the last one's tasks are all done,
whoever did them, so a thread that the system holds up delays nobody unless it is inside a task.
"""

import platform
import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from octavo_worker.kernels.cpu import simd
from octavo_worker.kernels.cpu.jit import compiled, intrinsic, native, threaded
from octavo_worker.kernels.cpu.simd import I32, I64, operation
from octavo_worker.kernels.interface import KernelTime

Kernel = Callable[..., None]
# A tensor is passed as a pointer to its first element, and a float as a pointer to a float32.
Argument = Tensor | int | float

ALL_ROWS = 1 << 40

_ELEMENTS = {
    torch.float32: types.float32,
    torch.bfloat16: simd.BFLOAT16,
    torch.float16: simd.FLOAT16,
    torch.float8_e4m3fn: simd.FLOAT8,
    torch.uint32: simd.PAIR,
    torch.int32: types.int32,
    torch.int64: types.int64,
}
_COUNTER_STRIDE = 16  # a counter to each pair of cache lines, which the hardware fetches together
_SPINS_BEFORE_YIELD = 2000
_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")

# The words of a call's record. Records are as long as the longest call's.
_CALLER, _REPEATS, _MAX_ROWS, _ROWS_PER_TASK, _PARTS, _BY_PART, _KERNEL, _ARGUMENTS = range(8)


class Tasks(NamedTuple):
    """How a call is cut up among the threads."""

    rows_per_task: int
    parts: int = 1  # tasks for each slice of rows
    scratch_floats: int = 0  # that a task may use
    max_rows: int = ALL_ROWS  # rows after these have nothing to do
    by_part: bool = False  # a thread takes one part of slice after slice, and not one slice's parts in turn


@cache
def _shared_scratch(threads: int, floats: int) -> np.ndarray:
    """Programs run one at a time, and under tensor parallelism each layer has its own."""
    return torch.empty(threads, (simd.vectors_for(floats) + 2) * simd.LANES).numpy()


class Program:
    kernel_times: list[KernelTime] | None = None  # while it is a list, every call of every program is added to it
    _latest_counters: np.ndarray = np.zeros(1, np.int64)

    @classmethod
    def progress(cls) -> int:
        """The tasks taken in the latest run. Another thread may ask while it goes on."""
        return int(cls._latest_counters[..., 0].sum())

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._calls: list[list[int]] = []
        self._names: list[str] = []
        self._alive: list[Tensor] = []  # the calls hold bare addresses
        self._scratch_floats = 0
        self._buffers: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None

    def add(self, kernel: Kernel, arguments: Sequence[Argument], tasks: Tasks, repeats: int) -> None:
        """The call has `repeats` rows for each row that the program is run with."""
        words = []
        kinds = [types.int64, types.int64, types.int64, types.CPointer(types.float32)]
        for argument in arguments:
            value = torch.tensor(argument, dtype=torch.float32) if isinstance(argument, float) else argument
            if isinstance(value, Tensor):
                self._alive.append(value)
                words.append(value.data_ptr())
                kinds.append(types.CPointer(_ELEMENTS[value.dtype]))
            else:
                words.append(int(value))
                kinds.append(types.int64)
        head = [0] * _ARGUMENTS
        head[_CALLER] = _caller(len(words))
        head[_REPEATS] = repeats
        head[_MAX_ROWS] = tasks.max_rows
        head[_ROWS_PER_TASK] = tasks.rows_per_task
        head[_PARTS] = tasks.parts
        head[_BY_PART] = tasks.by_part
        head[_KERNEL] = compiled(kernel, tuple(kinds)).address
        self._calls.append(head + words)
        self._names.append(kernel.__name__)
        self._scratch_floats = max(self._scratch_floats, tasks.scratch_floats)

    def run(self, rows: int) -> None:
        if not self._buffers:
            longest = max(map(len, self._calls))
            self._buffers = (
                np.array([call + [0] * (longest - len(call)) for call in self._calls], np.int64),
                np.empty((len(self._calls), self._threads + 1, _COUNTER_STRIDE), np.int64),
                _shared_scratch(self._threads, self._scratch_floats),
            )
        calls, counters, scratch = self._buffers
        Program._latest_counters = counters
        if (kernel_times := Program.kernel_times) is None:
            _run_on_all_threads(calls, counters, scratch, rows, False)
            return
        ends = counters[:, -1, 1:3]  # seconds and nanoseconds, beside each call's count of finished tasks
        ends[:] = 0
        start = time.time_ns()
        _run_on_all_threads(calls, counters, scratch, rows, True)
        for name, end in zip(self._names, (ends[:, 0] * 10**9 + ends[:, 1]).tolist(), strict=True):
            if end > start:  # else it had no task
                kernel_times.append((name, start, end))
                start = end


@cache
def _caller(num_arguments: int) -> int:
    """The address of a function that unpacks a record of so many arguments into a call of its kernel."""

    def call_kernel(first: int, last: int, part: int, scratch: int, record: int) -> None:
        _call_unpacked(num_arguments, (first, last, part, scratch), record)

    return int(compiled(call_kernel, (types.int64,) * 5).address)


def _emit_call_address(builder: Any, address: Any, words: list[Any]) -> None:
    """Every argument is one machine word, be it an integer or a pointer."""
    shape = ir.FunctionType(ir.VoidType(), [I64] * len(words))
    builder.call(builder.inttoptr(address, shape.as_pointer()), words)


def _emit_word(builder: Any, record: Any, index: int) -> Any:
    return builder.load(builder.gep(builder.inttoptr(record, I64.as_pointer()), [I64(index)]))


@intrinsic
def _call_unpacked(_: Any, num_arguments: Any, task: Any, record: Any) -> Any:
    if not isinstance(num_arguments, types.IntegerLiteral):
        return None

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        words = [builder.extract_value(args[1], index) for index in range(len(task))]
        words += [_emit_word(builder, args[2], _ARGUMENTS + index) for index in range(num_arguments.literal_value)]
        _emit_call_address(builder, _emit_word(builder, args[2], _KERNEL), words)

    return types.void(num_arguments, task, record), emit


@intrinsic
def _invoke(_: Any, first: Any, last: Any, part: Any, scratch: Any, record: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        _emit_call_address(builder, _emit_word(builder, args[4], _CALLER), list(args))

    return types.void(*[types.int64] * 5), emit


@operation(types.int64, types.int64, types.int64)
def _fetch_add(builder: Any, address: Any, amount: Any) -> Any:
    return builder.atomic_rmw("add", builder.inttoptr(address, I64.as_pointer()), amount, "acq_rel")


@operation(types.int64, types.int64)
def _fetch(builder: Any, address: Any) -> Any:
    return builder.load_atomic(builder.inttoptr(address, I64.as_pointer()), "acquire", 8)


@operation(types.void, types.boolean)
def _relax(builder: Any, give_up_core: Any) -> None:
    if _IS_X86:
        simd.emit_call(builder, "llvm.x86.sse2.pause", ir.VoidType())
    with builder.if_then(give_up_core):
        simd.emit_call(builder, "sched_yield", I32)


@operation(types.void, types.int64)
def _write_time(builder: Any, address: Any) -> None:
    simd.emit_call(builder, "clock_gettime", I32, I32(time.CLOCK_REALTIME), builder.inttoptr(address, I64.as_pointer()))


@native
def _work(
    calls: np.ndarray, counters: np.ndarray, scratch: np.ndarray, program_rows: int, thread: int, is_timed: bool
) -> None:
    threads = len(scratch)
    for index in range(len(calls)):
        call = calls[index]
        rows = min(program_rows * call[_REPEATS], call[_MAX_ROWS])
        slices = (rows + call[_ROWS_PER_TASK] - 1) // call[_ROWS_PER_TASK]
        parts = call[_PARTS]
        tasks = slices * parts
        finished = counters[index, threads].ctypes.data
        for turn in range(threads):
            owner = (thread + turn) % threads
            start = tasks * owner // threads
            share = tasks * (owner + 1) // threads - start
            taken = counters[index, owner].ctypes.data
            done = 0
            while _fetch(taken) < share:
                offset = _fetch_add(taken, 1)
                if offset >= share:
                    break
                piece, part = divmod(start + offset, parts)
                if call[_BY_PART]:
                    part, piece = divmod(start + offset, slices)
                first = rows * piece // slices
                last = rows * (piece + 1) // slices
                _invoke(first, last, part, scratch[thread].ctypes.data, call.ctypes.data)
                done += 1
            if done and _fetch_add(finished, done) + done == tasks and is_timed:
                _write_time(finished + 8)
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
def _run_on_all_threads(
    calls: np.ndarray, counters: np.ndarray, scratch: np.ndarray, rows: int, is_timed: bool
) -> None:
    _clear(counters)
    for thread in numba.prange(len(scratch)):
        _work(calls, counters, scratch, rows, np.int64(thread), is_timed)  # type: ignore[arg-type]
