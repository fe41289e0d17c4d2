"""All that lies between two mixers in one kernel: forming the update, adding it to the residual stream, and norms."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo_worker.kernels.interface import NormWeights, Term, Update
from octavo_worker.kernels.triton import launch, rowwise
from octavo_worker.kernels.triton.launch import ABSENT, cdiv, constant, next_power_of_2


class _Norm(NamedTuple):
    """`NormWeights`, as a kernel takes them."""

    scale: tl.tensor = ABSENT
    shift: tl.tensor = ABSENT
    epsilon: float = 0.0
    EXISTS: tl.constexpr = constant(False)
    IS_CENTRED: tl.constexpr = constant(False)


class _Term(NamedTuple):
    """A `Term`, as a kernel takes it."""

    x: tl.tensor
    experts: tl.tensor
    weights: tl.tensor
    gate: tl.tensor
    norm: _Norm
    TOP_K: tl.constexpr  # 0 without routing
    IS_GATED: tl.constexpr


def _norm_of(weights: NormWeights | None) -> _Norm:
    if weights is None:
        return _Norm()
    return _Norm(
        scale=weights.scale,
        shift=ABSENT if weights.shift is None else weights.shift,
        epsilon=float(weights.epsilon),
        EXISTS=constant(True),
        IS_CENTRED=constant(weights.shift is not None),
    )


def _term_of(term: Term) -> _Term:
    routing = term.routing
    return _Term(
        x=term.x,
        experts=routing.experts if routing else ABSENT,
        weights=routing.weights if routing else ABSENT,
        gate=ABSENT if term.gate is None else term.gate,
        norm=_norm_of(term.norm),
        TOP_K=constant(routing.experts.shape[1] if routing else 0),
        IS_GATED=constant(term.gate is not None),
    )


def add_and_norm(
    stream: Tensor,
    update: Update,
    norms: Sequence[NormWeights],
    is_new: bool = False,  # the stream holds nothing yet, and becomes the update
    streams: int = 1,  # side by side in a row, and in the norms' scales
    gates: Tensor | None = None,  # [tokens, streams], whose sigmoids weigh the update
) -> list[Tensor]:
    width = stream.shape[1] // streams
    has_norm = bool(norms or update.norm or any(term.norm for term in update.terms))
    block = next_power_of_2(width) if has_norm else rowwise.BLOCK.value  # a norm needs its whole row
    outs = [torch.empty_like(stream) for _ in norms]
    update_residual[len(stream) * streams, cdiv(width, block)](
        outs=tuple(outs),
        norms=tuple(map(_norm_of, norms)),
        residual=stream,
        terms=tuple(map(_term_of, update.terms)),
        update_norm=_norm_of(update.norm),
        update_scale=float(update.scale),
        stream_scale=float(update.stream_scale),
        gates=gates,
        GATES_STRIDE=0 if gates is None else gates.stride(0),
        STREAMS=streams,
        NUM_TERMS=len(update.terms),
        NUM_NORMS=len(norms),
        IS_NEW=is_new,
        WIDTH=width,
        BLOCK=block,
        num_warps=min(max(block // 512, 4), 16),
    )
    return outs


@triton.jit
def _normalized(x: tl.tensor, norm: _Norm, columns: tl.tensor, WIDTH: tl.constexpr, stream: int = 0) -> tl.tensor:
    """`x` is zero after its width, and so is the result."""
    if norm.EXISTS:
        inside = columns < WIDTH
        if norm.IS_CENTRED:
            x = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
        x *= tl.rsqrt(tl.sum(x * x) / WIDTH + norm.epsilon) * tl.load(
            norm.scale + stream * WIDTH + columns, inside, 0.0
        )
        if norm.IS_CENTRED:
            x += tl.load(norm.shift + columns, inside, 0.0)
    return x


@triton.jit
def _evaluate(term: _Term, token: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    inside = columns < WIDTH
    if term.TOP_K == 0:
        x = tl.load(term.x + token * WIDTH + columns, inside, 0.0).to(tl.float32)
    else:
        x = tl.zeros(columns.shape, tl.float32)
        for choice in tl.static_range(term.TOP_K):
            slot = token * term.TOP_K + choice
            has_expert = tl.load(term.experts + slot) >= 0  # if not, its row was never written and may hold NaN
            row = tl.load(term.x + slot * WIDTH + columns, has_expert & inside, 0.0)
            x += tl.load(term.weights + slot, has_expert, 0.0) * row.to(tl.float32)
    x = _normalized(x, term.norm, columns, WIDTH)
    if term.IS_GATED:
        x *= rowwise.sigmoid(tl.load(term.gate + token))
    return x


@launch.kernel()
def update_residual(
    outs: tl.tuple,  # one for each norm
    norms: tl.tuple,  # of _Norm
    residual: tl.tensor,
    terms: tl.tuple,  # of _Term
    update_norm: _Norm,
    update_scale: float,
    stream_scale: float,
    gates: tl.tensor | None,
    GATES_STRIDE: tl.constexpr,
    STREAMS: tl.constexpr,
    NUM_TERMS: tl.constexpr,  # Triton 3.6 cannot take the length of a tuple that holds a None
    NUM_NORMS: tl.constexpr,
    IS_NEW: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    launch.begin_short()
    row = tl.program_id(0).to(tl.int64)
    token = row // STREAMS
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offsets = row * WIDTH + columns
    inside = columns < WIDTH
    stream = tl.zeros((BLOCK,), residual.dtype.element_ty) if IS_NEW else tl.load(residual + offsets, inside, 0.0)
    if NUM_TERMS > 0:
        update = _evaluate(terms[0], token, columns, WIDTH)
        for index in tl.static_range(1, NUM_TERMS):
            update += _evaluate(terms[index], token, columns, WIDTH)
        update = _normalized(update, update_norm, columns, WIDTH)
        if gates is not None:
            update *= rowwise.sigmoid(tl.load(gates + token * GATES_STRIDE + row % STREAMS))
        stream = ((stream.to(tl.float32) + update * update_scale) * stream_scale).to(stream.dtype)
        tl.store(residual + offsets, stream, inside)
    for index in tl.static_range(NUM_NORMS):
        normed = _normalized(stream.to(tl.float32), norms[index], columns, WIDTH, row % STREAMS)
        tl.store(outs[index] + offsets, normed, inside)
