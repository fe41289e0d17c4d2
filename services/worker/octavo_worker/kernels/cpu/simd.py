"""A vector of 16 floats for Numba.

LLVM lowers it to one AVX-512 register, two of AVX2 or four of NEON, so every host does the same arithmetic in the same
order. Loads and stores convert by the pointer's type. Numba has no narrow floats, so uint16 stands for bfloat16, int16
for float16 and uint8 for FP8 (E4M3). In memory a bfloat16 vector has lanes j and j + 8 in one 32-bit word, which is
cheap to widen.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils, codegen
from numba.extending import models, overload, register_model

from octavo_worker.kernels.cpu.jit import Pointer, Vector, intrinsic, native

LANES = 16
BFLOAT16 = types.uint16
FLOAT16 = types.int16
FLOAT8 = types.uint8
PAIR = types.uint32  # two bfloat16 numbers that are consecutive in a product's sum
_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
HAS_AVX2 = "+avx2" in _FEATURES
HAS_AVX512 = "+avx512bw" in _FEATURES
HAS_BFLOAT16_PRODUCTS = "+avx512bf16" in _FEATURES

I32 = ir.IntType(32)
I64 = ir.IntType(64)
F32 = ir.FloatType()
FLOATS = ir.VectorType(F32, LANES)
WORDS = ir.VectorType(I32, LANES)
_PAIRS = ir.VectorType(I32, LANES // 2)
_HALVES = ir.VectorType(ir.HalfType(), LANES)
_BYTES = ir.VectorType(ir.IntType(8), 4 * LANES)
_SHORTS = ir.VectorType(ir.IntType(16), LANES)
_FLOAT8S = ir.VectorType(ir.IntType(8), LANES)
_FLOAT16_MAX = 65504.0


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("f32x16")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


vector = _VectorType()


# Emitters: plain functions that append IR to a builder.


def emit_call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    shape = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, shape, name), args)


def emit_shuffle(builder: Any, first: Any, second: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(list(lanes)))


def emit_splat(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, LANES)(ir.Undefined), value, I32(0))
    return emit_shuffle(builder, first, first, [0] * LANES)


def emit_fma(builder: Any, x: Any, y: Any, z: Any) -> Any:
    return emit_call(builder, "llvm.fmuladd.v16f32", FLOATS, x, y, z)


def emit_keep_sum(builder: Any, cell: Any, value: Any) -> None:
    """It is computed here and now. For AVX-512, LLVM would else start all of a loop's loads first, and spill."""
    if HAS_AVX512:
        value = builder.asm(ir.FunctionType(FLOATS, [FLOATS]), "", "=v,0", [value], side_effect=True)
    builder.store(value, cell)


def emit_add_product(builder: Any, cell: Any, x: Any, y: Any) -> None:
    emit_keep_sum(builder, cell, emit_fma(builder, x, y, builder.load(cell)))


def emit_load(builder: Any, pointer: Any, element: Any = types.float32) -> Any:
    def read(shape: Any) -> Any:
        return builder.load(builder.bitcast(pointer, shape.as_pointer()), align=2)

    if element == BFLOAT16 and HAS_AVX512:  # the load itself repeats the pairs, and one shuffle of bytes widens them
        pairs = read(_PAIRS)
        twice = builder.bitcast(emit_shuffle(builder, pairs, pairs, [*range(8)] * 2), _BYTES)
        order = [byte for j in range(LANES) for byte in (-1, -1, j % 4 * 4 + j // 8 * 2, j % 4 * 4 + j // 8 * 2 + 1)]
        return builder.bitcast(emit_call(builder, "llvm.x86.avx512.pshuf.b.512", _BYTES, twice, _BYTES(order)), FLOATS)
    if element == BFLOAT16:
        pairs = read(_PAIRS)
        low = builder.shl(pairs, _PAIRS(16))
        high = builder.and_(pairs, _PAIRS(-65536))
        return builder.bitcast(emit_shuffle(builder, low, high, range(LANES)), FLOATS)
    if element == FLOAT8:  # in a float16's places, its bits are a number that is 256 times too small
        moved = builder.and_(builder.shl(builder.sext(read(_FLOAT8S), _SHORTS), _SHORTS(7)), _SHORTS(~0x4000))
        return builder.fmul(builder.fpext(builder.bitcast(moved, _HALVES), FLOATS), FLOATS(256.0))
    return builder.fpext(read(_HALVES), FLOATS) if element == FLOAT16 else read(FLOATS)


def emit_store(builder: Any, pointer: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=2)


def _narrowed(builder: Any, value: Any, element: Any) -> Any:
    """Round to nearest even, leaving the lanes in order."""
    if element == FLOAT8:
        return _as_float8(builder, value)
    if element == FLOAT16:  # saturate: an infinite value would spread through the zero weights of masked keys
        value = _larger(builder, _smaller(builder, value, FLOATS(_FLOAT16_MAX)), FLOATS(-_FLOAT16_MAX))
        return builder.bitcast(builder.fptrunc(value, _HALVES), _SHORTS)
    if element == BFLOAT16:
        bits = builder.bitcast(value, WORDS)
        half = builder.add(builder.and_(builder.lshr(bits, WORDS(16)), WORDS(1)), WORDS(0x7FFF))
        return builder.trunc(builder.lshr(builder.add(bits, half), WORDS(16)), _SHORTS)
    return value


def _as_float8(builder: Any, value: Any) -> Any:
    """It saturates. Adding a power of two rounds a magnitude to FP8's step, and counts steps in the low bits."""
    bits = builder.bitcast(value, WORDS)
    magnitude = _smaller(builder, builder.bitcast(builder.and_(bits, WORDS(0x7FFFFFFF)), FLOATS), FLOATS(448.0))
    exponent = builder.lshr(builder.bitcast(_larger(builder, magnitude, FLOATS(2.0**-6)), WORDS), WORDS(23))
    power = builder.shl(builder.add(exponent, WORDS(20)), WORDS(23))
    steps = builder.sub(builder.bitcast(builder.fadd(magnitude, builder.bitcast(power, FLOATS)), WORDS), power)
    code = builder.add(builder.shl(builder.sub(exponent, WORDS(127 - 6)), WORDS(3)), steps)
    return builder.trunc(builder.or_(code, builder.and_(builder.lshr(bits, WORDS(24)), WORDS(0x80))), _FLOAT8S)


def _larger(builder: Any, x: Any, y: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", x, y), x, y)


def _smaller(builder: Any, x: Any, y: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", x, y), x, y)


def _lanes_below(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", WORDS(list(range(LANES))), emit_splat(builder, builder.trunc(count, I32)))


def _folded(builder: Any, value: Any, combine: Callable[[Any, Any, Any], Any]) -> Any:
    for width in (8, 4, 2, 1):
        halves = (emit_shuffle(builder, value, value, range(start, start + width)) for start in (0, width))
        value = combine(builder, *halves)
    return builder.extract_element(value, I32(0))


def operation(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make an emitter callable from compiled code. A parameter of None takes any type."""

    def define(emit: Callable[..., Any]) -> Callable[..., Any]:
        def typed(*given: Any) -> Any:
            signature = result(*(wanted or actual for wanted, actual in zip(parameters, given, strict=True)))
            return signature, lambda _context, builder, _signature, args: emit(builder, *args)

        # Numba reads an intrinsic's arity from its parameters.
        by_arity: list[Callable[..., Any]] = [
            lambda _, a: typed(a),
            lambda _, a, b: typed(a, b),
            lambda _, a, b, c: typed(a, b, c),
        ]
        return intrinsic(by_arity[len(parameters) - 1])

    return define


# What kernels call.

splat = operation(vector, types.float32)(emit_splat)
fma = operation(vector, vector, vector, vector)(emit_fma)
maximum = operation(vector, vector, vector)(_larger)
minimum = operation(vector, vector, vector)(_smaller)
total = operation(types.float32, vector)(lambda builder, x: _folded(builder, x, ir.IRBuilder.fadd))
largest = operation(types.float32, vector)(lambda builder, x: _folded(builder, x, _larger))
lane = operation(types.float32, vector, types.int64)(ir.IRBuilder.extract_element)
float_from_bits = operation(types.float32, types.int32)(lambda builder, bits: builder.bitcast(bits, F32))


def _overload_operator(python_operator: Any, emit: Callable[..., Any]) -> None:
    on_vectors = operation(vector, vector, vector)(lambda builder, x, y: emit(builder, x, y))
    overload(python_operator)(lambda x, y: (lambda x, y: on_vectors(x, y)) if x == y == vector else None)


_overload_operator(operator.add, ir.IRBuilder.fadd)
_overload_operator(operator.sub, ir.IRBuilder.fsub)
_overload_operator(operator.mul, ir.IRBuilder.fmul)
_overload_operator(operator.truediv, ir.IRBuilder.fdiv)


@operation(vector, types.int64, vector, vector)
def first_lanes(builder: Any, count: Any, x: Any, otherwise: Any) -> Any:
    return builder.select(_lanes_below(builder, count), x, otherwise)


@operation(vector, vector, vector, vector)
def where_at_least(builder: Any, x: Any, bound: Any, value: Any) -> Any:
    """`value` where x >= bound, else 0."""
    return builder.select(builder.fcmp_ordered(">=", x, bound), value, FLOATS(0.0))


@operation(vector, vector)
def exp(builder: Any, x: Any) -> Any:
    """Within 2 ulp. Exactly 1 at 0, exactly 0 below -87, and finite everywhere."""
    underflows = builder.fcmp_unordered("<", x, FLOATS(-87.0))
    x = _smaller(builder, _larger(builder, x, FLOATS(-87.0)), FLOATS(88.0))
    # Adding 1.5 * 2**23 rounds x / ln 2 to an integer n and leaves it in the low bits.
    shifted = emit_fma(builder, x, FLOATS(1 / np.log(2)), FLOATS(12582912.0))
    n = builder.fsub(shifted, FLOATS(12582912.0))
    ln2_head = 0.693359375  # few enough bits that its product with n is exact
    rest = emit_fma(builder, n, FLOATS(ln2_head - np.log(2)), emit_fma(builder, n, FLOATS(-ln2_head), x))
    series = FLOATS(1 / 5040)
    for factorial in (720, 120, 24, 6, 2, 1, 1):
        series = emit_fma(builder, series, rest, FLOATS(1 / factorial))
    power = builder.add(builder.shl(builder.bitcast(shifted, WORDS), WORDS(23)), WORDS(127 << 23))
    return builder.select(underflows, FLOATS(0.0), builder.fmul(series, builder.bitcast(power, FLOATS)))


@intrinsic
def at(_: Any, pointer: Any, offset: Any) -> Any:
    return pointer(pointer, types.int64), lambda _context, builder, _signature, args: builder.gep(args[0], [args[1]])


@intrinsic
def as_integers(_: Any, pointer: Any) -> Any:
    signature = types.CPointer(types.int32)(pointer)
    return signature, lambda _context, builder, _signature, args: builder.bitcast(args[0], I32.as_pointer())


@intrinsic
def typed_like(_: Any, pointer: Any, other: Any) -> Any:
    return other(pointer, other), lambda _context, builder, _signature, args: builder.bitcast(args[0], args[1].type)


@intrinsic
def load(_: Any, pointer: Any, offset: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return emit_load(builder, builder.gep(args[0], [args[1]]), pointer.dtype)

    return vector(pointer, types.int64), emit


@intrinsic
def store(_: Any, pointer: Any, offset: Any, value: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        narrow = _narrowed(builder, args[2], pointer.dtype)
        if pointer.dtype == BFLOAT16:
            narrow = emit_shuffle(builder, narrow, narrow, [slot // 2 + slot % 2 * 8 for slot in range(LANES)])
        emit_store(builder, builder.gep(args[0], [args[1]]), narrow)

    return types.void(pointer, types.int64, vector), emit


@intrinsic
def store_column(_: Any, pointer: Any, column: Any, value: Any, count: Any) -> Any:
    """Put the first `count` lanes of `value` into one lane of `count` consecutive stored vectors."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        base = args[0]
        slot = args[1]
        narrow = _narrowed(builder, args[2], pointer.dtype)
        if pointer.dtype == BFLOAT16:
            slot = builder.add(builder.shl(builder.and_(slot, I64(7)), I64(1)), builder.lshr(slot, I64(3)))
        for index in range(LANES):
            with builder.if_then(builder.icmp_signed(">", args[3], I64(index)), likely=True):
                target = builder.gep(base, [builder.add(slot, I64(index * LANES))])
                builder.store(builder.extract_element(narrow, I32(index)), target)

    return types.void(pointer, types.int64, vector, types.int64), emit


@operation(vector, None, types.int64)
def _load_masked(builder: Any, pointer: Any, count: Any) -> Any:
    mask = _lanes_below(builder, count)
    return emit_call(builder, "llvm.masked.load.v16f32.p0", FLOATS, pointer, I32(4), mask, FLOATS(0.0))


@operation(types.void, None, vector, types.int64)
def _store_masked(builder: Any, pointer: Any, value: Any, count: Any) -> None:
    mask = _lanes_below(builder, count)
    emit_call(builder, "llvm.masked.store.v16f32.p0", ir.VoidType(), value, pointer, I32(4), mask)


@native
def load_within(floats: Pointer, offset: int, end: int) -> Vector:
    """Lanes from `end` on read as 0, so a ragged tail goes through the same arithmetic as the body."""
    return load(floats, offset) if offset + LANES <= end else _load_masked(at(floats, offset), end - offset)


@native
def store_within(floats: Pointer, offset: int, end: int, value: Vector) -> None:
    if offset + LANES <= end:
        store(floats, offset, value)
    else:
        _store_masked(at(floats, offset), value, end - offset)


@native
def vectors_for(width: int) -> int:
    return (width + LANES - 1) // LANES
