"""The products' kernels. Each finds its tile's rows, and `write_tile` runs the loop that suits the weights.

A channel is a row of the weights. A gated product's tile has some gates' channels, and then their up projections'.
"""

import triton
import triton.language as tl

from octavo_worker.kernels.triton import launch
from octavo_worker.kernels.triton.activation import Epilogue, activated
from octavo_worker.kernels.triton.products import codes, dense, fp8
from octavo_worker.kernels.triton.products.operands import DENSE, Weights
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
    out_rows: tl.tensor,
    x: tl.tensor,
    rows: tl.tensor,
    has_row: tl.tensor,
    weights: Weights,
    column_tile: tl.tensor,
    tile: Tile,
    epilogue: Epilogue,
    IS_EVEN: tl.constexpr,
    expert: tl.tensor = 0,
    x_scales: tl.tensor | None = None,
    x_scales_stride: tl.tensor = 0,
    x_tiles: tl.tensor_descriptor | None = None,
    weight_tiles: tl.tensor_descriptor | None = None,
    first_row: tl.tensor = 0,
) -> None:
    """out[out_rows] = x[rows] @ weights.T, for one tile's columns of a result of `width`.

    FP8 inputs come with `x_scales`. With descriptors, TMA loads the rows from `first_row` on.
    IS_EVEN says that the tile's depth divides the inputs.
    """
    TYPE: tl.constexpr = out.dtype.element_ty
    COLUMNS: tl.constexpr = tile.columns // 2 if epilogue.is_gated else tile.columns
    first_channel = column_tile * COLUMNS
    lanes = tl.arange(0, tile.columns)
    # The last channel repeats past the edge, so that no load needs a mask.
    channels = tl.minimum(first_channel + lanes % COLUMNS, width - 1) + lanes // COLUMNS * width
    if x_scales is not None:
        sums = fp8.multiply(
            x=x,
            x_tiles=x_tiles,
            x_scales=x_scales,
            x_scales_stride=x_scales_stride,
            first_row=first_row,
            rows=rows,
            has_row=has_row,
            weights=weights,
            weight_tiles=weight_tiles,
            expert=expert,
            first_channel=first_channel,
            channels=channels,
            tile=tile,
            IS_GATED=epilogue.is_gated,
        )
    elif weights.CODE == DENSE:
        sums = dense.multiply(
            x=x,
            x_tiles=x_tiles,
            first_row=first_row,
            rows=rows,
            has_row=has_row,
            weights=weights,
            weight_tiles=weight_tiles,
            expert=expert,
            first_channel=first_channel,
            channels=channels,
            tile=tile,
            IS_GATED=epilogue.is_gated,
            IS_EVEN=IS_EVEN,
        )
    else:
        sums = codes.multiply(x, rows, has_row, weights, expert, channels, tile, IS_EVEN)
    if weights.HAS_BIAS:  # it is added to rounded sums, as it is to cuBLASLt's
        bias = tl.load(weights.bias + expert * weights.outputs + channels)
        sums = sums.to(TYPE).to(tl.float32) + bias.to(tl.float32)[None, :]
    columns = first_channel + tl.arange(0, COLUMNS)[None, :]
    inside = has_row[:, None] & (columns < width)
    tl.store(out + out_rows[:, None] * width + columns, _finish(sums, epilogue, TYPE), inside)


@launch.kernel("num_rows")
def linear(
    out: tl.tensor,
    width: int,
    x: tl.tensor,
    x_scales: tl.tensor | None,
    x_scales_stride: int,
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
    rows = (first_row + tl.arange(0, tile.rows)).to(tl.int64)
    write_tile(
        out=out,
        width=width,
        out_rows=rows,
        x=x,
        rows=rows,
        has_row=rows < num_rows,
        weights=weights,
        column_tile=column_tile,
        tile=tile,
        epilogue=epilogue,
        IS_EVEN=IS_EVEN,
        x_scales=x_scales,
        x_scales_stride=x_scales_stride,
        x_tiles=x_tiles,
        weight_tiles=weight_tiles,
        first_row=first_row,
    )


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
    out: tl.tensor,
    x: tl.tensor,
    num_tokens: int,
    weights: Weights,
    tile: Tile,
    epilogue: Epilogue,
    IS_EVEN: tl.constexpr,
) -> None:
    launch.begin_long()
    head = tl.program_id(2).to(tl.int64)
    tokens = tl.program_id(0) * tile.rows + tl.arange(0, tile.rows)
    rows = tokens.to(tl.int64) * tl.num_programs(2) + head
    write_tile(
        out=out,
        width=weights.outputs,
        out_rows=rows,
        x=x,
        rows=rows,
        has_row=tokens < num_tokens,
        weights=weights,
        column_tile=tl.program_id(1),
        tile=tile,
        epilogue=epilogue,
        IS_EVEN=IS_EVEN,
        expert=head,
    )


@launch.kernel("num_tokens")
def grouped_linear(
    out: tl.tensor,
    width: int,
    x: tl.tensor,
    x_scales: tl.tensor | None,
    x_scales_stride: int,
    weights: Weights,
    counts: tl.tensor,
    buckets: tl.tensor,
    num_tokens: int,
    tile: Tile,
    epilogue: Epilogue,
    IS_EVEN: tl.constexpr,
    SLOTS_PER_ROW: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
) -> None:
    """One tile of one expert's product. An expert's programs are adjacent, to share its weights in the L2 cache.

    Only the device knows how full the buckets are. So this is launched with the most programs that any routing could
    need, and each finds its expert from the counts. Those that are left over end at once.
    """
    launch.begin_long()
    column_tiles = tl.cdiv(weights.outputs, tile.columns)
    all_experts = tl.arange(0, EXPERT_BLOCK)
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
    write_tile(
        out=out,
        width=width,
        out_rows=slots.to(tl.int64),
        x=x,
        rows=(slots // SLOTS_PER_ROW).to(tl.int64),
        has_row=places < count,
        weights=weights,
        column_tile=column_tile,
        tile=tile,
        epilogue=epilogue,
        IS_EVEN=IS_EVEN,
        expert=expert,
        x_scales=x_scales,
        x_scales_stride=x_scales_stride,
    )
