"""The indexer, and attention over the entries that it selects.

Each token has entries of its own, so its heads are what share them: a vector holds one entry's scores for 16 heads.
"""

import numpy as np

from octavo_worker.kernels.cpu.entries import transfer
from octavo_worker.kernels.cpu.jit import Pointer, native
from octavo_worker.kernels.cpu.simd import (
    LANES,
    as_integers,
    at,
    exp,
    fma,
    lane,
    load,
    load_within,
    maximum,
    splat,
    store,
    store_within,
    total,
    vectors_for,
)
from octavo_worker.kernels.cpu.tiles import multiply
from octavo_worker.kernels.interface import PAGE

RUN = 48  # entries that are widened and multiplied together
BINS = 256


@native
def _transpose_queries(target: Pointer, queries: Pointer, heads: int, size: int, scale: float) -> None:
    """To [16 heads, dimension, head], with zeros after the last head."""
    for head in range(vectors_for(heads) * LANES):
        for dimension in range(size):
            value = queries[head * size + dimension] * scale if head < heads else 0
            target[(head // LANES * size + dimension) * LANES + head % LANES] = value


@native
def _score(
    scores: Pointer, keys: Pointer, keys_stride: int, count: int, queries: Pointer, heads: int, size: int
) -> None:
    """[key, head], from transposed queries."""
    vectors = vectors_for(heads)
    stride = vectors * LANES
    multiply(scores, stride, keys, keys_stride, count, queries, LANES, size * LANES, vectors, size, False, queries)


@native
def _keep_best(ranks: Pointer, indices: Pointer, count: int, top_k: int, bins: Pointer) -> None:
    """Moves them to the front, in their order. The lowest of their ranks is found a byte at a time."""
    lowest = -BINS // 2  # of the ranks that are still in question, in units of the byte
    ties = min(top_k, count)  # how many of those are taken
    for shift in range(24, -1, -8):
        for digit in range(BINS):
            bins[digit] = 0
        for index in range(count):
            digit = (ranks[index] >> shift) - lowest
            if 0 <= digit < BINS:
                bins[digit] += 1
        digit = BINS - 1
        while bins[digit] < ties:
            ties -= bins[digit]
            digit -= 1
        lowest = (lowest + digit) * (BINS if shift else 1)
    taken = 0
    for index in range(count):
        if ranks[index] > lowest or (ranks[index] == lowest and ties > 0):
            ties -= ranks[index] == lowest
            ranks[taken] = ranks[index]
            indices[taken] = indices[index]
            taken += 1


def nominate(
    token: int,
    next_token: int,
    part: int,
    scratch: Pointer,
    out: Pointer,
    out_stride: int,
    queries: Pointer,
    queries_stride: int,
    weights: Pointer,
    weights_stride: int,
    has_weights: int,
    heads: int,
    size: int,
    top_k: int,
    parts: int,
    rows: Pointer,
    positions: Pointer,
    cache: Pointer,
    cache_stride: int,
    pages: Pointer,
    pages_stride: int,
    page_size: int,
    ratio: int,
) -> None:
    """The best of one share of a token's entries, as pairs of a rank and an index. A rank orders as its score does."""
    finished = (positions[token] + 1) // ratio
    if finished <= top_k:
        return
    first = finished * part // parts
    count = finished * (part + 1) // parts - first
    place = cache, cache_stride, at(pages, rows[token] * pages_stride), page_size, ratio
    padded_heads = vectors_for(heads) * LANES
    padded = vectors_for(size) * LANES
    keys = at(scratch, padded_heads * size)
    products = at(keys, RUN * padded)
    scores = at(products, RUN * padded_heads)
    ranks = as_integers(scores)
    indices = at(ranks, count)
    _transpose_queries(scratch, at(queries, token * queries_stride), heads, size, np.float32(1))  # type: ignore[arg-type]
    for start in range(0, count, RUN):
        length = min(RUN, count - start)
        for offset in range(length):
            transfer(at(keys, offset * padded), size, place, first + start + offset, False)
        _score(products, keys, padded, length, scratch, heads, size)
        for index in range(start, start + length):
            sums = splat(0)  # which also turns -0 into 0
            for head in range(0, heads, LANES):
                weight = load_within(at(weights, token * weights_stride), head, heads) if has_weights else splat(1)
                sums = fma(maximum(load(products, (index - start) * padded_heads + head), splat(0)), weight, sums)
            scores[index] = total(sums)
            ranks[index] ^= (ranks[index] >> 31) & 0x7FFFFFFF
            indices[index] = first + index
    _keep_best(ranks, indices, count, top_k, at(indices, count))
    nominees = at(as_integers(out), token * out_stride + 2 * part * top_k)
    for index in range(min(count, top_k)):
        nominees[2 * index] = ranks[index]
        nominees[2 * index + 1] = indices[index]


def select(
    token: int,
    next_token: int,
    part: int,
    scratch: Pointer,
    out: Pointer,
    out_stride: int,
    nominees: Pointer,
    nominees_stride: int,
    top_k: int,
    parts: int,
    positions: Pointer,
    ratio: int,
) -> None:
    """The best of all the shares' best. They are the same however many shares there are."""
    finished = (positions[token] + 1) // ratio
    ranks = as_integers(scratch)
    indices = at(ranks, parts * top_k)
    count = 0
    for share in range(parts if finished > top_k else 0):
        pairs = at(as_integers(nominees), token * nominees_stride + 2 * share * top_k)
        for index in range(min(finished * (share + 1) // parts - finished * share // parts, top_k)):
            ranks[count] = pairs[2 * index]
            indices[count] = pairs[2 * index + 1]
            count += 1
    _keep_best(ranks, indices, count, top_k, at(indices, count))
    selected = at(as_integers(out), token * out_stride)
    for index in range(min(finished, top_k)):
        selected[index] = indices[index] if count else index
    selected[min(finished, top_k)] = finished


def attend(
    token: int,
    next_token: int,
    part: int,
    scratch: Pointer,
    out: Pointer,
    out_stride: int,
    queries: Pointer,
    queries_stride: int,
    group: int,
    kv_heads: int,
    size: int,
    latent: int,
    scale: Pointer,
    sinks: Pointer,
    has_sinks: int,
    selected: Pointer,
    selected_stride: int,
    has_selected: int,
    top_k: int,
    selected_ratio: int,
    window: int,
    recent: Pointer,
    recent_stride: int,
    recent_pages: Pointer,
    rows: Pointer,
    positions: Pointer,
    cache: Pointer,
    cache_stride: int,
    pages: Pointer,
    pages_stride: int,
    page_size: int,
    ratio: int,
) -> None:
    """Up to 16 of a token's heads, out of the `group` that share a KV head."""
    kv_head, vector = divmod(part, vectors_for(group))
    first_head = kv_head * group + vector * LANES
    heads = min(group - vector * LANES, LANES)
    value_size = latent or size
    width = size if latent else 2 * kv_heads * size
    padded = vectors_for(width) * LANES
    entries = at(scratch, LANES * size)
    keys = at(entries, kv_head * size)
    values = at(keys, size - latent if latent else kv_heads * size)
    sums = at(entries, RUN * padded)
    scores = at(sums, LANES * padded)
    weights = at(scores, RUN * LANES)

    end = positions[token] + 1
    near = recent, recent_stride, at(recent_pages, rows[token] * pages_stride), padded * PAGE, 1
    far = cache, cache_stride, at(pages, rows[token] * pages_stride), page_size, ratio
    indices = at(as_integers(selected), token * selected_stride)
    each = selected_ratio // ratio  # entries for one index
    num_near = min(window, end)
    count = num_near + min(end // selected_ratio, top_k) * each + end % selected_ratio // ratio

    _transpose_queries(scratch, at(queries, token * queries_stride + first_head * size), heads, size, scale[0])
    for column in range(0, heads * padded, LANES):
        store(sums, column, splat(0))
    peak = load_within(at(sinks, first_head), 0, heads) if has_sinks else splat(-1e38)
    mass = splat(1 if has_sinks else 0)
    for start in range(0, count, RUN):
        length = min(RUN, count - start)
        for offset in range(length):
            index = start + offset - num_near
            if index < 0:
                transfer(at(entries, offset * padded), width, near, end + index, False)
            else:
                entry = indices[index // each] * each + index % each if has_selected else index
                transfer(at(entries, offset * padded), width, far, entry, False)
        _score(scores, keys, padded, length, scratch, heads, size)
        higher = peak
        for offset in range(length):
            higher = maximum(higher, load(scores, offset * LANES))
        shrink = exp(peak - higher)
        peak = higher
        mass = mass * shrink
        for offset in range(length):
            weight = exp(load(scores, offset * LANES) - peak)
            mass = mass + weight
            for head in range(LANES):
                weights[head * RUN + offset] = lane(weight, head)
        for head in range(heads):
            for column in range(head * padded, head * padded + value_size if lane(shrink, head) < 1 else 0, LANES):
                store(sums, column, load(sums, column) * splat(lane(shrink, head)))
        vectors = vectors_for(value_size)
        multiply(sums, padded, weights, RUN, heads, values, padded, LANES, vectors, length, True, values)
    for head in range(heads):
        target = at(out, token * out_stride + (first_head + head) * value_size)
        for column in range(0, value_size, LANES):
            store_within(target, column, value_size, load(sums, head * padded + column) / splat(lane(mass, head)))
