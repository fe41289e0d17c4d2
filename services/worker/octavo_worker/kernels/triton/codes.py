"""Quantized weights: how they lie on the device, and how they are expanded in registers.

A row is cut into blocks of BLOCK columns, and a block into planes: eight of 4-bit codes, or four of 8-bit ones. Word
`i` of a block holds column `i` of each plane. So one shift and mask of the block's words gives a plane, which is a run
of adjacent columns. It goes to the tensor cores from the registers that it is in, and its rows have one scale each.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo_worker.kernels import small_scales
from octavo_worker.kernels.interface import Code, Matrix, Quantized

BLOCK = 128
_BLOCK = tl.constexpr(BLOCK)
_UINT4 = tl.constexpr(int(Code.UINT4))
_FLOAT8 = tl.constexpr(int(Code.FLOAT8))
_FLOAT4 = tl.constexpr(int(Code.FLOAT4))
_SCALES_A_WORD = tl.constexpr(small_scales.PER_WORD)


def new_tables(chunk: Quantized, count: int, outputs: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Zeros for the words [expert, output, block, word] and the terms [expert, output, group, scale and zero].

    Small scales are [expert, output, word, 1]. A tile's loads are adjacent in memory, except that FP8 stays in rows,
    which is how `scaled_mm` takes it.
    """
    coding = chunk.coding
    num_blocks = triton.cdiv(chunk.words.shape[1] * 32 // coding.code.bits, BLOCK)
    num_groups = triton.cdiv(num_blocks * BLOCK, coding.group_size)
    block_words = BLOCK * coding.code.bits // 32
    if coding.code is Code.FLOAT8:
        words = torch.zeros(count, outputs, num_blocks, block_words, dtype=torch.int32, device=device)
    else:
        words = torch.zeros(count, num_blocks, outputs, block_words, dtype=torch.int32, device=device).transpose(1, 2)
    length, width = (small_scales.num_words(num_groups), 1) if coding.code is Code.FLOAT4 else (num_groups, 2)
    terms = torch.zeros(count, length, outputs, width, dtype=chunk.scales.dtype, device=device).transpose(1, 2)
    return words, terms


def write_rows(words: Tensor, terms: Tensor, chunk: Quantized) -> None:
    """Put a chunk into its rows of one expert's tables."""
    bits = chunk.coding.code.bits
    rows, num_blocks, block_words = words.shape
    shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=words.device)
    in_order = (chunk.words.to(words.device)[:, :, None] >> shifts & (1 << bits) - 1).flatten(1)
    padded = torch.nn.functional.pad(in_order, (0, num_blocks * BLOCK - in_order.shape[1]))
    planes = padded.view(rows, num_blocks, len(shifts), block_words)
    words.copy_((planes << shifts[:, None]).sum(2, dtype=torch.int32))
    given = chunk.scales.unflatten(1, (-1, terms.shape[2]))
    terms[:, : given.shape[1]] = given


def constants(matrix: Matrix) -> dict[str, int]:
    """For a kernel that reads the matrix. One on dense weights ignores them."""
    coding = matrix.coding
    return {"CODE": int(coding.code) if coding else 0, "GROUP_SIZE": coding.group_size if coding else 0}


@triton.constexpr_function
def num_planes(code: int) -> int:
    return 32 // Code(code).bits


@triton.constexpr_function
def _is_multiple(size: int, of: int) -> bool:
    return size % of == 0


@triton.constexpr_function
def _pair_type(scales: tl.pointer_type) -> tl.pointer_type:
    return tl.pointer_type(tl.int64 if scales.element_ty.primitive_bitwidth == 32 else tl.int32)


@triton.jit
def word_offsets(
    outputs: tl.tensor,
    block: tl.tensor,
    word: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    CODE: tl.constexpr,
) -> tl.tensor:
    WIDTH: tl.constexpr = _BLOCK // num_planes(CODE)
    BLOCKS: tl.constexpr = (INPUTS + _BLOCK - 1) // _BLOCK
    return (outputs * BLOCKS + block if CODE == _FLOAT8 else block * OUTPUTS + outputs) * WIDTH + word


@triton.jit
def load_terms(scales: tl.tensor, offsets: tl.tensor, exists: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Scales and zeros in float32. Each pair is one load, since a loop fetches nothing of under 4 bytes ahead."""
    TYPE: tl.constexpr = scales.dtype.element_ty
    BITS: tl.constexpr = TYPE.primitive_bitwidth
    HALF: tl.constexpr = tl.int32 if BITS == 32 else tl.int16
    pairs = tl.load(scales.to(_pair_type(scales.dtype)) + offsets, exists, 0)
    scale = pairs.to(HALF).to(TYPE, bitcast=True).to(tl.float32)
    zero = (pairs >> BITS).to(HALF).to(TYPE, bitcast=True).to(tl.float32)
    return scale, zero


@triton.jit
def _small_scales(words: tl.tensor) -> tl.tensor:
    """Those in bits 20 to 27, times 2**126 by setting the three bits above, which undoes how `expand` reads codes."""
    return (words & 0x0FF00000 | 0x70000000).to(tl.float32, bitcast=True)


@triton.jit
def _times_factors(
    values: tl.tensor, scales: tl.tensor, outputs: tl.tensor, exists: tl.tensor, CODE: tl.constexpr
) -> tl.tensor:
    """Small scales leave each output's factor for the end."""
    if CODE == _FLOAT4:
        values *= tl.load(scales + outputs, exists, 0).to(tl.float32, bitcast=True)
    return values


@triton.jit
def _shifted(words: tl.tensor, BY: tl.constexpr) -> tl.tensor:
    return words << BY if BY >= 0 else words >> -BY


@triton.jit
def expand(
    words: tl.tensor, scale: tl.tensor, zero: tl.tensor, PLANE: tl.constexpr, CODE: tl.constexpr, TYPE: tl.constexpr
) -> tl.tensor:
    """One plane's weights. A code becomes a float by taking its place among a float's bits, with no conversion."""
    if CODE == _FLOAT8:
        # The sign goes to bit 31 and the rest to bits 20 to 26. As a float32, that is the value over 2**120.
        bits = (words << 24 - 8 * PLANE) >> 4 & -0x78100000
        weights = bits.to(tl.float32, bitcast=True) * (scale * 2.0**120)
    elif CODE == _FLOAT4:
        # Likewise to bits 22 to 24, for the value over 2**126.
        bits = (words << 28 - 4 * PLANE) >> 6 & -0x7E400000
        weights = bits.to(tl.float32, bitcast=True) * scale
    else:
        BITS: tl.constexpr = 4 if CODE == _UINT4 else 8
        # One shift brings several planes to the top of the mantissa. Each then takes the exponent that makes its
        # lowest bit worth 1, so that the float is BASE + code. With the exponent all ones, one mask does both.
        SHARING: tl.constexpr = 3 if CODE == _UINT4 else 2
        LOWEST: tl.constexpr = 23 - BITS * (SHARING - PLANE % SHARING)
        BASE: tl.constexpr = 2.0 ** (23 - LOWEST)
        shared = _shifted(words, LOWEST - BITS * PLANE) | 0x7F800000
        value = (shared & ((127 + 23 - LOWEST) << 23 | (2**BITS - 1) << LOWEST)).to(tl.float32, bitcast=True)
        if tl.float32 == TYPE:
            weights = (value - BASE - zero) * scale
        else:  # one instruction, whose offset is off by at most 1/128 of a code's step
            offset = -(zero + BASE) * scale
            weights = tl.fma(value, tl.broadcast_to(scale, value.shape), tl.broadcast_to(offset, value.shape))
    return weights.to(TYPE)


@triton.jit
def load_plane(
    words: tl.tensor,
    scales: tl.tensor,
    outputs: tl.tensor,
    exists: tl.tensor,
    block: tl.tensor,
    PLANE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    CODE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    TYPE: tl.constexpr,
) -> tl.tensor:
    """[output, column] weights of one plane, from its block's words. `outputs` is a vector, and `exists` its mask."""
    WIDTH: tl.constexpr = words.shape[1]
    RUN: tl.constexpr = min(GROUP_SIZE & -GROUP_SIZE, _BLOCK)  # so many columns are sure to share a group
    if CODE == _FLOAT4:
        BLOCK_WORDS: tl.constexpr = _BLOCK // GROUP_SIZE // _SCALES_A_WORD
        FIRST: tl.constexpr = PLANE * WIDTH // GROUP_SIZE
        packed = tl.load(scales + (1 + block * BLOCK_WORDS + FIRST // _SCALES_A_WORD) * OUTPUTS + outputs, exists, 0)
        SLOT: tl.constexpr = FIRST - FIRST // _SCALES_A_WORD * _SCALES_A_WORD
        if GROUP_SIZE < WIDTH:
            scale = _small_scales(packed[:, None] >> (tl.arange(0, WIDTH)[None, :] // GROUP_SIZE + SLOT) * 8 << 20)
        else:
            scale = _small_scales(_shifted(packed[:, None], 20 - 8 * SLOT))
        weights = expand(words, scale, scale, PLANE=PLANE, CODE=CODE, TYPE=TYPE)
    elif RUN >= WIDTH:  # spelt alike for all planes of a run, so that they share one load
        group = (block * _BLOCK + PLANE * WIDTH // RUN * RUN) // GROUP_SIZE
        scale, zero = load_terms(scales, offsets=group * OUTPUTS + outputs, exists=exists)
        weights = expand(words, scale[:, None], zero[:, None], PLANE=PLANE, CODE=CODE, TYPE=TYPE)
    else:
        groups = (block * _BLOCK + PLANE * WIDTH + tl.arange(0, WIDTH)[None, :]) // GROUP_SIZE
        scale, zero = load_terms(scales, offsets=groups * OUTPUTS + outputs[:, None], exists=exists[:, None])
        weights = expand(words, scale, zero, PLANE=PLANE, CODE=CODE, TYPE=TYPE)
    return weights


@triton.jit
def load_row(
    words: tl.tensor,
    scales: tl.tensor,
    output: tl.tensor,
    columns: tl.tensor,
    exists: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    CODE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
) -> tl.tensor:
    """Some weights of one row, in float32, and zeros where the mask is false."""
    WIDTH: tl.constexpr = _BLOCK // num_planes(CODE)
    offsets = word_offsets(output, columns // _BLOCK, columns % WIDTH, OUTPUTS=OUTPUTS, INPUTS=INPUTS, CODE=CODE)
    fields = tl.load(words + offsets, exists, 0) >> columns % _BLOCK // WIDTH * (32 // num_planes(CODE))
    groups = columns // GROUP_SIZE
    if CODE == _FLOAT4:
        packed = tl.load(scales + (1 + groups // _SCALES_A_WORD) * OUTPUTS + output, exists, 0)
        scale = _small_scales(packed >> groups % _SCALES_A_WORD * 8 << 20)
        zero = scale  # unused
    else:
        scale, zero = load_terms(scales, offsets=groups * OUTPUTS + output, exists=exists)
    weights = expand(fields, scale, zero, PLANE=0, CODE=CODE, TYPE=tl.float32)
    return _times_factors(weights, scales, outputs=output + tl.zeros_like(columns), exists=exists, CODE=CODE)


@triton.jit
def multiply_tile(
    x: tl.tensor,
    rows: tl.tensor,
    has_row: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    outputs: tl.tensor,
    split: tl.tensor,
    SPLITS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    STAGES: tl.constexpr,
    CODE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
) -> tl.tensor:
    """x[rows] @ weights[outputs].T in float32, over one of SPLITS shares of the blocks.

    The weights are the left operand, since only that one can stay in registers.
    """
    PLANES: tl.constexpr = num_planes(CODE)
    WIDTH: tl.constexpr = _BLOCK // PLANES
    BLOCKS: tl.constexpr = (INPUTS + _BLOCK - 1) // _BLOCK
    exists = _is_multiple(OUTPUTS, outputs.shape[0]) | (outputs < OUTPUTS)
    word = tl.arange(0, WIDTH)
    sources = x + rows[None, :] * INPUTS + word[:, None]
    sums = tl.zeros((outputs.shape[0], rows.shape[0]), tl.float32)
    for block in tl.range(split * BLOCKS // SPLITS, (split + 1) * BLOCKS // SPLITS, num_stages=STAGES):
        offsets = word_offsets(outputs[:, None], block, word[None, :], OUTPUTS=OUTPUTS, INPUTS=INPUTS, CODE=CODE)
        loaded = tl.load(words + offsets, exists[:, None], 0)
        for plane in tl.static_range(PLANES):
            first = block * _BLOCK + plane * WIDTH
            inside = _is_multiple(INPUTS, _BLOCK) | (first + word < INPUTS)
            inputs = tl.load(sources + first, has_row[None, :] & inside[:, None], 0.0)
            weights = load_plane(
                words=loaded,
                scales=scales,
                outputs=outputs,
                exists=exists,
                block=block,
                PLANE=plane,
                OUTPUTS=OUTPUTS,
                CODE=CODE,
                GROUP_SIZE=GROUP_SIZE,
                TYPE=inputs.dtype,
            )
            sums = tl.dot(weights, inputs, sums, input_precision="ieee")
    return tl.trans(_times_factors(sums, scales, outputs=outputs[:, None], exists=exists[:, None], CODE=CODE))


@triton.jit
def expand_matrix(
    out: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    CODE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
) -> None:
    """Write one block of some rows as dense weights."""
    WIDTH: tl.constexpr = _BLOCK // num_planes(CODE)
    outputs = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    exists = outputs < OUTPUTS
    block = tl.program_id(1)
    word = tl.arange(0, WIDTH)[None, :]
    offsets = word_offsets(outputs[:, None], block, word, OUTPUTS=OUTPUTS, INPUTS=INPUTS, CODE=CODE)
    loaded = tl.load(words + offsets, exists[:, None], 0)
    for plane in tl.static_range(num_planes(CODE)):
        weights = load_plane(
            words=loaded,
            scales=scales,
            outputs=outputs,
            exists=exists,
            block=block,
            PLANE=plane,
            OUTPUTS=OUTPUTS,
            CODE=CODE,
            GROUP_SIZE=GROUP_SIZE,
            TYPE=tl.float32 if CODE == _FLOAT4 else out.dtype.element_ty,
        )
        weights = _times_factors(weights, scales, outputs=outputs[:, None], exists=exists[:, None], CODE=CODE)
        columns = block * _BLOCK + plane * WIDTH + word
        tl.store(out + outputs.to(tl.int64)[:, None] * INPUTS + columns, weights, exists[:, None] & (columns < INPUTS))
