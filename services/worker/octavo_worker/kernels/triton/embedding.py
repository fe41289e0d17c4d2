"""Looking tokens up in a table, dense or quantized. A head that is tied to it reads the same copy."""

import triton.language as tl

from octavo_worker.kernels.triton import launch
from octavo_worker.kernels.triton.products import codes
from octavo_worker.kernels.triton.products.operands import DENSE, Weights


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
    BLOCK: tl.constexpr,
) -> None:
    launch.begin_short()
    index = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(rows + index).to(tl.int64)
    position = tl.load(positions + index).to(tl.int64)
    token = tl.load(history + row * history_stride + position, position >= 0, -1).to(tl.int64) - first_token
    ours = (token >= 0) & (token < tokens.outputs)
    if tokens.CODE == DENSE:
        value = tl.load(tokens.data + token * WIDTH + columns, ours & (columns < WIDTH), 0.0).to(tl.float32)
    else:
        value = tl.where(ours, codes.load_row(tokens, tl.where(ours, token, 0), tl.minimum(columns, WIDTH - 1)), 0.0)
    if position_table is not None:
        value += tl.load(position_table + position * WIDTH + columns, (position >= 0) & (columns < WIDTH), 0.0)
    tl.store(out + index * WIDTH + columns, value, columns < WIDTH)
