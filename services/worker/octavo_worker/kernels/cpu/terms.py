"""A quantized product's scales and zeros, as its tiles read them. Small scales are widened a block at a time."""

from typing import Any

from numba import types
from numba.extending import overload

from octavo_worker.kernels import small_scales
from octavo_worker.kernels.cpu.jit import Pointer, intrinsic
from octavo_worker.kernels.cpu.simd import FLOATS, I32, LANES, WORDS, at, emit_load, emit_splat, splat, store, vector
from octavo_worker.kernels.interface import MAX_GROUP_SIZE

_SMALLEST_GROUP = 8
WIDENED_STRIDE = MAX_GROUP_SIZE // _SMALLEST_GROUP * 2 * LANES  # floats, for a block of one panel
_PER_WORD = small_scales.PER_WORD


@intrinsic
def _widened(_: Any, factors: Any, words: Any, slot: Any) -> Any:
    """The small scales in `slot` of 16 words, times their rows' factors."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        loaded = builder.bitcast(emit_load(builder, args[1]), WORDS)
        shift = builder.shl(emit_splat(builder, builder.trunc(args[2], I32)), WORDS(3))
        octets = builder.and_(builder.lshr(loaded, shift), WORDS(0xFF))
        bits = builder.add(builder.shl(octets, WORDS(20)), WORDS(127 - small_scales.EXPONENT_BIAS << 23))
        return builder.fmul(builder.bitcast(bits, FLOATS), emit_load(builder, args[0]))

    return vector(factors, words, types.int64), emit


def _in_place(
    scales: Pointer, groups: int, panel: int, panels: int, first: int, count: int, scratch: Pointer
) -> tuple[Pointer, int]:
    stride = 2 * groups * LANES
    return at(scales, panel * stride + first * 2 * LANES), stride


def _in_scratch(
    scales: Pointer, groups: int, panel: int, panels: int, first: int, count: int, scratch: Pointer
) -> tuple[Pointer, int]:
    stride = (1 + (groups + _PER_WORD - 1) // _PER_WORD) * LANES
    for side in range(panels):
        factors = at(scales, (panel + side) * stride)
        for index in range(count):
            group = first + index
            words = at(factors, (1 + group // _PER_WORD) * LANES)
            target = side * WIDENED_STRIDE + index * 2 * LANES
            store(scratch, target, _widened(factors, words, group % _PER_WORD))
            store(scratch, target + LANES, splat(0))
    return scratch, WIDENED_STRIDE


def find_terms(
    scales: Pointer, groups: int, panel: int, panels: int, first: int, count: int, scratch: Pointer
) -> tuple[Pointer, int]:
    """Where `count` groups' terms lie for `panel`, and how far on for the next. It is for compiled code alone."""
    raise NotImplementedError


@overload(find_terms)  # type: ignore[untyped-decorator]
def _by_type(scales: Pointer, groups: int, panel: int, panels: int, first: int, count: int, scratch: Pointer) -> Any:
    return _in_scratch if scales.dtype == types.int32 else _in_place
