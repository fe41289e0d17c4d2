"""`StreamKernels` in Triton.

A hyper-connection is two launches. Its product has so few outputs that one token would be one program, so its sum is
split: by blocks of columns, which are the same for any number of tokens, as is the order in which they are added.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo_worker.kernels.interface import Batch, NormWeights, Update
from octavo_worker.kernels.streams import LEAST_MATCH, HyperSpec, NgramTable
from octavo_worker.kernels.triton import launch, residual, rowwise
from octavo_worker.kernels.triton.kv_cache import widened
from octavo_worker.kernels.triton.launch import cdiv, next_power_of_2
from octavo_worker.kernels.triton.rowwise import sigmoid

_TOKENS = tl.constexpr(32)  # in a tile of the product
_COLUMNS = tl.constexpr(64)  # of each stream
_LEAST_MATCH = tl.constexpr(LEAST_MATCH)


class TritonStreams:
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def mix_and_collapse(
        self, streams: Tensor, update: Tensor | None, mixing: Tensor | None, spec: HyperSpec, norm: NormWeights
    ) -> tuple[Tensor, Tensor, Tensor]:
        tokens = len(streams)
        size = streams.shape[1] // spec.count
        parts = cdiv(size, _COLUMNS.value)
        logits = len(spec.bias)
        sizes = {"COUNT": spec.count, "SIZE": size, "LOGITS": logits, "SUMS": max(next_power_of_2(logits + 1), 16)}
        mixed = streams if update is None else torch.empty_like(streams)
        sums = streams.new_empty(tokens, parts, sizes["SUMS"], dtype=torch.float32)
        mix_and_project[cdiv(tokens, _TOKENS.value), parts](
            out=mixed,
            sums=sums,
            streams=streams,
            update=update,
            mixing=mixing,
            projection=spec.projection,
            num_tokens=tokens,
            **sizes,
            num_warps=8,
            num_stages=2,
        )
        x = streams.new_empty(tokens, size)
        mixing = sums.new_empty(tokens, spec.count + 1, spec.count)
        collapse[tokens, 2 if spec.rounds else 1](
            out=x,
            mixing=mixing,
            streams=mixed,
            sums=sums,
            bias=spec.bias,
            norm_epsilon=float(spec.norm_epsilon),
            epsilon=float(spec.epsilon),
            out_scale=norm.scale,
            out_epsilon=float(norm.epsilon),
            ROUNDS=spec.rounds,
            **sizes,
            **_whole_rows(size),
        )
        return mixed, x, mixing

    def add_and_norm(
        self, streams: Tensor, update: Tensor | None, gates: Tensor | None, count: int, norm: NormWeights
    ) -> Tensor:
        doubled = Update.of(update)._replace(scale=2.0)
        return residual.add_and_norm(streams, doubled, [norm], streams=count, gates=gates)[0]

    def gated_sum(self, streams: Tensor, gates: Tensor, count: int) -> Tensor:
        out = streams.new_empty(len(streams), streams.shape[1] // count)
        rowwise.over(gated_sum, out)(out=out, streams=streams, gates=gates, COUNT=count)
        return out

    def gate_by_match(self, queries: Tensor, keys: Tensor, value: Tensor) -> Tensor:
        tokens, size = value.shape
        out = torch.empty_like(keys)
        grid = tokens, keys.shape[1] // size
        gate_by_match[grid](out=out, queries=queries, keys=keys, value=value, SIZE=size, **_whole_rows(size))
        return out

    def embed_ngrams(self, batch: Batch, table: NgramTable) -> Tensor:
        length, size = table.rows.shape
        out = batch.rows.new_empty(len(batch.rows), len(table.hashes) * size, dtype=self._dtype)
        embed_ngrams[len(out), len(table.hashes)](
            out=out,
            rows=batch.rows,
            positions=batch.positions,
            history=batch.history,
            history_stride=batch.history.stride(0),
            table=table.rows,
            length=length,
            scale=table.scale,
            hashes=table.hashes,
            END_TOKEN=table.end_token,
            N=table.hashes.shape[1] - 2,
            SIZE=size,
            **_whole_rows(size),
        )
        return out


def _whole_rows(size: int) -> dict[str, int]:
    block = next_power_of_2(size)
    return {"BLOCK": block, "num_warps": min(max(block // 512, 4), 16)}


@launch.kernel("num_tokens")
def mix_and_project(
    out: tl.tensor,
    sums: tl.tensor,  # [tokens, blocks of columns, SUMS]: a block's share of each logit, and then of the squares
    streams: tl.tensor,
    update: tl.tensor | None,
    mixing: tl.tensor | None,
    projection: tl.tensor,
    num_tokens: int,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
    LOGITS: tl.constexpr,
    SUMS: tl.constexpr,
) -> None:
    launch.begin_short()
    token = (tl.program_id(0).to(tl.int64) * _TOKENS + tl.arange(0, _TOKENS))[:, None]
    columns = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    logit = tl.arange(0, SUMS)[None, :]
    has_token = token < num_tokens
    inside = has_token & (columns < SIZE)[None, :]
    offsets = token * COUNT * SIZE + columns[None, :]
    products = tl.zeros((_TOKENS, SUMS), tl.float32)
    squares = tl.zeros((_TOKENS, _COLUMNS), tl.float32)
    for stream in range(COUNT):
        entries = projection + (logit * COUNT + stream) * SIZE + columns[:, None]
        weights = tl.load(entries, (logit < LOGITS) & (columns < SIZE)[:, None], 0.0)
        if update is None:
            x = tl.load(streams + offsets + stream * SIZE, inside, 0.0)
        else:
            ours = mixing + token * (COUNT + 1) * COUNT + stream
            x = tl.load(ours, has_token, 0.0) * tl.load(update + token * SIZE + columns[None, :], inside, 0.0)
            for source in tl.static_range(COUNT):
                share = tl.load(ours + (source + 1) * COUNT, has_token, 0.0)
                x += share * tl.load(streams + offsets + source * SIZE, inside, 0.0)
            x = x.to(out.dtype.element_ty)
            tl.store(out + offsets + stream * SIZE, x, inside)
        wide = x.to(tl.float32)
        products = tl.dot(wide, weights, products, input_precision="tf32x3")
        squares += wide * wide
    products = tl.where(logit == LOGITS, tl.sum(squares, 1, keep_dims=True), products)
    tl.store(sums + (token * tl.num_programs(1) + tl.program_id(1)) * SUMS + logit, products, has_token)


@triton.jit
def _pick(logits: tl.tensor, places: tl.tensor) -> tl.tensor:
    """logits[places], for a matrix of places."""
    is_wanted = places[:, :, None] == tl.arange(0, logits.shape[0])[None, None, :]
    return tl.sum(tl.where(is_wanted, logits[None, None, :], 0.0), 2)


@launch.kernel()
def collapse(
    out: tl.tensor,
    mixing: tl.tensor,
    streams: tl.tensor,
    sums: tl.tensor,
    bias: tl.tensor,
    norm_epsilon: float,
    epsilon: float,
    out_scale: tl.tensor,
    out_epsilon: float,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
    LOGITS: tl.constexpr,
    SUMS: tl.constexpr,
    ROUNDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A token's first program makes the layer's input, while a second goes through Sinkhorn's rounds."""
    launch.begin_short()
    PARTS: tl.constexpr = (SIZE + _COLUMNS - 1) // _COLUMNS
    token = tl.program_id(0).to(tl.int64)
    part = tl.arange(0, triton.next_power_of_2(PARTS))[:, None]
    logit = tl.arange(0, SUMS)
    totals = tl.sum(tl.load(sums + (token * PARTS + part) * SUMS + logit[None, :], part < PARTS, 0.0), 0)
    squares = tl.sum(tl.where(logit == LOGITS, totals, 0.0))
    logits = totals * tl.rsqrt(squares / (COUNT * SIZE) + norm_epsilon) + tl.load(bias + logit, logit < LOGITS, 0.0)
    source = tl.arange(0, COUNT)[:, None]
    target = tl.arange(0, COUNT)[None, :]
    if tl.program_id(1) == 0:
        columns = tl.arange(0, BLOCK)
        rows = tl.load(streams + (token * COUNT + source) * SIZE + columns[None, :], (columns < SIZE)[None, :], 0.0)
        x = tl.sum((sigmoid(_pick(logits, source)) + epsilon) * rows, 0)
        x *= tl.rsqrt(tl.sum(x * x) / SIZE + out_epsilon) * tl.load(out_scale + columns, columns < SIZE, 0.0)
        tl.store(out + token * SIZE + columns, x, columns < SIZE)
    else:
        ours = mixing + token * (COUNT + 1) * COUNT + target
        tl.store(ours, 2 * sigmoid(_pick(logits, COUNT + target)))
        matrix = _pick(logits, (2 + source) * COUNT + target)
        matrix = tl.exp(matrix - tl.max(matrix, 1, keep_dims=True))
        matrix = matrix / tl.sum(matrix, 1, keep_dims=True) + epsilon
        matrix /= tl.sum(matrix, 0, keep_dims=True) + epsilon
        for _ in range(1, ROUNDS):
            matrix /= tl.sum(matrix, 1, keep_dims=True) + epsilon
            matrix /= tl.sum(matrix, 0, keep_dims=True) + epsilon
        tl.store(ours + (source + 1) * COUNT, matrix)


@launch.kernel()
def gated_sum(out: tl.tensor, streams: tl.tensor, gates: tl.tensor, COUNT: tl.constexpr, WIDTH: tl.constexpr) -> None:
    launch.begin_short()
    token, columns = rowwise.own_block()
    inside = columns < WIDTH
    total = tl.zeros(columns.shape, tl.float32)
    for stream in tl.static_range(COUNT):
        offsets = (token * COUNT + stream) * WIDTH + columns
        total += sigmoid(tl.load(gates + offsets, inside, 0.0)) * tl.load(streams + offsets, inside, 0.0)
    tl.store(out + token * WIDTH + columns, total, inside)


@launch.kernel()
def gate_by_match(
    out: tl.tensor, queries: tl.tensor, keys: tl.tensor, value: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    launch.begin_short()
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < SIZE
    offsets = (token * tl.num_programs(1) + tl.program_id(1)) * SIZE + columns
    match = tl.sum(tl.load(queries + offsets, inside, 0.0).to(tl.float32) * tl.load(keys + offsets, inside, 0.0))
    root = tl.sqrt(tl.maximum(tl.abs(match) / SIZE**0.5, _LEAST_MATCH))
    gate = sigmoid(tl.where(match > 0, root, tl.where(match < 0, -root, match)))
    tl.store(out + offsets, gate * tl.load(value + token * SIZE + columns, inside, 0.0), inside)


@launch.kernel("history_stride")
def embed_ngrams(
    out: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    history: tl.tensor,
    history_stride: int,
    table: tl.tensor,
    length: int,
    scale: float,
    hashes: tl.tensor,
    END_TOKEN: tl.constexpr,
    N: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    launch.begin_short()
    index = tl.program_id(0).to(tl.int64)
    ours = hashes + tl.program_id(1) * (N + 2)
    position = tl.load(positions + index)
    tokens = history + tl.load(rows + index).to(tl.int64) * history_stride + position
    hashed = tl.load(tokens, position >= 0, END_TOKEN) * tl.load(ours)
    goes_on = position >= 0
    for back in tl.static_range(1, N):
        token = tl.load(tokens - back, goes_on & (position >= back), END_TOKEN)
        goes_on = token != END_TOKEN
        hashed ^= token * tl.load(ours + back)
    row = hashed % tl.load(ours + N) + tl.load(ours + N + 1)
    columns = tl.arange(0, BLOCK)
    is_ours = (row >= 0) & (row < length)
    value = widened(tl.load(table + row * SIZE + columns, is_ours & (columns < SIZE)), tl.float32)
    target = out + (index * tl.num_programs(1) + tl.program_id(1)) * SIZE + columns
    tl.store(target, tl.where(is_ours, value * scale, 0.0), columns < SIZE)
