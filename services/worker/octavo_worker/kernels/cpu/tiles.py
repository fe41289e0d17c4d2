"""The one inner loop under every matrix product: the linear layers' and both of attention's.

Each output is a single chain of multiply-adds over k, in order, one or a pair at a time. The shape of the tile that
computes it changes only the speed, never the bits.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from octavo_worker.kernels.cpu.bfloat16 import emit_add_pairs
from octavo_worker.kernels.cpu.jit import Pointer, intrinsic, native
from octavo_worker.kernels.cpu.simd import (
    FLOATS,
    HAS_AVX512,
    I32,
    I64,
    LANES,
    PAIR,
    at,
    emit_add_product,
    emit_call,
    emit_load,
    emit_splat,
    emit_store,
)

TILE_ROWS = 6
TILE_VECTORS = 4

# The vectors of sums that leave a few registers over: 24 of AVX-512's 32, 12 of AVX2's 16, 24 of NEON's 32.
_SUMS = 24 if HAS_AVX512 else 6


@native
def widest(height: int) -> int:
    return 4 if height * 4 <= _SUMS else 2 if height * 2 < _SUMS else 1  # AVX2 would spill 3 by 2


class _Cursor:
    """A pointer that a loop moves along. LLVM cannot see how, or it would keep one for each use, and spill them."""

    def __init__(self, builder: Any, start: Any) -> None:
        self._builder = builder
        self._cell = cgutils.alloca_once_value(builder, start)

    def at(self, index: int, stride: Any) -> Any:
        return self._builder.gep(self._builder.load(self._cell), [self._builder.mul(I64(index), stride)])

    def advance(self, step: Any) -> None:
        moved = self.at(1, step)
        hidden = self._builder.asm(ir.FunctionType(moved.type, [moved.type]), "", "=r,0", [moved], side_effect=True)
        self._builder.store(hidden, self._cell)


def _emit_tile(builder: Any, height: int, width: int, weight_type: Any, args: Any) -> None:
    out, out_stride, x, x_stride, w, w_step, w_stride, depth, accumulate, ahead, ahead_step, ahead_stride = args
    cells = [(row, column) for row in range(height) for column in range(width)]
    sums = {cell: cgutils.alloca_once(builder, FLOATS) for cell in cells}
    factors = _Cursor(builder, x)
    weights = _Cursor(builder, w)
    upcoming = _Cursor(builder, ahead)
    add = emit_add_pairs if weight_type == PAIR else emit_add_product
    ahead_stride = ahead_stride if weight_type == PAIR else w_stride  # the other loops have no register for it

    def target(row: int, column: int) -> Any:
        return builder.gep(out, [builder.add(builder.mul(I64(row), out_stride), I64(column * LANES))])

    def add_steps(count: int) -> None:
        for _ in range(count):
            vectors = [emit_load(builder, weights.at(column, w_stride), weight_type) for column in range(width)]
            weights.advance(w_step)
            for row in range(height):
                factor = emit_splat(builder, builder.load(factors.at(row, x_stride)))
                for column, vector in enumerate(vectors):
                    add(builder, sums[row, column], factor, vector)
            factors.advance(I64(1))

    for cell in cells:
        builder.store(FLOATS(0.0), sums[cell])
    with builder.if_then(accumulate):
        for cell in cells:
            builder.store(emit_load(builder, target(*cell)), sums[cell])
    unroll = 1 if weight_type == PAIR else 2  # a cache line of 16-bit weights
    with cgutils.for_range(builder, builder.udiv(depth, I64(unroll))):
        for column in range(width):
            line = upcoming.at(column, ahead_stride)
            emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(2), I32(1))
        upcoming.advance(builder.mul(ahead_step, I64(unroll)))
        add_steps(unroll)
    if unroll == 2:
        with builder.if_then(builder.trunc(depth, ir.IntType(1))):
            add_steps(1)
    for cell in cells:
        emit_store(builder, target(*cell), builder.load(sums[cell]))


@intrinsic
def _tile(_: Any, height: Any, width: Any, operands: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        values = cgutils.unpack_tuple(builder, args[2])
        end = builder.append_basic_block()
        switch = builder.switch(builder.add(builder.mul(args[0], I64(8)), args[1]), end)
        for rows in range(1, TILE_ROWS + 1):
            for vectors in range(1, widest(rows) + 1):
                block = builder.append_basic_block()
                switch.add_case(rows * 8 + vectors, block)
                builder.position_at_end(block)
                _emit_tile(builder, rows, vectors, operands[4].dtype, values)
                builder.branch(end)
        builder.position_at_end(end)

    return types.void(types.int64, types.int64, operands), emit


@native
def multiply(
    out: Pointer,
    out_stride: int,
    x: Pointer,
    x_stride: int,
    rows: int,
    w: Pointer,
    w_step: int,
    w_stride: int,
    vectors: int,
    depth: int,
    accumulate: bool,
    upcoming: Pointer,
    upcoming_stride: int = 0,
) -> None:
    """out[row, vector] (+)= the sum over k of x[row, k] * w[k * w_step + vector * w_stride].

    `upcoming` is the `w` of the next call. It is fetched from memory while this call computes.
    If `w` holds pairs of bfloat16, then `x` holds pairs too, and k counts them. What is upcoming may then be
    four stretches of memory that are `upcoming_stride` apart, and together as large as `w`.
    """
    passes = (rows + TILE_ROWS - 1) // TILE_ROWS
    tallest = rows
    ahead_step = LANES if upcoming_stride else w_step
    if passes > 1:  # each pass over some columns fetches its share of the next columns
        tallest = (rows + passes - 1) // passes
        ahead_step = (ahead_step + passes - 1) // passes
    column = 0
    while column < vectors:
        width = min(widest(tallest), vectors - column)
        weights = at(w, column * w_stride)
        ahead = at(weights, width * w_stride) if column + width < vectors else upcoming
        if upcoming_stride:
            ahead = at(upcoming, column // TILE_VECTORS * depth * LANES)
        row = 0
        for index in range(passes):
            height = tallest if rows - row > (tallest - 1) * (passes - index) else tallest - 1
            target = at(out, row * out_stride + column * LANES)
            source = at(x, row * x_stride)
            share = at(ahead, index * ahead_step * depth), ahead_step, upcoming_stride or w_stride
            _tile(
                height,
                width,
                (target, out_stride, source, x_stride, weights, w_step, w_stride, depth, accumulate, *share),
            )
            row += height
        column += width
