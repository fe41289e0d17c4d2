"""Calling CPU kernels by keyword: at once, or into a recording that is replayed for any number of rows."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import cast

import torch
from torch import Tensor

from octavo_worker.kernels.cpu.memory import ActivationPool
from octavo_worker.kernels.cpu.program import Argument, Kernel, Program, Tasks
from octavo_worker.kernels.interface import Recordable, Results

_ROWWISE = Tasks(rows_per_task=8)


@dataclass
class _Recording:
    """Programs, with an exchange between each and the next. Every stage is called with the number of rows."""

    max_rows: int
    stages: list[Callable[[int], None]] = field(default_factory=list)
    open_program: Program | None = None
    activations: ActivationPool = field(default_factory=ActivationPool)


class Recorder:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._recording: _Recording | None = None

    def new(self, rows: int, width: int) -> Tensor:
        """An activation."""
        pool = self._recording.activations if self._recording else ActivationPool()
        return pool.take(rows, width)

    def call(self, kernel: Kernel, count: int, tasks: Tasks = _ROWWISE, /, **arguments: Argument | None) -> None:
        """Run a kernel on `count` rows. In a recording, that is a whole number of rows for each of the recording's.

        A kernel's parameters `x_stride` and `has_x` are filled in from the argument `x`, which may be None.
        Its `width` is that of its first argument.
        """
        recording = self._recording or _Recording(max_rows=count)
        repeats, rest = divmod(count, recording.max_rows)
        if rest:
            raise ValueError(f"a call on {count} rows cannot be replayed with a recording of {recording.max_rows}")
        if recording.open_program is None:
            recording.open_program = Program(self.threads)
            recording.stages.append(recording.open_program.run)
        values = [
            recording.activations.without_lease(value) if isinstance(value, Tensor) else value
            for value in _in_order(kernel, arguments)
        ]
        recording.open_program.add(kernel, values, tasks=tasks, repeats=repeats)
        if not self._recording:
            recording.open_program.run(count)

    def compute(
        self, kernel: Kernel, rows: int, width: int, tasks: Tasks = _ROWWISE, /, **arguments: Argument | None
    ) -> Tensor:
        """Call a kernel on the rows of a new activation, which it takes as `out`."""
        out = self.new(rows, width)
        self.call(kernel, rows, tasks, out=out, **arguments)
        return out

    def call_python(self, function: Callable[[Tensor, Tensor], None], x: Tensor, out: Tensor) -> None:
        """A recording stops for this, and goes on in a new program."""
        if not self._recording:
            function(x, out)
            return
        source = self._recording.activations.without_lease(x)
        target = self._recording.activations.without_lease(out)
        self._recording.stages.append(lambda rows: function(source[:rows], target[:rows]))
        self._recording.open_program = None

    def record(self, function: Recordable, max_rows: int) -> Recordable:
        self._recording = recording = _Recording(max_rows=max_rows)
        try:
            results = function(max_rows)
        finally:
            self._recording = None

        def replay(rows: int) -> Results:
            for stage in recording.stages:
                stage(rows)
            return results

        return replay


@cache
def _parameters(kernel: Kernel) -> list[str]:
    """Those after the four that every kernel starts with."""
    return list(inspect.signature(kernel).parameters)[4:]


def _in_order(kernel: Kernel, arguments: Mapping[str, Argument | None]) -> Iterator[Argument]:
    if unknown := arguments.keys() - _parameters(kernel):
        raise TypeError(f"kernel {kernel.__name__} has no parameter {unknown.pop()}")
    for name in _parameters(kernel):
        if name in arguments:
            value = arguments[name]
            yield torch.empty(1) if value is None else value  # never read, but a kernel needs a pointer to compile
        elif name == "width":
            yield cast(Tensor, arguments[_parameters(kernel)[0]]).shape[1]
        elif name.startswith("has_"):
            yield arguments[name.removeprefix("has_")] is not None
        else:
            table = arguments[name.removesuffix("_stride")]
            yield table.stride(0) if isinstance(table, Tensor) else 0
