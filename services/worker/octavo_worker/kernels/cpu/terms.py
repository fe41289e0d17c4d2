"""A quantized product's scales and zeros, as its tiles read them. Small scales are widened a block at a time."""

from typing import Any

from numba import types
from numba.extending import overload

from octavo_worker.kernels import small_scales
from octavo_worker.kernels.cpu import simd
from octavo_worker.kernels.cpu.jit import Pointer
from octavo_worker.kernels.cpu.simd import FLOATS, I32, LANES, WORDS, at, emit_load, emit_splat, splat, store, vector
from octavo_worker.kernels.interface import MAX_GROUP_SIZE

_SMALLEST_GROUP = 8
WIDENED_STRIDE = MAX_GROUP_SIZE // _SMALLEST_GROUP * 2 * LANES  # floats, for a block of one panel
_PER_WORD = small_scales.PER_WORD


@simd.operation(vector, None, None, types.int64)
def _widened(builder: Any, factors: Any, words: Any, slot: Any) -> Any:
    """The small scales in `slot` of 16 words, times their rows' factors."""
    loaded = builder.bitcast(emit_load(builder, words), WORDS)
    shift = builder.shl(emit_splat(builder, builder.trunc(slot, I32)), WORDS(3))
    octets = builder.and_(builder.lshr(loaded, shift), WORDS(0xFF))
    bits = builder.add(builder.shl(octets, WORDS(20)), WORDS(127 - small_scales.EXPONENT_BIAS << 23))
    return builder.fmul(builder.bitcast(bits, FLOATS), emit_load(builder, factors))


def find_terms(
    scales: Pointer, groups: int, panel: int, panels: int, first: int, count: int, scratch: Pointer
) -> tuple[Pointer, int]:
    """Where `count` groups' terms lie for `panel`, and how far on for the next. Small scales take `_in_scratch`."""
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


@overload(find_terms)  # type: ignore[untyped-decorator]
def _by_type(scales: Pointer, groups: int, panel: int, panels: int, first: int, count: int, scratch: Pointer) -> Any:
    return _in_scratch if scales.dtype == types.int32 else find_terms
