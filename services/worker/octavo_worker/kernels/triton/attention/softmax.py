"""An online softmax, the merging of those over several spans of keys, and the writing of the result."""

import math
from typing import TypeAlias

import triton
import triton.language as tl

from octavo_worker.kernels.triton import launch

_MERGED_AT_ONCE = tl.constexpr(4096)  # numbers; shared memory holds several such blocks
_NO_PEAK = tl.constexpr(-1e30)  # finite, so that a span with no visible key merges as an exact zero
_LEAST_MASS = tl.constexpr(1e-30)
_LARGEST_POWER = tl.constexpr(120.0)
_LOG2_E = tl.constexpr(math.log2(math.e))

# For each query: its highest score, the sum of its weights, and its weighted sum of values.
Softmax: TypeAlias = tl.tuple


@triton.jit
def empty(QUERIES: tl.constexpr, PADDED: tl.constexpr) -> Softmax:
    peak = tl.full((QUERIES,), _NO_PEAK, tl.float32)
    return peak, tl.zeros((QUERIES,), tl.float32), tl.zeros((QUERIES, PADDED), tl.float32)


@triton.jit
def merge(earlier: Softmax, later: Softmax) -> Softmax:
    """Spelt with fma, so that the compiler cannot round one caller differently from the other."""
    peak, mass, sums = earlier
    new_peak, new_mass, new_sums = later
    higher = tl.maximum(peak, new_peak)
    old = tl.exp2(peak - higher)
    new = tl.exp2(new_peak - higher)
    factors = tl.broadcast_to(old[:, None], sums.shape)
    return higher, tl.fma(mass, old, new_mass * new), tl.fma(sums, factors, new_sums * new[:, None])


@triton.jit
def _write(
    out: tl.tensor,
    softmax: Softmax,
    sinks: tl.tensor | None,
    value_scale: float | None,
    token: tl.tensor,
    head: tl.tensor,
    is_query: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """A sink joins here, after all merging, and so only once."""
    peak, mass, sums = softmax
    if sinks is not None:
        mass += tl.exp2(tl.minimum(tl.fma(tl.load(sinks + head), _LOG2_E, -peak), _LARGEST_POWER))
    if value_scale is not None:
        mass /= value_scale
    columns = tl.arange(0, sums.shape[1])[None, :]
    result = sums / tl.maximum(mass, _LEAST_MASS)[:, None]
    tl.store(
        out + ((token * QUERY_HEADS + head) * SIZE)[:, None] + columns, result, is_query[:, None] & (columns < SIZE)
    )


@triton.jit
def _merge_parts(
    part_sums: tl.tensor,
    part_stats: tl.tensor,
    first_places: tl.tensor,
    is_query: tl.tensor,
    parts: tl.tensor,
    PART_STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> Softmax:
    """Of some queries of a split tile. Other programs wrote the parts, so they are read past this one's L1 cache."""
    columns = tl.arange(0, PADDED)[None, :]
    inside = is_query[:, None] & (columns < SIZE)
    softmax = empty(first_places.shape[0], PADDED)
    for part in tl.range(parts, num_stages=4):
        places = first_places + part * PART_STRIDE
        peak = tl.load(part_stats + 2 * places, is_query, 0.0, cache_modifier=".cg")
        mass = tl.load(part_stats + 2 * places + 1, is_query, 0.0, cache_modifier=".cg")
        sums = tl.load(part_sums + (places * SIZE)[:, None] + columns, inside, 0.0, cache_modifier=".cg")
        softmax = merge(softmax, (peak, mass, sums))
    return softmax


@triton.jit
def finish(
    out: tl.tensor,
    softmax: Softmax,
    part_sums: tl.tensor,
    part_stats: tl.tensor,
    arrivals: tl.tensor,
    sinks: tl.tensor | None,
    value_scale: float | None,
    first_token: tl.tensor,
    tokens: tl.tensor,
    kv_head: tl.tensor,
    first_slot: tl.tensor,
    part: tl.tensor,
    parts: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """Writes a tile's result. If the tile is split, it leaves this part, and the last program to end merges all."""
    peak, mass, sums = softmax
    GROUP: tl.constexpr = QUERY_HEADS // KV_HEADS
    QUERIES: tl.constexpr = sums.shape[0]
    PADDED: tl.constexpr = sums.shape[1]
    MERGED_QUERIES: tl.constexpr = min(max(_MERGED_AT_ONCE // PADDED, 1), 16)
    lanes = tl.arange(0, QUERIES)
    is_query = lanes < tokens * GROUP
    if parts == 1:
        head = kv_head * GROUP + lanes % GROUP
        _write(out, softmax, sinks, value_scale, first_token + lanes // GROUP, head, is_query, QUERY_HEADS, SIZE)
    else:
        columns = tl.arange(0, PADDED)[None, :]
        slot = first_slot * KV_HEADS + kv_head
        places = (slot + part * KV_HEADS) * QUERIES + lanes
        tl.store(part_stats + 2 * places, peak, is_query)
        tl.store(part_stats + 2 * places + 1, mass, is_query)
        tl.store(part_sums + (places * SIZE)[:, None] + columns, sums, is_query[:, None] & (columns < SIZE))
        if launch.is_last_to_arrive(arrivals + slot, parts):
            for first_lane in range(0, tokens * GROUP, MERGED_QUERIES):
                merged = first_lane + tl.arange(0, MERGED_QUERIES)
                exists = merged < tokens * GROUP
                firsts = slot * QUERIES + merged
                whole = _merge_parts(part_sums, part_stats, firsts, exists, parts, KV_HEADS * QUERIES, SIZE, PADDED)
                heads = kv_head * GROUP + merged % GROUP
                _write(out, whole, sinks, value_scale, first_token + merged // GROUP, heads, exists, QUERY_HEADS, SIZE)
