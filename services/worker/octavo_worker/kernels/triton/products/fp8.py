"""The loop on the FP8 tensor cores. A token has a scale of its own for every 128 inputs, in a batch of any size."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo_worker.kernels.interface import Matrix
from octavo_worker.kernels.triton import launch
from octavo_worker.kernels.triton.launch import cdiv
from octavo_worker.kernels.triton.products import dense, packing, tiles
from octavo_worker.kernels.triton.products.operands import Inputs, Rows, Weights
from octavo_worker.kernels.triton.products.tiles import Tile

TYPE = torch.float8_e4m3fn
_LARGEST = tl.constexpr(torch.finfo(TYPE).max)
_BLOCK = tl.constexpr(packing.BLOCK)
_ROUNDED_BLOCKS = 8  # by one program


def stored_values(matrix: Matrix) -> Tensor:
    """[outputs, inputs], padded and ordered as what `rounded` gives."""
    return matrix.data.flatten(1).view(TYPE)


def rounded(x: Tensor, is_for_library: bool = False) -> Inputs:
    """The values are padded to whole blocks, each in the order of the weights' bytes. Scales are [blocks, tokens].

    For our own tiles the scales have room for whole tiles of tokens, so that they are read with no mask.
    """
    padding = 1 if is_for_library else tiles.MOST_ROWS
    tokens, inputs = x.shape
    num_blocks = cdiv(inputs, packing.BLOCK)
    values = x.new_empty(tokens, num_blocks * packing.BLOCK, dtype=TYPE)
    scales = x.new_empty(num_blocks, tokens + -tokens % padding, dtype=torch.float32)
    round_tokens[tokens, cdiv(num_blocks, _ROUNDED_BLOCKS)](
        out=values,
        scales=scales,
        scales_stride=scales.stride(0),
        x=x,
        inputs=inputs,
        BLOCKS=_ROUNDED_BLOCKS,
        IS_FOR_LIBRARY=is_for_library,
    )
    return Inputs(values, scales, scales.stride(0), IS_FP8=launch.constant(True))


@launch.kernel("scales_stride")
def round_tokens(
    out: tl.tensor,
    scales: tl.tensor,
    scales_stride: int,
    x: tl.tensor,
    inputs: int,
    BLOCKS: tl.constexpr,
    IS_FOR_LIBRARY: tl.constexpr,
) -> None:
    if IS_FOR_LIBRARY:
        launch.begin_before_library()
    else:
        launch.begin_short()
    token = tl.program_id(0).to(tl.int64)
    num_blocks = tl.cdiv(inputs, _BLOCK)
    blocks = tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    columns = blocks * _BLOCK + tl.arange(0, _BLOCK // 2)[None, :]
    first_plane = tl.load(x + token * inputs + columns, columns < inputs, 0.0)
    second_plane = tl.load(x + token * inputs + columns + _BLOCK // 2, columns + _BLOCK // 2 < inputs, 0.0)
    values = tl.interleave(first_plane, second_plane).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True) / _LARGEST, 1e-30)
    places = (token * num_blocks + blocks) * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    tl.store(out + places, (values * (1 / scale)).to(out.dtype.element_ty), blocks < num_blocks)
    tl.store(scales + blocks * scales_stride + token, scale, blocks < num_blocks)


@triton.jit
def multiply(
    x: Inputs,
    rows: Rows,
    weights: Weights,
    channels: tl.tensor,
    first_channel: tl.tensor,
    x_tiles: tl.tensor_descriptor | None,
    weight_tiles: tl.tensor_descriptor | None,
    tile: Tile,
    IS_GATED: tl.constexpr,
) -> tl.tensor:
    """x[rows] @ weights[channels].T in float32. Each block is summed alone, and then scaled and added."""
    CHANNELS_AXIS: tl.constexpr = 0 if tile.is_swapped else 1
    num_blocks = tl.cdiv(weights.inputs, _BLOCK)
    scales = weights.scales + rows.expert * weights.scales_stride
    of_first_block = tl.load(scales + channels)
    depth = tl.arange(0, _BLOCK)[None, :]
    data = (weights.data + rows.expert * weights.data_stride).to(x.data.dtype)
    sources = x.data + rows.of_inputs[:, None] * (num_blocks * _BLOCK) + depth
    stored = data + channels.to(tl.int64)[:, None] * (num_blocks * _BLOCK) + depth
    sums = tl.zeros((tile.columns, tile.rows) if tile.is_swapped else (tile.rows, tile.columns), tl.float32)
    for block in tl.range(num_blocks, num_stages=tile.stages):
        if x_tiles is None:
            a = tl.load(sources + block * _BLOCK, rows.exist[:, None], 0.0)
            b = tl.load(stored + block * _BLOCK)
        else:
            a = x_tiles.load([rows.first, block * _BLOCK])
            b = dense.load_channels(weight_tiles, first_channel, block * _BLOCK, IS_GATED)
        of_rows = tl.expand_dims(tl.load(x.scales + block * x.scales_stride + rows.of_inputs), CHANNELS_AXIS)
        of_block = scales + block * weights.outputs
        if weights.HAS_BLOCK_SCALES:  # a thread then multiplies scales once for each row, and not for each sum
            scale = of_rows * tl.load(of_block + first_channel)
            if IS_GATED:
                is_gate = tl.expand_dims(tl.arange(0, tile.columns) < tile.columns // 2, 1 - CHANNELS_AXIS)
                scale = tl.where(is_gate, scale, of_rows * tl.load(of_block + first_channel + weights.outputs // 2))
        else:
            of_channels = of_first_block if weights.HAS_ROW_SCALES else tl.load(of_block + channels)
            scale = of_rows * tl.expand_dims(of_channels, 1 - CHANNELS_AXIS)
        part = tl.dot(b, tl.trans(a)) if tile.is_swapped else tl.dot(a, tl.trans(b))
        sums = tl.fma(part, tl.broadcast_to(scale, part.shape), sums)
    return tl.trans(sums) if tile.is_swapped else sums
