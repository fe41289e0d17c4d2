"""Deals a step's attention out to programs, once for all layers. Only the device knows how long the contexts are.

A context is cut into spans, and a job is one tile of queries with some keys. A tile whose context is longer than a
program's fair share is split, into a job for each span. Any other is one job. So a long context keeps the whole chip
busy whatever is beside it, and however few KV heads there are.

The spans are fixed by position, and grow with it: 256 keys up to 1,024, then 512 up to 4,096, and then 1,024. Short
ones spread a short context over the chip. Long ones spare a long prompt the merging after each.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from octavo_worker.kernels.triton import launch

SHORTEST_SPAN = 256
_SHORTEST = tl.constexpr(SHORTEST_SPAN)
_NUM_SHORTEST = tl.constexpr(4)
_NUM_MIDDLING = tl.constexpr(6)  # of twice that size. All later ones have four times.
_MERGE_COST = tl.constexpr(64)  # in keys, for each of a tile's tokens
_BLOCK = tl.constexpr(256)  # tiles

# The columns of a job. Jobs after the last have no tokens.
FIRST_TOKEN = tl.constexpr(0)
TOKENS = tl.constexpr(1)
POSITION = tl.constexpr(2)  # of its first token
ROW = tl.constexpr(3)
FIRST_KEY = tl.constexpr(4)
END_KEY = tl.constexpr(5)
PARTS = tl.constexpr(6)  # the jobs of its tile
FIRST_SLOT = tl.constexpr(7)  # from here on, the jobs of a split tile leave their parts of its result
PART = tl.constexpr(8)  # which of them it is
COLUMNS = tl.constexpr(9)


class Plan(NamedTuple):
    jobs: Tensor  # [jobs, COLUMNS] int32
    arrivals: Tensor  # [slots, KV heads] int32: at a split tile's first slot, how many of its jobs have ended


@triton.jit
def span_of(key: tl.tensor) -> tl.tensor:
    steps = key // _SHORTEST
    after_shortest = tl.maximum(steps - _NUM_SHORTEST, 0)
    after_middling = tl.maximum(after_shortest - 2 * _NUM_MIDDLING, 0)
    return tl.minimum(steps, _NUM_SHORTEST) + tl.minimum(after_shortest // 2, _NUM_MIDDLING) + after_middling // 4


@triton.jit
def span_start(span: tl.tensor) -> tl.tensor:
    after_shortest = tl.maximum(span - _NUM_SHORTEST, 0)
    after_middling = tl.maximum(after_shortest - _NUM_MIDDLING, 0)
    return (span + after_shortest + 2 * after_middling) * _SHORTEST


@triton.jit
def _load_tiles(
    index: tl.tensor,
    starts: tl.tensor,
    sizes: tl.tensor,
    positions: tl.tensor,
    lookaheads: tl.tensor | None,
    num_tiles: int,
    TILE_TOKENS: tl.constexpr,
    CUTS: tl.constexpr,
    WINDOW: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Each one's first token, its size, its position and the keys that it sees. The batch's tiles are cut up."""
    exists = index // CUTS < num_tiles
    offset = index % CUTS * TILE_TOKENS
    tokens = tl.minimum(tl.maximum(tl.load(sizes + index // CUTS, exists, 0) - offset, 0), TILE_TOKENS)
    first = tl.load(starts + index // CUTS, exists, 0) + offset
    position = tl.load(positions + first, tokens > 0, 0)
    end = position + tokens
    if lookaheads is not None:
        end += tl.load(lookaheads + first + tokens - 1, tokens > 0, 0)
    oldest = tl.maximum(position + 1 - WINDOW, 0) if WINDOW else tl.zeros_like(position)
    return first, tokens, position, oldest, end


@launch.kernel("num_tiles", "num_programs", "num_slots")
def plan_attention(
    jobs: tl.tensor,
    starts: tl.tensor,
    sizes: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    lookaheads: tl.tensor | None,
    num_tiles: int,
    num_programs: int,
    num_slots: int,
    TILE_TOKENS: tl.constexpr,
    CUTS: tl.constexpr,
    WINDOW: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Fills a table that starts as zeros. `num_programs` keep the chip busy, and fewer tiles than that are split."""
    launch.begin_short()
    total = tl.zeros((), tl.int64)
    for start in range(0, num_tiles * CUTS, _BLOCK):
        index = start + tl.arange(0, _BLOCK)
        _, tokens, position, oldest, end = _load_tiles(
            index, starts, sizes, positions, lookaheads, num_tiles, TILE_TOKENS, CUTS, WINDOW
        )
        total += tl.sum((end - oldest).to(tl.int64))
    share = tl.cdiv(total, num_programs).to(tl.int32)

    num_jobs = 0
    slots_taken = 0
    for start in range(0, num_tiles * CUTS, _BLOCK):
        index = start + tl.arange(0, _BLOCK)
        first, tokens, position, oldest, end = _load_tiles(
            index, starts, sizes, positions, lookaheads, num_tiles, TILE_TOKENS, CUTS, WINDOW
        )
        row = tl.load(rows + first, tokens > 0, 0)
        first_span = span_of(oldest)
        spans = span_of(tl.maximum(end - 1, 0)) + 1 - first_span
        most_unsplit = tl.maximum(tl.maximum(share, _SHORTEST), tokens * _MERGE_COST)
        wanted = tl.where((end - oldest > most_unsplit) & (spans > 1), spans, 0)
        first_slot = slots_taken + tl.cumsum(wanted) - wanted
        is_split = (wanted > 0) & (first_slot + wanted <= num_slots)
        parts = tl.where(is_split, spans, tl.minimum(tokens, 1))
        first_job = num_jobs + tl.cumsum(parts) - parts
        for part in range(tl.max(parts)):
            job = jobs + (first_job + part) * COLUMNS
            span_end = span_start(first_span + part + 1)
            tl.store(job + FIRST_TOKEN, first, part < parts)
            tl.store(job + TOKENS, tokens, part < parts)
            tl.store(job + POSITION, position, part < parts)
            tl.store(job + ROW, row, part < parts)
            tl.store(job + FIRST_KEY, tl.maximum(span_start(first_span + part), oldest // KEYS * KEYS), part < parts)
            tl.store(job + END_KEY, tl.where(is_split, tl.minimum(span_end, end), end), part < parts)
            tl.store(job + PARTS, parts, part < parts)
            tl.store(job + FIRST_SLOT, first_slot, part < parts)
            tl.store(job + PART, part, part < parts)
        num_jobs += tl.sum(parts)
        slots_taken += tl.sum(wanted)
