"""Choosing each token's experts.

Slot `token * top_k + n` is a token's nth choice, and has that row of a grouped result. Routing files each slot in its
expert's bucket. A token's experts all differ, so a bucket needs room for one slot a token, and nothing is sorted.
The order within a bucket varies from run to run, which changes no bits: a row's sum is the same anywhere in a tile.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo_worker.kernels.interface import Batch, Matrix, RouterSpec, Routing, SigmoidScores
from octavo_worker.kernels.triton import launch
from octavo_worker.kernels.triton.activation import NO_EPILOGUE, Epilogue
from octavo_worker.kernels.triton.launch import ABSENT, cdiv, constant, next_power_of_2
from octavo_worker.kernels.triton.products import kernels, launches
from octavo_worker.kernels.triton.products.operands import Buckets, Inputs, Rows, Weights
from octavo_worker.kernels.triton.products.tiles import Tile

_HUGE = constant(1e38)  # the difference of two logits within this is finite
_FIXED_ONE = tl.constexpr(2.0**40)
_STRUCK_OUT = tl.constexpr(-(2**31))  # below the key of any score
_TERM_RATIO = tl.constexpr(2.0**11)  # as float16's precision, so that no term falls below its range
_TERMS = 3  # of 16 bits, which hold all 24 bits of a float32's significand


@dataclass(frozen=True, kw_only=True)
class SplitRouter(Matrix):
    """A float32 router as 16-bit terms, each with an output for every expert. Their logits add up to its own.

    So it runs on the tensor cores, in the loop of any dense matrix. They take float32 only as TF32, which rounds.
    """


def split(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The terms' rows, one term after another. Each is what the earlier ones left, scaled up."""
    terms = []
    for _ in range(_TERMS):
        terms.append(values.to(dtype))
        values = (values - terms[-1].float()) * _TERM_RATIO.value
    return torch.cat(terms)


def terms_of(matrix: Matrix) -> int:
    return _TERMS if isinstance(matrix, SplitRouter) else 1


class _Router(NamedTuple):
    """A `RouterSpec`, and the tables of the `Routing` to fill."""

    experts: tl.tensor
    weights: tl.tensor
    counts: tl.tensor
    buckets: tl.tensor
    positions: tl.tensor
    scales: tl.tensor
    biases: tl.tensor
    table: tl.tensor
    rows: tl.tensor
    history: tl.tensor
    history_stride: int
    routed: tl.tensor
    HAS_ROUTED: tl.constexpr
    TABLE_ROWS: tl.constexpr
    HAS_SCALES: tl.constexpr
    IS_SIGMOID: tl.constexpr
    IS_SQRT_SOFTPLUS: tl.constexpr
    TERMS: tl.constexpr
    EXPERTS: tl.constexpr
    FIRST_LOCAL: tl.constexpr
    NUM_LOCAL: tl.constexpr
    TOP_K: tl.constexpr
    RENORMALIZE: tl.constexpr
    GROUPS: tl.constexpr
    TOP_GROUPS: tl.constexpr
    TOKEN_BLOCK: tl.constexpr
    EXPERT_BLOCK: tl.constexpr


def _token_block(num_experts: int) -> int:
    """Enough that a small decode step is one program, and few enough that the logits fit in registers."""
    return min(max(2048 // next_power_of_2(num_experts), 1), 16)


def _prepare(batch: Batch, spec: RouterSpec, tokens: int, num_experts: int, terms: int) -> tuple[Routing, _Router]:
    new = batch.positions.new_empty
    scoring = spec.sigmoid or SigmoidScores()
    buckets = Buckets(counts=new(num_experts), slots=new(len(spec.local_experts), tokens))
    routing = Routing(
        experts=new(tokens, spec.top_k), weights=new(tokens, spec.top_k, dtype=torch.float32), plan=buckets
    )
    router = _Router(
        experts=routing.experts,
        weights=routing.weights,
        counts=buckets.counts,
        buckets=buckets.slots,
        positions=batch.positions,
        scales=ABSENT if spec.scales is None else spec.scales,
        biases=ABSENT if scoring.biases is None else scoring.biases,
        table=ABSENT if scoring.table is None else scoring.table,
        rows=batch.rows,
        history=batch.history,
        history_stride=batch.history.stride(0),
        routed=ABSENT if batch.routed_experts is None else batch.routed_experts[spec.layer],
        HAS_ROUTED=constant(batch.routed_experts is not None),
        TABLE_ROWS=constant(0 if scoring.table is None else len(scoring.table)),
        HAS_SCALES=constant(spec.scales is not None),
        IS_SIGMOID=constant(spec.sigmoid is not None),
        IS_SQRT_SOFTPLUS=constant(scoring.is_sqrt_softplus),
        TERMS=constant(terms),
        EXPERTS=constant(num_experts),
        FIRST_LOCAL=constant(spec.local_experts.start),
        NUM_LOCAL=constant(len(spec.local_experts)),
        TOP_K=constant(spec.top_k),
        RENORMALIZE=constant(spec.renormalize),
        GROUPS=constant(scoring.groups),
        TOP_GROUPS=constant(scoring.top_groups),
        TOKEN_BLOCK=constant(_token_block(num_experts)),
        EXPERT_BLOCK=constant(next_power_of_2(num_experts)),
    )
    return routing, router


def route(logits: Tensor, batch: Batch, spec: RouterSpec, terms: int = 1) -> Routing:
    tokens = len(logits)
    num_experts = logits.shape[1] // terms
    routing, router = _prepare(batch, spec, tokens=tokens, num_experts=num_experts, terms=terms)
    programs = cdiv(tokens, _token_block(num_experts))
    if programs > 1:
        router.counts.zero_()
    route_logits[(programs,)](router=router, logits=logits, num_tokens=tokens, num_warps=8)
    return routing


def can_fuse(tokens: int, matrix: Matrix, tile: Tile) -> bool:
    """Whether one program can route all the tokens, and one row of the product's tiles holds them."""
    num_experts = matrix.outputs // terms_of(matrix)
    return tokens <= min(_token_block(num_experts), tile.rows) and not matrix.coding and not tile.uses_tma


def multiply_and_route(
    x: Tensor, batch: Batch, spec: RouterSpec, matrix: Matrix, tile: Tile, dtype: torch.dtype, arrivals: Tensor
) -> Routing:
    """In one launch. `dtype` is the logits', and `arrivals` a counter at 0."""
    terms = terms_of(matrix)
    routing, router = _prepare(batch, spec, tokens=len(x), num_experts=matrix.outputs // terms, terms=terms)
    route_hidden[(cdiv(matrix.outputs, tile.columns),)](
        router=router,
        logits=x.new_empty(len(x), matrix.outputs, dtype=dtype),
        arrivals=arrivals,
        x=Inputs(x),
        num_tokens=len(x),
        **launches.tile_arguments(matrix, tile, NO_EPILOGUE),
    )
    return routing


@triton.jit
def _in_best_groups(
    scores: tl.tensor, expert: tl.tensor, SIZE: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr
) -> tl.tensor:
    """A group counts by its two best scores. Those of the other groups become -inf."""
    group = expert // SIZE
    of_group = tl.full(scores.shape, float("-inf"), tl.float32)
    for index in range(GROUPS):
        own = tl.where(group == index, scores, float("-inf"))
        best, place = tl.max(own, 1, return_indices=True, keep_dims=True)
        second = tl.max(tl.where(expert == place, float("-inf"), own), 1, keep_dims=True)
        of_group = tl.where(group == index, best + second, of_group)
    kept = tl.full(scores.shape, float("-inf"), tl.float32)
    for _ in range(KEPT):
        is_best = group == tl.argmax(of_group, 1, keep_dims=True) // SIZE
        kept = tl.where(is_best, scores, kept)
        of_group = tl.where(is_best, float("-inf"), of_group)
    return kept


@triton.jit
def _sqrt_softplus(x: tl.tensor) -> tl.tensor:
    u = tl.exp(-tl.abs(x))
    series = u * tl.fma(u, tl.fma(u, 1 / 3, -0.5), 1.0)  # for where 1 + u would round most of u away
    return tl.sqrt_rn(tl.minimum(tl.maximum(x, 0.0), _HUGE) + tl.where(u < 2**-7, series, tl.log(1 + u)))


@triton.jit
def _times_in_table(router: _Router, token: tl.tensor, position: tl.tensor, expert: tl.tensor) -> tl.tensor:
    """How often each token's row of the table names each expert. The row itself is what is reported."""
    row = tl.load(router.rows + token, position >= 0, 0).to(tl.int64)
    token_id = tl.load(router.history + row * router.history_stride + position, position >= 0, 0)
    entries = router.table + tl.minimum(tl.maximum(token_id, 0), router.TABLE_ROWS - 1) * router.TOP_K
    times = tl.zeros((router.TOKEN_BLOCK, router.EXPERT_BLOCK), tl.float32)
    for n in tl.static_range(router.TOP_K):
        named = tl.load(entries + n).to(tl.int32)
        times += (named == expert).to(tl.float32)
        if router.HAS_ROUTED:
            tl.store(router.routed + token * router.TOP_K + n, named, position >= 0)
    return times


@triton.jit
def _rank_best(scores: tl.tensor, expert: tl.tensor, router: _Router) -> tl.tensor:
    """Which of its token's choices each expert is, or -1. A warp finds the largest of its integers in one step."""
    bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))  # -0 ties with 0
    keys = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)  # these order as the floats do
    keys = tl.where(expert < router.EXPERTS, keys, _STRUCK_OUT)
    choice = tl.full(scores.shape, -1, tl.int32)
    for n in range(router.TOP_K):
        is_best = keys == tl.max(keys, 1, keep_dims=True)
        is_chosen = expert == tl.min(tl.where(is_best, expert, router.EXPERT_BLOCK), 1, keep_dims=True)
        choice = tl.where(is_chosen, n, choice)
        keys = tl.where(is_chosen, _STRUCK_OUT, keys)
    return choice


@triton.jit
def _sum_in_any_order(shares: tl.tensor) -> tl.tensor:
    """Of each row's numbers from 0 to 1. Two kernels route, and `tl.sum` adds floats in an order that follows each."""
    return tl.sum((shares * _FIXED_ONE).to(tl.int64), 1, keep_dims=True).to(tl.float32) * (1 / _FIXED_ONE)


@triton.jit
def _route_block(router: _Router, logits: tl.tensor, num_tokens: tl.tensor, block: tl.tensor) -> None:
    """Choose one block of tokens' experts, and file their slots. With several blocks, the counts start as zeros."""
    token = (tl.arange(0, router.TOKEN_BLOCK) + block * router.TOKEN_BLOCK)[:, None]
    expert = tl.arange(0, router.EXPERT_BLOCK)[None, :]
    exists = expert < router.EXPERTS
    inside = (token < num_tokens) & exists
    last_term = logits + ((token + 1) * router.TERMS - 1) * router.EXPERTS + expert
    scores = tl.load(last_term, inside, 0.0, cache_modifier=".cg").to(tl.float32)
    for back in tl.static_range(1, router.TERMS):  # the ratio scales exactly, so a fused add has the same bits
        term = tl.load(last_term - back * router.EXPERTS, inside, 0.0, cache_modifier=".cg")
        scores = term + scores * (1 / _TERM_RATIO)
    scores = tl.where(scores == scores, scores, float("-inf"))  # NaN ranks last
    position = tl.load(router.positions + token, token < num_tokens, -1)
    if router.IS_SIGMOID:
        scores = tl.maximum(scores, -80.0)
        shares = _sqrt_softplus(scores) if router.IS_SQRT_SOFTPLUS else tl.sigmoid(scores)
        if router.TABLE_ROWS > 0:
            scores = _times_in_table(router, token, position, expert)
            shares *= scores
        else:
            scores = shares + tl.load(router.biases + expert, exists, 0.0)
        if router.TOP_GROUPS < router.GROUPS:
            scores = _in_best_groups(scores, expert, router.EXPERTS // router.GROUPS, router.GROUPS, router.TOP_GROUPS)
    choice = _rank_best(scores, expert, router)

    if router.IS_SIGMOID:
        if router.RENORMALIZE:
            shares = tl.where(choice >= 0, shares, 0.0)
            largest = tl.max(shares, 1, keep_dims=True)
            shares /= tl.fma(_sum_in_any_order(shares / largest), largest, 1e-20)
    else:
        in_softmax = choice >= 0 if router.RENORMALIZE else exists
        scores = tl.where(in_softmax, tl.minimum(tl.maximum(scores, -_HUGE), _HUGE), float("-inf"))
        masses = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
        shares = masses / _sum_in_any_order(masses)
    if router.HAS_SCALES:
        shares *= tl.load(router.scales + expert, exists, 0.0)
    chosen = (choice >= 0) & (token < num_tokens)
    slot = token * router.TOP_K + choice
    tl.store(router.weights + slot, shares, chosen)
    if router.HAS_ROUTED and router.TABLE_ROWS == 0:
        tl.store(router.routed + slot, expert, chosen)

    bucket = expert - router.FIRST_LOCAL
    is_local = (bucket >= 0) & (bucket < router.NUM_LOCAL)
    filed = chosen & is_local & (position >= 0)
    tl.store(router.experts + slot, tl.where(filed, bucket, -1), chosen)

    # Claim room in each bucket for all of this block's slots at once.
    added = tl.sum(filed.to(tl.int32), 0, keep_dims=True)
    if num_tokens <= router.TOKEN_BLOCK:  # which saves a small step the launch that would zero the counts
        tl.store(router.counts + bucket, added, is_local)
        claimed = tl.zeros_like(added)
    else:
        claimed = tl.atomic_add(router.counts + bucket, added, added > 0, sem="relaxed")
    place = claimed + tl.cumsum(filed.to(tl.int32), 0) - 1
    tl.store(router.buckets + bucket.to(tl.int64) * num_tokens + place, slot, filed)


@launch.kernel("num_tokens")
def route_logits(router: _Router, logits: tl.tensor, num_tokens: int) -> None:
    launch.begin_short()
    _route_block(router, logits, num_tokens, tl.program_id(0))


@launch.kernel("num_tokens")
def route_hidden(
    router: _Router,
    logits: tl.tensor,
    arrivals: tl.tensor,
    x: Inputs,
    num_tokens: int,
    weights: Weights,
    tile: Tile,
    epilogue: Epilogue,
    IS_EVEN: tl.constexpr,
) -> None:
    """Each program writes a tile of the logits, and the last to do so routes."""
    launch.begin_long()
    tokens = tl.arange(0, tile.rows).to(tl.int64)
    rows = Rows(of_inputs=tokens, of_outputs=tokens, exist=tokens < num_tokens)
    kernels.write_tile(logits, weights.outputs, x, rows, weights, tl.program_id(0), tile, epilogue, IS_EVEN)
    if launch.is_last_to_arrive(arrivals, tl.num_programs(0)):
        _route_block(router, logits, num_tokens, 0)
