"""`--cpu-bfloat16`: activations are rounded to bfloat16, and one instruction adds two products to a float32 sum."""

import math
from typing import Any

from llvmlite import ir
from numba import types

from octavo_worker.kernels.cpu.jit import Pointer, intrinsic, native
from octavo_worker.kernels.cpu.simd import (
    FLOATS,
    HAS_BFLOAT16_PRODUCTS,
    I32,
    LANES,
    PAIR,
    at,
    emit_call,
    emit_fma,
    emit_keep_sum,
    emit_shuffle,
    load_within,
    operation,
    store,
    store_within,
    vector,
)


class _BFloat(ir.Type):  # type: ignore[misc]
    """LLVM's intrinsics take this type, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT = _BFloat()
_SHORTS = ir.VectorType(ir.IntType(16), LANES)
_BFLOAT_PAIRS = ir.VectorType(_BFLOAT, 2 * LANES)


def _emit_x86(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Other CPUs never reach it, but Numba compiles the helpers that hold it for them too."""
    return emit_call(builder, f"llvm.x86.{name}", result, *args) if HAS_BFLOAT16_PRODUCTS else result(ir.Undefined)


@intrinsic
def is_paired(_: Any, pointer: Any) -> Any:
    """A constant, so the code that it guards is left out for other types."""
    return types.boolean(pointer), lambda *_: ir.IntType(1)(pointer.dtype == PAIR)


@operation(vector, None, None, types.boolean)
def _interleaved(builder: Any, first: Any, second: Any, has_second: Any) -> Any:
    """Two stored vectors, with lane j of both in word j. Without a second, zeros stand for it."""
    low, high = (builder.load(builder.bitcast(each, _SHORTS.as_pointer()), align=2) for each in (first, second))
    order = [j % 8 * 2 + j // 8 + side * LANES for j in range(LANES) for side in (0, 1)]
    return builder.bitcast(emit_shuffle(builder, low, builder.select(has_second, high, _SHORTS(0)), order), FLOATS)


@native
def pair_rows(target: Pointer, source: Pointer, rows: int, width: int) -> None:
    """From [row, column] in bfloat16 to [pair of rows, column]. With one vector to a row, it can work in place."""
    for column in range(0, width, LANES):
        for pair in range(rows // 2):
            first = at(source, 2 * pair * width + column)
            store(target, pair * width + column, _interleaved(first, at(first, width), True))
        if rows % 2:
            last = at(source, (rows - 1) * width + column)
            store(target, rows // 2 * width + column, _interleaved(last, last, False))


def emit_add_pairs(builder: Any, cell: Any, x: Any, y: Any) -> None:
    operands = builder.load(cell), builder.bitcast(x, _BFLOAT_PAIRS), builder.bitcast(y, _BFLOAT_PAIRS)
    emit_keep_sum(builder, cell, _emit_x86(builder, "avx512bf16.dpbf16ps.512", FLOATS, *operands))


@operation(vector, vector, vector)
def round_pair(builder: Any, low: Any, high: Any) -> Any:
    """32 numbers, rounded and in order, as the bits of 16 floats."""
    rounded = _emit_x86(builder, "avx512bf16.cvtne2ps2bf16.512", _BFLOAT_PAIRS, high, low)
    return builder.bitcast(rounded, FLOATS)


@native
def round_row(target: Pointer, source: Pointer, size: int) -> None:
    """After an odd number of values comes a zero. The target may be the source."""
    for column in range(0, size, 2 * LANES):
        value = round_pair(load_within(source, column, size), load_within(source, column + LANES, size))
        store_within(target, column // 2, (size + 1) // 2, value)


def round_to_pairs(
    first: int,
    last: int,
    head: int,
    scratch: Pointer,
    out: Pointer,
    out_stride: int,
    x: Pointer,
    x_stride: int,
    size: int,
) -> None:
    for row in range(first, last):
        target = at(out, row * out_stride + head * ((size + 1) // 2))
        round_row(target, at(x, row * x_stride + head * size), size)


@operation(vector, vector)
def rough_exp(builder: Any, x: Any) -> Any:
    """Within 1e-4, which is a twentieth of bfloat16's own error. Exactly 1 at 0, and exactly 0 at -inf."""
    power = builder.fmul(x, FLOATS(1 / math.log(2)))
    unmasked = power, ir.IntType(16)(-1), I32(4)  # all lanes, in the current rounding mode
    fraction = _emit_x86(builder, "avx512.mask.reduce.ps.512", FLOATS, power, I32(9), *unmasked)
    series = FLOATS(0.077067)
    for coefficient in (0.227645, 0.695117, 1.0):  # a minimax fit of 2**x between 0 and 1
        series = emit_fma(builder, series, fraction, FLOATS(coefficient))
    return _emit_x86(builder, "avx512.mask.scalef.ps.512", FLOATS, series, power, *unmasked)
