"""`StreamKernels` in Triton.

A hyper-connection is two launches. Its product has so few outputs that one token would be one program, so its sum is
split: by blocks of columns, which are the same for any number of tokens, as is the order in which they are added.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo_worker.kernels.interface import NormWeights
from octavo_worker.kernels.streams import HyperSpec
from octavo_worker.kernels.triton import launch
from octavo_worker.kernels.triton.chips import Chip
from octavo_worker.kernels.triton.launch import cdiv, next_power_of_2

_TOKENS = tl.constexpr(32)  # in a tile of the product
_COLUMNS = tl.constexpr(64)  # of each stream


class TritonStreams:
    def __init__(self, chip: Chip) -> None:
        self._chip = chip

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
            PART_BLOCK=next_power_of_2(parts),
            **sizes,
            **_whole_rows(size),
        )
        return mixed, x, mixing


def _whole_rows(size: int) -> dict[str, int]:
    block = next_power_of_2(size)
    return {"BLOCK": block, "num_warps": min(max(block // 512, 4), 16)}


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return tl.sigmoid(tl.maximum(x.to(tl.float32), -80.0))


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
    PART_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A token's first program makes the layer's input, while a second goes through Sinkhorn's rounds."""
    launch.begin_short()
    PARTS: tl.constexpr = (SIZE + _COLUMNS - 1) // _COLUMNS
    token = tl.program_id(0).to(tl.int64)
    part = tl.arange(0, PART_BLOCK)[:, None]
    logit = tl.arange(0, SUMS)
    totals = tl.sum(tl.load(sums + (token * PARTS + part) * SUMS + logit[None, :], part < PARTS, 0.0), 0)
    squares = tl.sum(tl.where(logit == LOGITS, totals, 0.0))
    logits = totals * tl.rsqrt(squares / (COUNT * SIZE) + norm_epsilon) + tl.load(bias + logit, logit < LOGITS, 0.0)
    source = tl.arange(0, COUNT)[:, None]
    target = tl.arange(0, COUNT)[None, :]
    if tl.program_id(1) == 0:
        columns = tl.arange(0, BLOCK)
        rows = tl.load(streams + (token * COUNT + source) * SIZE + columns[None, :], (columns < SIZE)[None, :], 0.0)
        x = tl.sum((_sigmoid(_pick(logits, source)) + epsilon) * rows, 0)
        x *= tl.rsqrt(tl.sum(x * x) / SIZE + out_epsilon) * tl.load(out_scale + columns, columns < SIZE, 0.0)
        tl.store(out + token * SIZE + columns, x, columns < SIZE)
    else:
        ours = mixing + token * (COUNT + 1) * COUNT + target
        tl.store(ours, 2 * _sigmoid(_pick(logits, COUNT + target)))
        matrix = _pick(logits, (2 + source) * COUNT + target)
        matrix = tl.exp(matrix - tl.max(matrix, 1, keep_dims=True))
        matrix = matrix / tl.sum(matrix, 1, keep_dims=True) + epsilon
        matrix /= tl.sum(matrix, 0, keep_dims=True) + epsilon
        for _ in range(1, ROUNDS):
            matrix /= tl.sum(matrix, 1, keep_dims=True) + epsilon
            matrix /= tl.sum(matrix, 0, keep_dims=True) + epsilon
        tl.store(ours + (source + 1) * COUNT, matrix)
