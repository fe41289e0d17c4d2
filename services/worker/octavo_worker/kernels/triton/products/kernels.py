"""The products' kernels. Each finds its tile's rows, and `write_tile` runs the loop that suits the weights.

A channel is a row of the weights. A gated product's tile has some gates' channels, and then their up projections'.
"""

import triton
import triton.language as tl

from octavo_worker.kernels.triton import launch
from octavo_worker.kernels.triton.activation import Epilogue, activated
from octavo_worker.kernels.triton.products import codes, dense, fp8
from octavo_worker.kernels.triton.products.operands import DENSE, Inputs, Rows, Weights
from octavo_worker.kernels.triton.products.tiles import Tile

_BAND = tl.constexpr(8)  # rows of tiles that go through the weights together, and so share them in the L2 cache


@triton.jit
def _locate_tile(index: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The row and column of a product's `index`th tile. Tiles go down a band of rows, then across it."""
    per_band = _BAND * column_tiles
    first_row = index // per_band * _BAND
    within = index % per_band
    height = tl.minimum(row_tiles - first_row, _BAND)
    return first_row + within % height, within // height


@triton.jit
def _finish(sums: tl.tensor, epilogue: Epilogue, TYPE: tl.constexpr) -> tl.tensor:
    """The sums are first rounded as if they had been stored, which is what cuBLASLt and `activate` do."""
    if epilogue.is_gated:
        halves = tl.permute(tl.reshape(sums, (sums.shape[0], 2, sums.shape[1] // 2)), (0, 2, 1))
        gate, up = tl.split(halves.to(TYPE).to(tl.float32))
        sums = activated(gate, up, epilogue)
    elif epilogue.is_active:
        rounded = sums.to(TYPE).to(tl.float32)
        sums = activated(rounded, rounded, epilogue)
    return sums.to(TYPE)


@triton.jit
def write_tile(
    out: tl.tensor,
    width: tl.tensor,
    x: Inputs,
    rows: Rows,
    weights: Weights,
    column_tile: tl.tensor,
    tile: Tile,
    epilogue: Epilogue,
    IS_EVEN: tl.constexpr,  # the tile's depth divides the inputs
    x_tiles: tl.tensor_descriptor | None = None,
    weight_tiles: tl.tensor_descriptor | None = None,
) -> None:
    """out[rows] = x[rows] @ weights.T, for one tile's columns of a result of `width`."""
    IS_GATED: tl.constexpr = epilogue.is_gated
    TYPE: tl.constexpr = out.dtype.element_ty
    COLUMNS: tl.constexpr = tile.columns // 2 if IS_GATED else tile.columns
    first_channel = column_tile * COLUMNS
    lanes = tl.arange(0, tile.columns)
    # The last channel repeats past the edge, so that no load needs a mask.
    channels = tl.minimum(first_channel + lanes % COLUMNS, width - 1) + lanes // COLUMNS * width
    if x.IS_FP8:
        sums = fp8.multiply(x, rows, weights, channels, first_channel, x_tiles, weight_tiles, tile, IS_GATED)
    elif weights.CODE == DENSE:
        sums = dense.multiply(x, rows, weights, channels, first_channel, x_tiles, weight_tiles, tile, IS_GATED, IS_EVEN)
    else:
        sums = codes.multiply(x, rows, weights, channels, tile, IS_EVEN)
    if weights.HAS_BIAS:  # it is added to rounded sums, as it is to cuBLASLt's
        bias = tl.load(weights.bias + rows.expert * weights.outputs + channels)
        sums = sums.to(TYPE).to(tl.float32) + bias.to(tl.float32)[None, :]
    columns = first_channel + tl.arange(0, COLUMNS)[None, :]
    inside = rows.exist[:, None] & (columns < width)
    tl.store(out + rows.of_outputs[:, None] * width + columns, _finish(sums, epilogue, TYPE), inside)


@launch.kernel("num_rows")
def linear(
    out: tl.tensor,
    width: int,
    x: Inputs,
    x_tiles: tl.tensor_descriptor | None,
    num_rows: int,
    weights: Weights,
    weight_tiles: tl.tensor_descriptor | None,
    tile: Tile,
    epilogue: Epilogue,
    IS_EVEN: tl.constexpr,
) -> None:
    launch.begin_long()
    column_tiles = tl.cdiv(weights.outputs, tile.columns)
    row_tile, column_tile = _locate_tile(tl.program_id(0), tl.cdiv(num_rows, tile.rows), column_tiles)
    first_row = row_tile * tile.rows
    indices = (first_row + tl.arange(0, tile.rows)).to(tl.int64)
    rows = Rows(of_inputs=indices, of_outputs=indices, exist=indices < num_rows, first=first_row)
    write_tile(out, width, x, rows, weights, column_tile, tile, epilogue, IS_EVEN, x_tiles, weight_tiles)


@launch.kernel("num_rows")
def persistent_gated_linear(
    out_tiles: tl.tensor_descriptor,
    x_tiles: tl.tensor_descriptor,
    weight_tiles: tl.tensor_descriptor,
    num_rows: int,
    width: int,
    inputs: int,
    tile: Tile,
    epilogue: Epilogue,
    PROGRAMS: tl.constexpr,
) -> None:
    """A program on each multiprocessor takes one tile after another, and loads the next while it stores the last."""
    launch.begin_long()
    COLUMNS: tl.constexpr = tile.columns // 2
    row_tiles = tl.cdiv(num_rows, tile.rows)
    column_tiles = tl.cdiv(width, COLUMNS)
    stored = tl.program_id(0) - PROGRAMS  # only with a counter of its own can the store overlap the loads
    for index in tl.range(tl.program_id(0), row_tiles * column_tiles, PROGRAMS, flatten=True):
        row_tile, column_tile = _locate_tile(index, row_tiles, column_tiles)
        sums = tl.zeros((tile.rows, tile.columns), tl.float32)
        for step in range(tl.cdiv(inputs, tile.depth)):
            a = x_tiles.load([row_tile * tile.rows, step * tile.depth])
            b = dense.load_channels(weight_tiles, column_tile * COLUMNS, step * tile.depth, IS_GATED=True)
            sums = tl.dot(a, tl.trans(b), sums)
        stored += PROGRAMS
        row_tile, column_tile = _locate_tile(stored, row_tiles, column_tiles)
        out_tiles.store([row_tile * tile.rows, column_tile * COLUMNS], _finish(sums, epilogue, out_tiles.dtype))


@launch.kernel("num_tokens")
def linear_by_head(
    out: tl.tensor, x: Inputs, num_tokens: int, weights: Weights, tile: Tile, epilogue: Epilogue, IS_EVEN: tl.constexpr
) -> None:
    launch.begin_long()
    head = tl.program_id(2).to(tl.int64)
    tokens = tl.program_id(0) * tile.rows + tl.arange(0, tile.rows)
    indices = tokens.to(tl.int64) * tl.num_programs(2) + head
    rows = Rows(of_inputs=indices, of_outputs=indices, exist=tokens < num_tokens, expert=head)
    write_tile(out, weights.outputs, x, rows, weights, tl.program_id(1), tile, epilogue, IS_EVEN)


@launch.kernel("num_tokens")
def grouped_linear(
    out: tl.tensor,
    width: int,
    x: Inputs,
    weights: Weights,
    counts: tl.tensor,
    buckets: tl.tensor,
    num_tokens: int,
    tile: Tile,
    epilogue: Epilogue,
    IS_EVEN: tl.constexpr,
    SLOTS_PER_ROW: tl.constexpr,
    EXPERTS: tl.constexpr,
) -> None:
    """One tile of one expert's product. An expert's programs are adjacent, to share its weights in the L2 cache.

    Only the device knows how full the buckets are. So this is launched with the most programs that any routing could
    need, and each finds its expert from the counts. Those that are left over end at once.
    """
    launch.begin_long()
    column_tiles = tl.cdiv(weights.outputs, tile.columns)
    all_experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    all_counts = tl.load(counts + all_experts, all_experts < EXPERTS, 0)
    ends = tl.cumsum(tl.cdiv(all_counts, tile.rows) * column_tiles, 0)  # where each expert's programs end
    is_earlier = ends <= tl.program_id(0)
    expert = tl.sum(is_earlier.to(tl.int32)).to(tl.int64)
    if expert >= EXPERTS:
        return
    first_program = tl.max(tl.where(is_earlier, ends, 0))
    count = tl.load(counts + expert)
    row_tile, column_tile = _locate_tile(tl.program_id(0) - first_program, tl.cdiv(count, tile.rows), column_tiles)
    places = row_tile * tile.rows + tl.arange(0, tile.rows)
    slots = tl.load(buckets + expert * num_tokens + places, places < count, 0)
    out_rows = slots.to(tl.int64)
    rows = Rows((slots // SLOTS_PER_ROW).to(tl.int64), of_outputs=out_rows, exist=places < count, expert=expert)
    write_tile(out, width, x, rows, weights, column_tile, tile, epilogue, IS_EVEN)
