"""The loop on dense weights."""

import triton
import triton.language as tl

from octavo_worker.kernels.triton.products.operands import Inputs, Rows, Weights
from octavo_worker.kernels.triton.products.tiles import Tile


@triton.jit
def load_channels(
    tiles: tl.tensor_descriptor, first_channel: tl.tensor, k: tl.tensor, IS_GATED: tl.constexpr
) -> tl.tensor:
    """By TMA. A gated matrix is described as two, so that one load has some gates and their up projections."""
    if IS_GATED:
        halves = tiles.load([0, first_channel, k])
        channels = tl.reshape(halves, (2 * halves.shape[1], halves.shape[2]))
    else:
        channels = tiles.load([first_channel, k])
    return channels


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
    IS_EVEN: tl.constexpr,
) -> tl.tensor:
    """x[rows] @ weights[channels].T in float32."""
    depth = tl.arange(0, tile.depth)[None, :]
    sources = x.data + rows.of_inputs[:, None] * weights.inputs + depth
    data = weights.data + rows.expert * weights.data_stride
    stored = data + channels.to(tl.int64)[:, None] * weights.inputs + depth
    sums = tl.zeros((tile.columns, tile.rows) if tile.is_swapped else (tile.rows, tile.columns), tl.float32)
    for k in range(0, weights.inputs, tile.depth):
        if x_tiles is not None:
            a = x_tiles.load([rows.first, k])
            b = load_channels(weight_tiles, first_channel, k, IS_GATED)
        elif IS_EVEN:
            a = tl.load(sources + k, rows.exist[:, None], 0.0)
            b = tl.load(stored + k)
        else:
            a = tl.load(sources + k, rows.exist[:, None] & (depth < weights.inputs - k), 0.0)
            b = tl.load(stored + k, depth < weights.inputs - k, 0.0)
        if tile.is_swapped:
            sums = tl.dot(b, tl.trans(a), sums, input_precision="ieee")
        else:
            sums = tl.dot(a, tl.trans(b), sums, input_precision="ieee")
    return tl.trans(sums) if tile.is_swapped else sums
