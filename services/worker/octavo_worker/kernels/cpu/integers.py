"""Products on integer codes: activations are rounded to 16 bits, and one instruction adds two products to a sum.

A token's group of inputs has a scale of its own, so no token depends on another. The sums are exact, so every host
gives the same bits: 256 codes of 255 times factors of 32,767 just fit 32 bits.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import ir
from numba import types

from octavo_worker.kernels.cpu.jit import Pointer, intrinsic
from octavo_worker.kernels.cpu.simd import (
    HAS_AVX2,
    HAS_AVX512,
    I32,
    LANES,
    WORDS,
    at,
    emit_call,
    emit_shuffle,
    emit_splat,
    emit_store,
    fma,
    largest,
    load_within,
    maximum,
    splat,
    total,
    vector,
)
from octavo_worker.kernels.interface import Code

# What a prepared row starts with, for each group. Its factors follow.
MINUS_SUM, INPUT_SCALE = range(TERMS_PER_GROUP := 2)

_I16 = ir.IntType(16)
_PAIRS = ir.VectorType(_I16, 2 * LANES)
_LARGEST_FACTOR = 32767.0
_ROUNDER = 1.5 * 2**23  # adding it rounds a float to an integer, and leaves that in the low bits


def emit_code_pairs(builder: Any, code: Code, words: Any, slot: int) -> Any:
    """The code in `slot` of each half of each word."""
    halves = builder.lshr(builder.bitcast(words, _PAIRS), _PAIRS(slot * code.bits))
    return builder.bitcast(builder.and_(halves, _PAIRS(2**code.bits - 1)), WORDS)


def emit_add_pairs(builder: Any, cell: Any, factors: Any, codes: Any) -> None:
    """`factors` points to one pair. Where the CPU has VNNI, LLVM may fuse the product and the addition."""
    pair = emit_splat(builder, builder.load(builder.bitcast(factors, I32.as_pointer())))
    operands = builder.load(cell), pair, codes
    if HAS_AVX512:
        sums = _add_in_register(builder, "llvm.x86.avx512.pmaddw.d.512", *operands)
    elif HAS_AVX2:
        low, high = (
            _add_in_register(
                builder, "llvm.x86.avx2.pmadd.wd", *(emit_shuffle(builder, each, each, lanes) for each in operands)
            )
            for lanes in (range(LANES // 2), range(LANES // 2, LANES))
        )
        sums = emit_shuffle(builder, low, high, range(LANES))
    else:
        sums = _add_portably(builder, *operands)
    builder.store(sums, cell)


def _add_in_register(builder: Any, instruction: str, sums: Any, x: Any, y: Any) -> Any:
    """It is added here and now. LLVM would else regroup a loop's additions, and spill."""
    shorts = ir.VectorType(_I16, 2 * sums.type.count)
    products = emit_call(builder, instruction, sums.type, builder.bitcast(x, shorts), builder.bitcast(y, shorts))
    shape = ir.FunctionType(sums.type, [sums.type])
    return builder.asm(shape, "", "=v,0", [builder.add(sums, products)], side_effect=True)


def _add_portably(builder: Any, sums: Any, x: Any, y: Any) -> Any:
    for shift in (16, 0):
        halves = [builder.ashr(builder.shl(each, WORDS(shift)), WORDS(16)) for each in (x, y)]
        sums = builder.add(sums, builder.mul(*halves))
    return sums


@intrinsic
def _store_pairs(_: Any, per_word: Any, target: Any, rounded: Any) -> Any:
    """The low halves of 16 floats, paired as `emit_code_pairs` pairs their codes."""
    if not isinstance(per_word, types.IntegerLiteral):
        return None

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        half = per_word.literal_value // 2
        order = [word + slot + side for word in range(0, LANES, 2 * half) for slot in range(half) for side in (0, half)]
        factors = builder.trunc(builder.bitcast(args[2], WORDS), ir.VectorType(_I16, LANES))
        emit_store(builder, args[1], emit_shuffle(builder, factors, factors, order))

    return types.void(per_word, target, vector), emit


@cache
def prepare_for(code: Code) -> Callable[..., None]:
    per_word = 32 // code.bits

    def prepare(
        first: int,
        last: int,
        part: int,
        scratch: Pointer,
        out: Pointer,
        out_stride: int,
        x: Pointer,
        x_stride: int,
        columns: int,
        group_size: int,
    ) -> None:
        """A group's last store may spill over its end, where the next group writes afterwards."""
        groups = columns // group_size
        for row in range(first, last):
            source = at(x, row * x_stride)
            terms = at(out, row * out_stride)
            factors = at(terms, groups * TERMS_PER_GROUP)
            for group in range(groups):
                start = group * group_size
                end = start + group_size
                peaks = splat(0)
                for column in range(start, end, LANES):
                    value = load_within(source, column, end)
                    peaks = maximum(peaks, maximum(value, splat(0) - value))
                peak = largest(peaks)
                inverse = splat(_LARGEST_FACTOR / max(peak, 1e-30))
                sums = splat(0)  # in floats, so that an input that is not finite makes the outputs NaN
                for column in range(start, end, LANES):
                    rounded = fma(load_within(source, column, end), inverse, splat(_ROUNDER))
                    _store_pairs(per_word, at(factors, column // 2), rounded)
                    sums = sums + (rounded - splat(_ROUNDER))
                terms[group * TERMS_PER_GROUP + MINUS_SUM] = -total(sums)
                terms[group * TERMS_PER_GROUP + INPUT_SCALE] = peak * (1 / _LARGEST_FACTOR)

    return prepare
