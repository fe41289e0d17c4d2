"""Expanding quantized weights in registers."""

import triton
import triton.language as tl

from octavo_worker.kernels.interface import Code

UINT4 = tl.constexpr(int(Code.UINT4))
_FLOAT8 = tl.constexpr(int(Code.FLOAT8))


@triton.jit
def expand(fields: tl.tensor, scale: tl.tensor, zero: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    """Weights in float32, from the codes in the lowest bits of `fields`."""
    if CODE == _FLOAT8:  # through float16, since chips before sm_89 have no 8-bit floats
        halves = ((fields & 0x80) << 8 | (fields & 0x7F) << 7).to(tl.uint16)
        value = halves.to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    else:  # as the low bits of 2**23, since converting an integer is several times slower than adding
        MASK: tl.constexpr = 0xF if CODE == UINT4 else 0xFF
        value = (fields & MASK | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0
    scale = scale.to(tl.float32)
    offset = -zero.to(tl.float32) * scale
    return tl.fma(value, tl.broadcast_to(scale, value.shape), tl.broadcast_to(offset, value.shape))


@triton.jit
def load_tile(
    words: tl.tensor,
    scales: tl.tensor,
    outputs: tl.tensor,
    exists: tl.tensor,
    start: tl.tensor,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    CODE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
) -> tl.tensor:
    """[output, DEPTH] weights from column `start` on, and zeros past the edges. `outputs` is a column of indices."""
    BITS: tl.constexpr = 4 if CODE == UINT4 else 8
    PER_WORD: tl.constexpr = 32 // BITS
    # The most columns that are sure to share a group: DEPTH is a power of two.
    RUN: tl.constexpr = min(GROUP_SIZE & -GROUP_SIZE, DEPTH)
    word = start // PER_WORD + tl.arange(0, DEPTH // PER_WORD)[None, :]
    loaded = tl.load(words + outputs * (COLUMNS // PER_WORD) + word, exists & (word < COLUMNS // PER_WORD), 0)
    fields = loaded[:, :, None] >> (tl.arange(0, PER_WORD) * BITS)[None, None, :]
    run = start + tl.arange(0, DEPTH // RUN)[None, :] * RUN
    terms = scales + 2 * (outputs * (COLUMNS // GROUP_SIZE) + run // GROUP_SIZE)
    inside = exists & (run < COLUMNS)
    scale = tl.load(terms, inside, 0.0)[:, :, None]
    zero = tl.load(terms + 1, inside, 0.0)[:, :, None]
    weights = expand(tl.reshape(fields, (outputs.shape[0], DEPTH // RUN, RUN)), scale, zero, CODE)
    return tl.reshape(weights, (outputs.shape[0], DEPTH))
