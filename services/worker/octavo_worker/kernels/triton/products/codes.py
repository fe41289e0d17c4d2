"""Reading quantized weights: the products' loop, embeddings, and whole matrices for cuBLASLt.

The loop expands them in registers, two with each instruction, and multiplies in 16 bits.
"""

import triton
import triton.language as tl

from octavo_worker.kernels import small_scales
from octavo_worker.kernels.interface import Code
from octavo_worker.kernels.triton import launch, rowwise
from octavo_worker.kernels.triton.products import packing
from octavo_worker.kernels.triton.products.operands import DENSE, Inputs, Rows, Weights
from octavo_worker.kernels.triton.products.tiles import Tile

_BLOCK = tl.constexpr(packing.BLOCK)
_UINT4 = tl.constexpr(int(Code.UINT4))
_UINT8 = tl.constexpr(int(Code.UINT8))
_FLOAT8 = tl.constexpr(int(Code.FLOAT8))
_FLOAT4 = tl.constexpr(int(Code.FLOAT4))
_SCALES_A_WORD = tl.constexpr(small_scales.PER_WORD)
_SMALL_SCALE_BIAS = tl.constexpr((127 - small_scales.EXPONENT_BIAS) << 23)  # added to its bits, in a float32's places


@triton.constexpr_function
def _bits(code: int) -> int:
    return Code(code).bits


@triton.constexpr_function
def _plane_width(code: int) -> int:
    return packing.BLOCK * Code(code).bits // packing.WORD_BITS


@triton.constexpr_function
def _pair_type(terms: tl.pointer_type) -> tl.pointer_type:
    return tl.pointer_type(tl.int64 if terms.element_ty.primitive_bitwidth == 32 else tl.int32)


@triton.constexpr_function
def _field_assembly(shift: int, mask: int) -> str:
    """0xEA is the truth table of (a & b) | c."""
    move = f"shl.b32 t, $1, {shift}" if shift >= 0 else f"shr.b32 t, $1, {-shift}"
    return f"{{ .reg .b32 t; {move}; lop3.b32 $0, t, {(mask & 0xFFFF) * 0x10001}, $2, 0xEA; }}"


@triton.jit
def _field(words: tl.tensor, SHIFT: tl.constexpr, MASK: tl.constexpr, rest: tl.tensor) -> tl.tensor:
    """(words << SHIFT) & MASK | rest, on 16-bit words. The mask must take no bit that the shift brings in.

    Written plainly, it takes three times the instructions, since LLVM parts the two words of a register.
    """
    if launch.IS_COMPILED:
        ASSEMBLY: tl.constexpr = _field_assembly(SHIFT, MASK)
        placed = tl.inline_asm_elementwise(ASSEMBLY, "=r,r,r", [words, rest], dtype=tl.int16, is_pure=True, pack=2)
    else:
        placed = (words << SHIFT if SHIFT >= 0 else words >> -SHIFT) & MASK | rest
    return placed


@triton.jit
def _integers(words: tl.tensor, PLANE: tl.constexpr, CODE: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    """A plane's codes less the middle one. Each becomes a float by taking the low bits of one whose last bit is 1."""
    BASE: tl.constexpr = 128.0 if tl.bfloat16 == HALF else 1024.0
    base = tl.full(words.shape, 0x4300 if tl.bfloat16 == HALF else 0x6400, tl.int16)  # its bits
    if CODE == _UINT4:
        values = _field(words, -4 * PLANE, 0xF, base).to(HALF, bitcast=True) - (BASE + 8)
    else:  # a bfloat16 has room for seven bits. The eighth is the sign, and adds 128 to what is subtracted.
        low = _field(words, -8 * PLANE, 0x7F, base).to(HALF, bitcast=True)
        values = low - _field(words, -8 * PLANE, 0x80, base).to(HALF, bitcast=True)
    return values


@triton.jit
def _floats(words: tl.tensor, PLANE: tl.constexpr, CODE: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    """A plane's codes in the places of a wider float. They are too small by the difference of the exponents' biases."""
    BITS: tl.constexpr = _bits(CODE)
    LOWEST: tl.constexpr = (7 if tl.bfloat16 == HALF else 10) - (3 if CODE == _FLOAT8 else 1)  # of the mantissa
    sign = _field(words, 16 - BITS * (PLANE + 1), -0x8000, tl.zeros_like(words))
    return _field(words, LOWEST - BITS * PLANE, (2 ** (BITS - 1) - 1) << LOWEST, sign).to(HALF, bitcast=True)


@triton.jit
def _expand(
    words: tl.tensor, scale: tl.tensor, offset: tl.tensor, PLANE: tl.constexpr, CODE: tl.constexpr
) -> tl.tensor:
    """One plane's weights, of the scale's type."""
    HALF: tl.constexpr = tl.bfloat16 if scale.dtype == tl.bfloat16 else tl.float16
    if CODE == _FLOAT8:  # whose scale makes up for the bias
        expanded = _floats(words, PLANE, CODE, HALF).to(scale.dtype) * scale
    elif CODE == _FLOAT4:
        unit = tl.full(words.shape, 2.0**126 if tl.bfloat16 == HALF else 2.0**14, scale.dtype)
        expanded = _floats(words, PLANE, CODE, HALF).to(scale.dtype) * unit * scale
    else:
        values = _integers(words, PLANE, CODE, HALF).to(scale.dtype)
        expanded = tl.fma(values, tl.broadcast_to(scale, values.shape), tl.broadcast_to(offset, values.shape))
    return expanded


@triton.jit
def _load_factors(weights: Weights, scales: tl.tensor, channels: tl.tensor) -> tl.tensor:
    """What multiplies all the small scales of a row. Other codes have none."""
    return tl.load(scales + channels).to(tl.float32, bitcast=True) if weights.CODE == _FLOAT4 else channels


@triton.jit
def _load_terms(
    weights: Weights,
    scales: tl.tensor,
    factors: tl.tensor,
    channels: tl.tensor,
    block: tl.tensor,
    column: tl.tensor,
    TYPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The scale and the offset at a column of a block. It is one load of 4 bytes: a loop fetches nothing less ahead."""
    SIZE: tl.constexpr = weights.GROUP_SIZE
    if weights.CODE == _FLOAT4:
        word = 1 + block * (_BLOCK // SIZE // _SCALES_A_WORD) + column // SIZE // _SCALES_A_WORD
        octet = tl.load(scales + word * weights.outputs + channels) >> column // SIZE % _SCALES_A_WORD * 8 & 0xFF
        scale = (((octet << 20) + _SMALL_SCALE_BIAS).to(tl.float32, bitcast=True) * factors).to(TYPE)
        offset = scale  # unused
    else:
        group = block * (_BLOCK // SIZE) + column // SIZE if _BLOCK % SIZE == 0 else (block * _BLOCK + column) // SIZE
        if weights.CODE == _FLOAT8:
            UNIT: tl.constexpr = 2.0**120 if tl.bfloat16 == TYPE else 2.0**8
            scale = (tl.load(scales + group * weights.outputs + channels) * UNIT).to(TYPE)
            offset = scale  # unused
        else:
            STORED: tl.constexpr = scales.dtype.element_ty
            BITS: tl.constexpr = tl.int32 if tl.float32 == STORED else tl.int16
            pair = tl.load(scales.to(_pair_type(scales.dtype)) + group * weights.outputs + channels)
            scale = pair.to(BITS).to(STORED, bitcast=True).to(TYPE)
            offset = (pair >> STORED.primitive_bitwidth).to(BITS).to(STORED, bitcast=True).to(TYPE)
    return scale, offset


@triton.jit
def _load_runs(
    weights: Weights,
    scales: tl.tensor,
    factors: tl.tensor,
    channels: tl.tensor,
    block: tl.tensor,
    FIRST: tl.constexpr,
    STEP: tl.constexpr,
    RUNS: tl.constexpr,
    TYPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """[channel, run] scales and offsets, at columns that are STEP apart.

    It uses no `tl.arange`. With one, Triton would pass the expanded weights through shared memory.
    """
    if RUNS == 1:
        scale, offset = _load_terms(weights, scales, factors, channels[:, None], block, FIRST, TYPE)
    else:
        even = _load_runs(weights, scales, factors, channels, block, FIRST, 2 * STEP, RUNS // 2, TYPE)
        odd = _load_runs(weights, scales, factors, channels, block, FIRST + STEP, 2 * STEP, RUNS // 2, TYPE)
        scale = tl.interleave(even[0], odd[0])
        offset = tl.interleave(even[1], odd[1])
    return scale, offset


@triton.jit
def _word_offsets(weights: Weights, channels: tl.tensor, block: tl.tensor, word: tl.tensor) -> tl.tensor:
    if weights.CODE == _FLOAT8:
        place = channels * tl.cdiv(weights.inputs, _BLOCK) + block
    else:
        place = block * weights.outputs + channels
    return place * _plane_width(weights.CODE) + word


@triton.jit
def _expand_plane(
    weights: Weights,
    words: tl.tensor,
    scales: tl.tensor,
    factors: tl.tensor,
    channels: tl.tensor,
    block: tl.tensor,
    PLANE: tl.constexpr,
    TYPE: tl.constexpr,
) -> tl.tensor:
    """[channel, column] weights of one plane, from its block's words."""
    WIDTH: tl.constexpr = words.shape[1]
    RUN: tl.constexpr = min(weights.GROUP_SIZE & -weights.GROUP_SIZE, _BLOCK)  # so many columns surely share a group
    RUNS: tl.constexpr = max(WIDTH // RUN, 1)
    # The column is spelt alike for all planes of a run, so that they share one load.
    scale, offset = _load_runs(weights, scales, factors, channels, block, PLANE * WIDTH // RUN * RUN, RUN, RUNS, TYPE)
    if RUNS > 1:
        SPREAD: tl.constexpr = (words.shape[0], RUNS, RUN)
        scale = tl.reshape(tl.broadcast_to(scale[:, :, None], SPREAD), words.shape)
        offset = tl.reshape(tl.broadcast_to(offset[:, :, None], SPREAD), words.shape)
    return _expand(words, scale, offset, PLANE, weights.CODE)


@triton.jit
def multiply(
    x: Inputs, rows: Rows, weights: Weights, channels: tl.tensor, tile: Tile, IS_EVEN: tl.constexpr
) -> tl.tensor:
    """x[rows] @ weights[channels].T in float32. The weights are the left operand: only that can stay in registers."""
    WIDTH: tl.constexpr = _plane_width(weights.CODE)
    data = weights.data + rows.expert * weights.data_stride
    scales = weights.scales + rows.expert * weights.scales_stride
    factors = _load_factors(weights, scales, channels[:, None])
    num_blocks = tl.cdiv(weights.inputs, _BLOCK)
    word = tl.arange(0, WIDTH)
    sources = x.data + rows.of_inputs[None, :] * weights.inputs + word[:, None]
    sums = tl.zeros((tile.columns, tile.rows), tl.float32)
    for first_block in tl.range(0, num_blocks, tile.depth // _BLOCK, num_stages=tile.stages):
        for step in tl.static_range(tile.depth // _BLOCK):
            block = first_block + step
            stored = block if IS_EVEN else tl.minimum(block, num_blocks - 1)  # one after the last meets zeros
            words = tl.load(data + _word_offsets(weights, channels[:, None], stored, word[None, :]))
            for plane in tl.static_range(_BLOCK // WIDTH):
                first = block * _BLOCK + plane * WIDTH
                has_row = rows.exist[None, :]
                inside = has_row if IS_EVEN else has_row & (word + first < weights.inputs)[:, None]
                inputs = tl.load(sources + first, inside, 0.0)
                expanded = _expand_plane(weights, words, scales, factors, channels, stored, plane, inputs.dtype)
                sums = tl.dot(expanded, inputs, sums, input_precision="ieee")
    return tl.trans(sums)


@triton.jit
def load_row(weights: Weights, channel: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Some weights of one row, in float32."""
    WIDTH: tl.constexpr = _plane_width(weights.CODE)
    channels = channel + tl.zeros_like(columns)
    block = columns // _BLOCK
    words = tl.load(weights.data + _word_offsets(weights, channels, block, columns % WIDTH))
    words = (words >> columns % _BLOCK // WIDTH * _bits(weights.CODE)).to(tl.int16)
    factors = _load_factors(weights, weights.scales, channels)
    scale, offset = _load_terms(weights, weights.scales, factors, channels, block, columns % _BLOCK, tl.float32)
    return _expand(words, scale, offset, 0, weights.CODE)


@launch.kernel("history_stride")
def embed(
    out: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    history: tl.tensor,
    history_stride: int,
    tokens: Weights,
    first_token: int,
    position_table: tl.tensor | None,
    WIDTH: tl.constexpr,
) -> None:
    """Look tokens up in a table, dense or quantized. A head that is tied to it reads the same copy."""
    launch.begin_short()
    index, columns = rowwise.own_block()
    row = tl.load(rows + index).to(tl.int64)
    position = tl.load(positions + index).to(tl.int64)
    token = tl.load(history + row * history_stride + position, position >= 0, -1).to(tl.int64) - first_token
    ours = (token >= 0) & (token < tokens.outputs)
    if tokens.CODE == DENSE:
        value = tl.load(tokens.data + token * WIDTH + columns, ours & (columns < WIDTH), 0.0).to(tl.float32)
    else:
        value = tl.where(ours, load_row(tokens, tl.where(ours, token, 0), tl.minimum(columns, WIDTH - 1)), 0.0)
    if position_table is not None:
        value += tl.load(position_table + position * WIDTH + columns, (position >= 0) & (columns < WIDTH), 0.0)
    tl.store(out + index * WIDTH + columns, value, columns < WIDTH)


@launch.kernel()
def expand_matrix(out: tl.tensor, weights: Weights, CHANNELS: tl.constexpr) -> None:
    """Write one block of some rows as dense weights: the very ones that `multiply` takes."""
    launch.begin_before_library()
    WIDTH: tl.constexpr = _plane_width(weights.CODE)
    wanted = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    channels = tl.minimum(wanted, weights.outputs - 1)
    block = tl.program_id(1)
    word = tl.arange(0, WIDTH)[None, :]
    words = tl.load(weights.data + _word_offsets(weights, channels[:, None], block, word))
    factors = _load_factors(weights, weights.scales, channels[:, None])
    for plane in tl.static_range(_BLOCK // WIDTH):
        expanded = _expand_plane(weights, words, weights.scales, factors, channels, block, plane, out.dtype.element_ty)
        columns = block * _BLOCK + plane * WIDTH + word
        inside = (wanted < weights.outputs)[:, None] & (columns < weights.inputs)
        tl.store(out + channels.to(tl.int64)[:, None] * weights.inputs + columns, expanded, inside)
