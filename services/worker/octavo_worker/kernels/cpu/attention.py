"""Paged attention. A few queries read the cache in place, and many share a copy of four pages at a time.

Keys are [page, head, dimension, token], so that a page's 16 scores are one vector. Values are [page, head, token,
dimension], with the dimension padded to whole vectors. Keys are walked in spans fixed by absolute position, with one
rescaling of the online softmax for each, and a masked key adds an exact zero. So a token's result is the same alone and
among others.
"""

import numpy as np

from octavo_worker.kernels.cpu.jit import Pointer, native
from octavo_worker.kernels.cpu.simd import (
    LANES,
    at,
    exp,
    first_lanes,
    fma,
    lane,
    largest,
    load,
    load_within,
    maximum,
    splat,
    store,
    store_column,
    store_within,
    total,
    typed_like,
    vectors_for,
)
from octavo_worker.kernels.cpu.tiles import multiply
from octavo_worker.kernels.interface import PAGE, SPAN, Heads

_QUERIES = 48  # query vectors that share one pass over the keys
_MANY_QUERIES = 18  # from here it pays to copy a run of pages side by side, so that tiles are wide and deep
_RUN = 4 * PAGE  # keys; they fit the first-level cache
_PEAK, _MASS = range(2)  # a query's state: its highest score so far, and its total weight


def tile_tokens(heads: Heads) -> int:
    return max(1, _QUERIES // (heads.query // heads.key_value))


def scratch_floats(heads: Heads) -> int:
    queries = tile_tokens(heads) * (heads.query // heads.key_value)
    padded = vectors_for(heads.size) * LANES
    return _RUN * padded + queries * (3 * padded + _RUN + SPAN + 2)


@native
def normalize(head: Pointer, size: int, scale: Pointer, has_scale: bool, epsilon: float) -> None:
    squares = splat(0)
    for column in range(0, size, LANES):
        value = load_within(head, column, size)
        squares = fma(value, value, squares)
    factor = splat(1 / np.sqrt(total(squares) / size + epsilon))
    for column in range(0, size, LANES):
        value = load_within(head, column, size) * factor
        store_within(head, column, size, value * load_within(scale, column, size) if has_scale else value)


@native
def _rotate(head: Pointer, size: int, angles: Pointer) -> None:
    """Dimension i turns with dimension i + size / 2."""
    half = size // 2
    high = at(head, half)
    for column in range(0, half, LANES):
        cosine = load_within(angles, column, half)
        sine = load_within(at(angles, half), column, half)
        x = load_within(head, column, half)
        y = load_within(high, column, half)
        store_within(head, column, half, x * cosine - y * sine)
        store_within(high, column, half, y * cosine + x * sine)


def rotate_and_cache(
    first: int,
    last: int,
    part: int,
    scratch: Pointer,
    qkv: Pointer,
    qkv_stride: int,
    rows: Pointer,
    positions: Pointer,
    pages: Pointer,
    pages_stride: int,
    keys: Pointer,
    keys_stride: int,
    values: Pointer,
    query_heads: int,
    key_heads: int,
    value_heads: int,
    size: int,
    rotary: Pointer,
    rotary_size: int,
    rotary_shifts: Pointer,
    has_rotary_shifts: int,
    query_factors: Pointer,
    has_query_factors: int,
    norm_scales: Pointer,
    has_norm_scales: int,
    norms_values: int,
    epsilon: Pointer,
    key_scale: Pointer,
    value_scale: Pointer,
) -> None:
    padded = vectors_for(size) * LANES
    for index in range(first, last):
        position = positions[index]
        angles = at(rotary, (position + (int(rotary_shifts[index]) if has_rotary_shifts else 0)) * rotary_size)
        token = at(qkv, index * qkv_stride)
        for head in range(query_heads + key_heads):
            if has_norm_scales:
                scales = at(norm_scales, size if head >= query_heads else 0)
                normalize(at(token, head * size), size, scales, True, epsilon[0])
            if rotary_size:
                _rotate(at(token, head * size), rotary_size, angles)
        if has_query_factors:
            for column in range(query_heads * size):
                token[column] *= query_factors[position]
        page = pages[rows[index] * pages_stride + position // PAGE]
        slot = position % PAGE
        for head in range(key_heads):
            key = at(token, (query_heads + head) * size)
            key_sheet = at(keys, page * keys_stride + head * size * PAGE)
            for column in range(0, size, LANES):
                stored = load_within(key, column, size) / splat(key_scale[0])
                store_column(at(key_sheet, column * PAGE), slot, stored, size - column)
        for head in range(value_heads):
            value = at(token, (query_heads + key_heads + head) * size)
            if norms_values:
                normalize(value, size, norm_scales, False, epsilon[0])
            value_row = at(values, page * keys_stride + (head * PAGE + slot) * padded)
            for column in range(0, size, LANES):
                store(value_row, column, load_within(value, column, size) / splat(value_scale[0]))


@native
def _online_softmax(
    scores: Pointer, width: int, start: int, end: int, state: Pointer, sums: Pointer, padded: int
) -> None:
    """Turn one query's scores into weights, zero outside start to end, and rescale what it has summed so far."""
    hidden = splat(-np.inf)
    peaks = splat(state[_PEAK])
    for column in range(0, width, LANES):
        value = load(scores, column)
        if column < start or column + LANES > end:
            value = first_lanes(start - column, hidden, first_lanes(end - column, value, hidden))
            store(scores, column, value)
        peaks = maximum(peaks, value)
    peak = largest(peaks)
    mass = splat(0)
    for column in range(0, width, LANES):
        weights = exp(load(scores, column) - splat(peak))
        store(scores, column, weights)
        mass = mass + weights
    if peak > state[_PEAK]:
        shrink = exp(splat(state[_PEAK] - peak))
        for column in range(0, padded, LANES):
            store(sums, column, load(sums, column) * shrink)
        state[_PEAK] = peak
        state[_MASS] *= lane(shrink, 0)
    state[_MASS] += total(mass)


@native
def _copy_run(run: Pointer, cache: Pointer, table: Pointer, pages: int, page_stride: int, sheet_size: int) -> None:
    for page in range(pages):
        sheet = at(cache, table[page] * page_stride)
        for index in range(sheet_size):
            run[page * sheet_size + index] = sheet[index]


@native
def _transpose_run(run: Pointer, latents: Pointer, table: Pointer, pages: int, page_stride: int, size: int) -> None:
    """A latent is cached once, as keys are. As values it is [16 dimensions, token, dimension]."""
    for page in range(pages):
        sheet = at(latents, table[page] * page_stride)
        for dimension in range(vectors_for(size) * LANES):
            tokens = load(sheet, dimension * PAGE) if dimension < size else splat(0)
            store_column(at(run, (dimension // LANES * _RUN + page * PAGE) * LANES), dimension % LANES, tokens, PAGE)


def attend(
    tile: int,
    next_tile: int,
    kv_head: int,
    scratch: Pointer,
    out: Pointer,
    out_stride: int,
    qkv: Pointer,
    qkv_stride: int,
    rows: Pointer,
    positions: Pointer,
    pages: Pointer,
    pages_stride: int,
    keys: Pointer,
    keys_stride: int,
    values: Pointer,
    query_heads: int,
    kv_heads: int,
    size: int,
    latent: int,
    scale: Pointer,
    value_scale: Pointer,
    window: int,
    sinks: Pointer,
    has_sinks: int,
    lookaheads: Pointer,
    has_lookaheads: int,
    tile_starts: Pointer,
    tile_sizes: Pointer,
    factor_type: Pointer,
) -> None:
    """One tile's tokens, with all the query heads of one KV head."""
    first = tile_starts[tile]
    tokens = tile_sizes[tile]
    if not tokens:
        return
    position = positions[first]
    end = position + tokens + (int(lookaheads[first + tokens - 1]) if has_lookaheads else 0)
    group = query_heads // kv_heads
    count = tokens * group  # of queries
    padded = vectors_for(size) * LANES

    run = typed_like(scratch, keys)
    room = typed_like(at(scratch, _RUN * padded), factor_type)
    queries = at(scratch, _RUN * padded + count * (padded + _RUN))
    sums = at(queries, count * padded)
    scores = at(sums, count * padded)
    states = at(scores, count * SPAN)
    for query in range(count):
        source = at(qkv, (first + query // group) * qkv_stride + (kv_head * group + query % group) * size)
        for column in range(0, padded, LANES):
            store(queries, query * padded + column, load_within(source, column, size) * splat(scale[0]))
            store(sums, query * padded + column, splat(0))
        states[2 * query + _PEAK] = sinks[kv_head * group + query % group] if has_sinks else -1e38
        states[2 * query + _MASS] = 1 if has_sinks else 0

    # A sheet is one head's part of a page.
    key_sheet = size * PAGE
    value_sheet = padded * PAGE
    value_size = latent or size
    values = at(keys, (size - latent) * PAGE) if latent else at(values, kv_head * value_sheet)
    keys = at(keys, 0 if latent else kv_head * key_sheet)
    table = at(pages, rows[first] * pages_stride)
    last_page = (end - 1) // PAGE
    reach = window if window else end
    copies = count >= _MANY_QUERIES or latent > 0
    step = _RUN if copies else PAGE
    for start in range(max(position + 1 - reach, 0) // SPAN * SPAN, end, SPAN):
        width = min(SPAN, end - start)
        for offset in range(0, width, step):
            page = (start + offset) // PAGE
            num_pages = (min(step, width - offset) + PAGE - 1) // PAGE
            if copies:
                _copy_run(run, keys, at(table, page), num_pages, keys_stride, key_sheet)
            multiply(
                out=at(scores, offset),
                out_stride=SPAN,
                x=queries,
                x_stride=padded,
                rows=count,
                w=run if copies else at(keys, table[page] * keys_stride),
                w_step=PAGE,
                w_stride=key_sheet,
                vectors=num_pages,
                depth=size,
                accumulate=False,
                upcoming=run if copies else at(values, table[page] * keys_stride),
                room=room,
            )
        for query in range(count):
            after_own = position + query // group + 1 - start
            _online_softmax(
                scores=at(scores, query * SPAN),
                width=width,
                start=after_own - reach,
                end=after_own + (int(lookaheads[first + query // group]) if has_lookaheads else 0),
                state=at(states, 2 * query),
                sums=at(sums, query * padded),
                padded=padded,
            )
        for offset in range(0, width, step):
            page = (start + offset) // PAGE
            length = min(step, width - offset)
            if latent:
                _transpose_run(run, values, at(table, page), (length + PAGE - 1) // PAGE, keys_stride, latent)
            elif copies:
                _copy_run(run, values, at(table, page), (length + PAGE - 1) // PAGE, keys_stride, value_sheet)
            multiply(
                out=sums,
                out_stride=padded,
                x=at(scores, offset),
                x_stride=SPAN,
                rows=count,
                w=run if copies else at(values, table[page] * keys_stride),
                w_step=LANES if latent else padded,
                w_stride=_RUN * LANES if latent else LANES,
                vectors=vectors_for(value_size),
                depth=length,
                accumulate=True,
                upcoming=run if copies else at(keys, table[min(page + SPAN // PAGE, last_page)] * keys_stride),
                room=room,
            )

    for query in range(count):
        target = at(out, (first + query // group) * out_stride + (kv_head * group + query % group) * value_size)
        mass = splat(states[2 * query + _MASS] / value_scale[0])
        for column in range(0, value_size, LANES):
            store_within(target, column, value_size, load(sums, query * padded + column) / mass)
