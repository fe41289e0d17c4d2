"""Mixtures of experts: routing, the product of each slot with its expert, and the weighted sum.

Slot `token * top_k + n` is a token's nth choice, and has that row of a grouped result. Routing files each slot in its
expert's bucket. A token's experts all differ, so a bucket needs room for one slot a token, and nothing is sorted.
The order within a bucket varies from run to run, which changes no bits: a row's sum is the same anywhere in a tile.

Only the device knows how full the buckets are. So the product is launched with the most programs that any routing
could need, and each finds its expert from the counts. Those that are left over end at once.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from octavo_worker.kernels.triton import matmul

_HUGE = tl.constexpr(1e38)  # the difference of two logits within this is finite


class Plan(NamedTuple):
    """The slots grouped by expert."""

    counts: Tensor  # [the model's experts] int32: each bucket's slots. Entries after the last bucket are unused.
    buckets: Tensor  # [local experts, tokens] int32


def tokens_per_program(num_experts: int) -> int:
    """For `route`: enough that a small decode step is one program, and few enough that the logits fit in registers."""
    return min(max(2048 // int(triton.next_power_of_2(num_experts)), 1), 16)


def dense_tile(slots_per_expert: float, itemsize: int, batch_invariant: bool) -> matmul.Tile:
    """A decode step leaves most of a tile's rows empty, so it is best served by the shortest.

    But that one has another tensor-core instruction than the tall one, which batch invariance forbids.
    """
    if batch_invariant:
        short = matmul.Tile(rows=64, columns=64, depth=128 // itemsize, warps=4, stages=4)
    else:
        short = matmul.Tile(rows=16, columns=64, depth=256 // itemsize, warps=4, stages=4)
    return short if slots_per_expert <= short.rows else matmul.tall_tile(itemsize)


def max_row_tiles(tokens: int, top_k: int, num_buckets: int, tile_rows: int) -> int:
    """The most tiles that any routing fills. Each bucket in use may end in a tile that has a single row."""
    slots = tokens * min(top_k, num_buckets)
    empty_rows = min(slots, num_buckets) * (tile_rows - 1)
    return min((slots + empty_rows) // tile_rows, num_buckets * int(triton.cdiv(tokens, tile_rows)))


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


@triton.jit(do_not_specialize=["num_tokens"])
def route(
    experts: tl.tensor,
    weights: tl.tensor,
    counts: tl.tensor,
    buckets: tl.tensor,
    logits: tl.tensor,
    scales: tl.tensor | None,
    biases: tl.tensor | None,
    positions: tl.tensor,
    num_tokens: int,
    LOGITS_STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    FIRST_LOCAL: tl.constexpr,
    NUM_LOCAL: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    TOKEN_BLOCK: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
) -> None:
    """Choose some tokens' experts and file their slots. With several programs, `counts` must start as zeros."""
    token = (tl.program_id(0) * TOKEN_BLOCK + tl.arange(0, TOKEN_BLOCK))[:, None]
    expert = tl.arange(0, EXPERT_BLOCK)[None, :]
    inside = (token < num_tokens) & (expert < EXPERTS)
    scores = tl.load(logits + token * LOGITS_STRIDE + expert, inside, 0.0).to(tl.float32)
    scores = tl.where(scores == scores, scores, float("-inf"))  # NaN equals nothing, so it could never be found
    if biases is not None:
        sigmoids = tl.sigmoid(tl.maximum(scores, -80.0))
        scores = sigmoids + tl.load(biases + expert, expert < EXPERTS, 0.0)
        if TOP_GROUPS < GROUPS:
            scores = _in_best_groups(scores, expert, EXPERTS // GROUPS, GROUPS, TOP_GROUPS)

    # Which of the token's choices each expert is, or -1. Striking out its score would not do: the rest may be -inf too.
    choice = tl.full((TOKEN_BLOCK, EXPERT_BLOCK), -1, tl.int32)
    for n in range(TOP_K):
        free = (choice < 0) & (expert < EXPERTS)
        best = tl.max(tl.where(free, scores, float("-inf")), 1, keep_dims=True)
        first_best = tl.min(tl.where(free & (scores == best), expert, EXPERT_BLOCK), 1, keep_dims=True)
        choice = tl.where(expert == first_best, n, choice)
    chosen = (choice >= 0) & (token < num_tokens)
    slot = token * TOP_K + choice

    if biases is not None:
        shares = sigmoids
        if RENORMALIZE:
            shares /= tl.sum(tl.where(choice >= 0, sigmoids, 0.0), 1, keep_dims=True) + 1e-20
    else:
        in_softmax = choice >= 0 if RENORMALIZE else expert < EXPERTS
        scores = tl.where(in_softmax, tl.minimum(tl.maximum(scores, -_HUGE), _HUGE), float("-inf"))
        masses = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
        shares = masses / tl.sum(masses, 1, keep_dims=True)
    if scales is not None:
        shares *= tl.load(scales + expert, expert < EXPERTS, 0.0)
    tl.store(weights + slot, shares, chosen)

    bucket = expert - FIRST_LOCAL
    is_local = (bucket >= 0) & (bucket < NUM_LOCAL)
    is_padding = tl.load(positions + token, token < num_tokens, -1) < 0
    filed = chosen & is_local & ~is_padding
    tl.store(experts + slot, tl.where(filed, bucket, -1), chosen)

    # Claim room in each bucket for all of this program's slots at once.
    added = tl.sum(filed.to(tl.int32), 0, keep_dims=True)
    if tl.num_programs(0) == 1:  # which saves a small step the launch that would zero the counts
        tl.store(counts + bucket, added, is_local)
        claimed = tl.zeros_like(added)
    else:
        claimed = tl.atomic_add(counts + bucket, added, added > 0, sem="relaxed")
    place = claimed + tl.cumsum(filed.to(tl.int32), 0) - 1
    tl.store(buckets + bucket.to(tl.int64) * num_tokens + place, slot, filed)


@triton.jit
def gather_slots(
    out: tl.tensor,
    x: tl.tensor,
    orders: tl.tensor,
    experts: tl.tensor,
    SLOTS_PER_ROW: tl.constexpr,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Copy each slot's input, in the order of its own expert's columns."""
    slot = tl.program_id(0).to(tl.int64)
    expert = tl.load(experts + slot).to(tl.int64)
    if expert < 0:
        return
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source = tl.load(orders + expert * WIDTH + columns, columns < WIDTH, -1)
    value = tl.load(x + slot // SLOTS_PER_ROW * INPUTS + source, source >= 0, 0.0)
    tl.store(out + slot * WIDTH + columns, value, columns < WIDTH)


@triton.jit(do_not_specialize=["num_tokens"])
def grouped_linear(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor | None,
    counts: tl.tensor,
    buckets: tl.tensor,
    num_tokens: int,
    SLOTS_PER_ROW: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr,
    SCALES_STRIDE: tl.constexpr,
    CODE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
) -> None:
    """One tile of one expert's product. An expert's programs are adjacent, to share its weights in the L2 cache."""
    COLUMN_TILES: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    all_experts = tl.arange(0, EXPERT_BLOCK)
    all_counts = tl.load(counts + all_experts, all_experts < EXPERTS, 0)
    ends = tl.cumsum(tl.cdiv(all_counts, ROWS) * COLUMN_TILES, 0)  # where each expert's programs end
    is_earlier = ends <= tl.program_id(0)
    expert = tl.sum(is_earlier.to(tl.int32)).to(tl.int64)
    if expert >= EXPERTS:
        return
    first_program = tl.max(tl.where(is_earlier, ends, 0))
    count = tl.load(counts + expert)
    row_tile, column_tile = matmul.locate_tile(tl.program_id(0) - first_program, tl.cdiv(count, ROWS), COLUMN_TILES)

    places = row_tile * ROWS + tl.arange(0, ROWS)
    has_row = places < count
    slots = tl.load(buckets + expert * num_tokens + places, has_row, 0)
    columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)
    has_column = columns < OUTPUTS
    if scales is not None:
        scales += expert * SCALES_STRIDE
    sums = matmul.multiply_tile(
        x=x,
        rows=(slots // SLOTS_PER_ROW).to(tl.int64),
        has_row=has_row,
        weight=weight + expert * WEIGHT_STRIDE,
        scales=scales,
        columns=columns,
        split=0,
        SPLITS=1,
        OUTPUTS=OUTPUTS,
        INPUTS=INPUTS,
        DEPTH=DEPTH,
        STAGES=STAGES,
        CODE=CODE,
        GROUP_SIZE=GROUP_SIZE,
    )
    offsets = slots.to(tl.int64)[:, None] * OUTPUTS + columns[None, :]
    tl.store(out + offsets, sums, has_row[:, None] & has_column[None, :])


@triton.jit
def add_biases(
    slots: tl.tensor, biases: tl.tensor, experts: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    slot = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    expert = tl.load(experts + slot)
    inside = (expert >= 0) & (columns < WIDTH)
    row = slots + slot * WIDTH + columns
    tl.store(row, tl.load(row, inside).to(tl.float32) + tl.load(biases + expert * WIDTH + columns, inside), inside)


@triton.jit
def combine(
    out: tl.tensor,
    slots: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for n in tl.static_range(TOP_K):
        slot = token * TOP_K + n
        has_expert = tl.load(experts + slot) >= 0  # if not, its row was never written and may hold NaN
        value = tl.load(slots + slot * WIDTH + columns, has_expert & (columns < WIDTH), 0.0)
        total += tl.load(weights + slot, has_expert, 0.0) * value.to(tl.float32)
    tl.store(out + token * WIDTH + columns, total, columns < WIDTH)
