"""Widening 16-bit weights once for all of a task's rows, on CPUs where doing it in the inner loop is slow.

Widening is exact and each sum keeps its order, so the bits are the same either way.
"""

from typing import Any

from llvmlite import binding
from numba import config, types
from numba.extending import overload

from octavo_worker.kernels.cpu.jit import Pointer
from octavo_worker.kernels.cpu.simd import LANES, PAIR, at, load, store, typed_like
from octavo_worker.kernels.cpu.tiles import multiply

# On Zen 2 the loop runs a fifth slower if it also widens. On Zen 3 it reaches the peak even so.
_PAYS = (config.CPU_NAME or binding.get_host_cpu_name()) == "znver2"
_FEWEST_ROWS = 16
_RUN = 2048  # inputs, whose widened weights stay in the second-level cache


def multiply_widened(
    out: Pointer,
    out_stride: int,
    x: Pointer,
    x_stride: int,
    rows: int,
    panels: Pointer,
    count: int,
    inputs: int,
    accumulate: bool,
    following: Pointer,
    room: Pointer,
) -> bool:
    """`x` times `count` panels, widened into `room`. Where that would not pay, it does nothing and returns False."""
    if rows < _FEWEST_ROWS:
        return False
    for panel in range(count):
        for start in range(0, inputs, _RUN):
            depth = min(_RUN, inputs - start)
            weights = at(panels, (panel * inputs + start) * LANES)
            for offset in range(0, depth * LANES, LANES):
                store(room, offset, load(weights, offset))
            is_last = panel == count - 1 and start + depth == inputs
            multiply(
                out=at(out, panel * LANES),
                out_stride=out_stride,
                x=at(x, start),
                x_stride=x_stride,
                rows=rows,
                w=room,
                w_step=LANES,
                w_stride=0,
                vectors=1,
                depth=depth,
                accumulate=accumulate or start > 0,
                upcoming=typed_like(following if is_last else at(weights, depth * LANES), room),
            )
    return True


@overload(multiply_widened, strict=False)  # type: ignore[untyped-decorator]
def _by_type(
    out: Any,
    out_stride: Any,
    x: Any,
    x_stride: Any,
    rows: Any,
    panels: Any,
    count: Any,
    inputs: Any,
    accumulate: Any,
    following: Any,
    room: Any,
) -> Any:
    if _PAYS and panels.dtype not in (types.float32, PAIR):
        return multiply_widened
    return lambda out, out_stride, x, x_stride, rows, panels, count, inputs, accumulate, following, room: False
