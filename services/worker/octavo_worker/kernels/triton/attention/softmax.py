"""An online softmax, the merging of those over several spans of keys, and the writing of the result."""

import math
from typing import NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo_worker.kernels.interface import AttentionSpec
from octavo_worker.kernels.triton import launch

_MERGED_AT_ONCE = tl.constexpr(4096)  # numbers; shared memory holds several such blocks
_NO_PEAK = tl.constexpr(-1e30)  # finite, so that a span with no visible key merges as an exact zero
_LEAST_MASS = tl.constexpr(1e-30)
_LARGEST_POWER = tl.constexpr(120.0)
_LOG2_E = tl.constexpr(math.log2(math.e))

# For each query: its highest score, the sum of its weights, and its weighted sum of values.
Softmax: TypeAlias = tl.tuple


class Output(NamedTuple):
    """What `finish` takes from the host."""

    data: Tensor
    part_sums: Tensor
    part_stats: Tensor
    arrivals: Tensor
    sinks: Tensor
    scale: float  # on an FP8 cache's values
    HAS_SINKS: tl.constexpr
    IS_SCALED: tl.constexpr


def new_output(queries: Tensor, spec: AttentionSpec, part_rows: int, arrivals: Tensor, scale: float = 1.0) -> Output:
    return Output(
        data=queries.new_empty(len(queries), spec.heads.query * spec.heads.value_size),
        part_sums=queries.new_empty(part_rows, spec.heads.value_size, dtype=torch.float32),
        part_stats=queries.new_empty(part_rows, 2, dtype=torch.float32),
        arrivals=arrivals,
        sinks=launch.ABSENT if spec.sinks is None else spec.sinks,
        scale=float(scale),
        HAS_SINKS=launch.constant(spec.sinks is not None),
        IS_SCALED=launch.constant(scale != 1),
    )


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
    out: Output, softmax: Softmax, token: tl.tensor, head: tl.tensor, is_query: tl.tensor, SHAPE: tl.constexpr
) -> None:
    """A sink joins here, after all merging, and so only once."""
    peak, mass, sums = softmax
    if out.HAS_SINKS:
        mass += tl.exp2(tl.minimum(tl.fma(tl.load(out.sinks + head), _LOG2_E, -peak), _LARGEST_POWER))
    if out.IS_SCALED:
        mass /= out.scale
    columns = tl.arange(0, SHAPE.padded)[None, :]
    result = sums / tl.maximum(mass, _LEAST_MASS)[:, None]
    places = out.data + ((token * SHAPE.heads + head) * SHAPE.size)[:, None] + columns
    tl.store(places, result, is_query[:, None] & (columns < SHAPE.size))


@triton.jit
def _merge_parts(out: Output, firsts: tl.tensor, is_query: tl.tensor, parts: tl.tensor, SHAPE: tl.constexpr) -> Softmax:
    """Of some queries of a split tile. Other programs wrote the parts, so they are read past this one's L1 cache."""
    columns = tl.arange(0, SHAPE.padded)[None, :]
    inside = is_query[:, None] & (columns < SHAPE.size)
    softmax = empty(firsts.shape[0], SHAPE.padded)
    for part in tl.range(parts, num_stages=4):
        places = firsts + part * (SHAPE.groups * SHAPE.queries)
        peak = tl.load(out.part_stats + 2 * places, is_query, 0.0, cache_modifier=".cg")
        mass = tl.load(out.part_stats + 2 * places + 1, is_query, 0.0, cache_modifier=".cg")
        sums = tl.load(out.part_sums + (places * SHAPE.size)[:, None] + columns, inside, 0.0, cache_modifier=".cg")
        softmax = merge(softmax, (peak, mass, sums))
    return softmax


@triton.jit
def finish(
    out: Output,
    softmax: Softmax,
    first_token: tl.tensor,
    tokens: tl.tensor,
    group: tl.tensor,
    first_slot: tl.tensor,
    part: tl.tensor,
    parts: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """Writes a tile's result. If the tile is split, it leaves this part, and the last program to end merges all."""
    peak, mass, sums = softmax
    GROUP: tl.constexpr = SHAPE.group
    MERGED_QUERIES: tl.constexpr = min(max(_MERGED_AT_ONCE // SHAPE.padded, 1), 16)
    lanes = tl.arange(0, SHAPE.queries)
    is_query = lanes < tokens * GROUP
    if parts == 1:
        head = group * GROUP + lanes % GROUP
        _write(out, softmax, first_token + lanes // GROUP, head, is_query, SHAPE)
    else:
        columns = tl.arange(0, SHAPE.padded)[None, :]
        slot = first_slot * SHAPE.groups + group
        places = (slot + part * SHAPE.groups) * SHAPE.queries + lanes
        tl.store(out.part_stats + 2 * places, peak, is_query)
        tl.store(out.part_stats + 2 * places + 1, mass, is_query)
        sum_places = out.part_sums + (places * SHAPE.size)[:, None] + columns
        tl.store(sum_places, sums, is_query[:, None] & (columns < SHAPE.size))
        if launch.is_last_to_arrive(out.arrivals + slot, parts):
            for first_lane in range(0, tokens * GROUP, MERGED_QUERIES):
                merged = first_lane + tl.arange(0, MERGED_QUERIES)
                exists = merged < tokens * GROUP
                whole = _merge_parts(out, slot * SHAPE.queries + merged, exists, parts, SHAPE)
                heads = group * GROUP + merged % GROUP
                _write(out, whole, first_token + merged // GROUP, heads, exists, SHAPE)
