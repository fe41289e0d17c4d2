"""`--cpu-bfloat16`: activations are rounded to bfloat16, and one instruction adds two products to a float32 sum."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import overload

from octavo_worker.kernels.cpu.jit import Pointer
from octavo_worker.kernels.cpu.simd import (
    BFLOAT16,
    FLOATS,
    I32,
    LANES,
    WORDS,
    at,
    emit_call,
    emit_keep_sum,
    emit_splat,
    emit_store,
    load_within,
    operation,
    vector,
    vectors_for,
)


class _BFloat(ir.Type):  # type: ignore[misc]
    """LLVM's intrinsics take this type, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT = _BFloat()
_SHORTS = ir.VectorType(ir.IntType(16), LANES)
_BFLOAT_PAIRS = ir.VectorType(_BFLOAT, 2 * LANES)


def emit_weight_pairs(builder: Any, first: Any, second: Any = None) -> Any:
    """Two stored vectors, with lane j of both in word j. Without a second, zeros stand for it."""
    vectors = [
        _SHORTS(0) if pointer is None else builder.load(builder.bitcast(pointer, _SHORTS.as_pointer()), align=2)
        for pointer in (first, second)
    ]
    order = [j % 8 * 2 + j // 8 + side * LANES for j in range(LANES) for side in (0, 1)]
    return builder.bitcast(builder.shuffle_vector(*vectors, ir.VectorType(I32, 2 * LANES)(order)), WORDS)


def emit_factor_pair(builder: Any, pointer: Any) -> Any:
    return emit_splat(builder, builder.load(builder.bitcast(pointer, I32.as_pointer())))


def emit_add_pairs(builder: Any, cell: Any, x: Any, y: Any) -> None:
    operands = builder.load(cell), builder.bitcast(x, _BFLOAT_PAIRS), builder.bitcast(y, _BFLOAT_PAIRS)
    emit_keep_sum(builder, cell, emit_call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, *operands))


@operation(types.void, None, vector)
def _store_in_order(builder: Any, pointer: Any, value: Any) -> None:
    rounded = emit_call(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(_BFLOAT, LANES), value)
    emit_store(builder, pointer, builder.bitcast(rounded, _SHORTS))


def as_factors(room: Pointer, x: Pointer, x_stride: int, rows: int, width: int) -> tuple[Pointer, int]:
    """`x` and its stride in the type of `room`: as it is, or rounded into `room` with zeros after each row."""
    stride = vectors_for(width) * LANES
    for row in range(rows):
        for column in range(0, width, LANES):
            _store_in_order(at(room, row * stride + column), load_within(at(x, row * x_stride), column, width))
    return room, stride


@overload(as_factors, strict=False)  # type: ignore[untyped-decorator]
def _by_type(room: Any, x: Any, x_stride: Any, rows: Any, width: Any) -> Any:
    return as_factors if room.dtype == BFLOAT16 else lambda room, x, x_stride, rows, width: (x, x_stride)
