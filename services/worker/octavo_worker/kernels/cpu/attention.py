"""Paged attention. A few queries read the cache in place, and many share a copy of four pages at a time.

Products in bfloat16 always take a copy, which has the keys and values in pairs.

Keys are [page, head, dimension, token], so that a page's 16 scores are one vector. Values are [page, head, token,
dimension], with the dimension padded to whole vectors. Keys are walked in spans fixed by absolute position, with one
rescaling of the online softmax for each, and a masked key adds an exact zero. So a token's result is the same alone and
among others.
"""

import numpy as np

from octavo_worker.kernels.cpu.bfloat16 import is_paired, pair_rows, rough_exp, round_pair, round_row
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

_QUERIES = 48  # query vectors that share one pass over the keys, or half of those in bfloat16, which is twice as fast
_MANY_QUERIES = 18  # from here it pays to copy a run of pages side by side, so that tiles are wide and deep
_RUN = 4 * PAGE  # keys; they fit the first-level cache
_PEAK, _MASS = range(2)  # a query's state: its highest score so far, and its total weight


def tile_tokens(heads: Heads, bfloat16_products: bool) -> int:
    return max(1, _QUERIES * (2 if bfloat16_products else 1) // (heads.query // heads.key_value))


def scratch_floats(heads: Heads, tokens: int) -> int:
    queries = max(tokens * (heads.query // heads.key_value), _MANY_QUERIES * heads.key_value)
    padded = vectors_for(heads.size) * LANES
    return _RUN * padded + queries * (2 * padded + SPAN + 2)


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
    scores: Pointer, width: int, start: int, end: int, state: Pointer, sums: Pointer, padded: int, run: Pointer
) -> None:
    """Turn one query's scores into weights, zero outside start to end, and rescale what it has summed so far.

    For a `run` of pairs, the weights are pairs too.
    """
    hidden = splat(-np.inf)
    peaks = splat(state[_PEAK])
    if start > 0 or end < SPAN:
        for column in range(0, SPAN, LANES):
            value = first_lanes(end - column, load(scores, column), hidden)
            store(scores, column, first_lanes(start - column, hidden, value))
    for column in range(0, SPAN, LANES):
        peaks = maximum(peaks, load(scores, column))
    peak = largest(peaks)
    mass = splat(0)
    if is_paired(run):
        for column in range(0, width, 2 * LANES):
            low = rough_exp(load(scores, column) - splat(peak))
            high = rough_exp(load(scores, column + LANES) - splat(peak))
            store(scores, column // 2, round_pair(low, high))
            mass = mass + (low + high)
    else:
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
def _copy_sheet(target: Pointer, sheet: Pointer, rows: int, width: int) -> None:
    if is_paired(target):
        pair_rows(target, sheet, rows, width)
    else:
        for index in range(rows * width):
            target[index] = sheet[index]


@native
def _transpose_run(run: Pointer, latents: Pointer, table: Pointer, length: int, page_stride: int, size: int) -> None:
    """A latent is cached once, as keys are. As values it is [16 dimensions, token, dimension]."""
    stored = typed_like(run, latents)
    for page in range(vectors_for(length)):
        sheet = at(latents, table[page] * page_stride)
        for dimension in range(vectors_for(size) * LANES):
            tokens = load(sheet, dimension * PAGE) if dimension < size else splat(0)
            store_column(at(stored, (dimension // LANES * _RUN + page * PAGE) * LANES), dimension % LANES, tokens, PAGE)
    if is_paired(run):
        for offset in range(0, vectors_for(size) * _RUN * LANES, _RUN * LANES):
            pair_rows(at(run, offset // 2), at(stored, offset), length, LANES)


@native
def _distance(table: Pointer, page: int, last_page: int) -> int:
    """To the next page in the pool. For prefetching, it is a good guess that those after it are as far apart."""
    distance: int = table[min(page + 1, last_page)] - table[page]
    return distance


@native
def _place(query: int, count: int, group: int, first_kv_head: int) -> tuple[int, int]:
    """Its token and its head. A task's queries are [KV head, token, head in the group]."""
    return query % count // group, (first_kv_head + query // count) * group + query % group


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
    max_tiles: int,
    shares: int,
    run_type: Pointer,
) -> None:
    """One tile's tokens, with all the query heads of one KV head, or of a few.

    A few queries are bound by memory, which is faster in long stretches, and a page has its heads side by side. So
    their KV heads are cut into only `shares` tasks.
    """
    first = tile_starts[tile]
    tokens = tile_sizes[tile]
    group = query_heads // kv_heads
    count = tokens * group  # of each KV head's queries
    share = (kv_heads + shares - 1) // shares if count < _MANY_QUERIES and not latent else 1
    if not tokens or kv_head % share:
        return
    heads = min(share, kv_heads - kv_head)
    position = positions[first]
    end = position + tokens + (int(lookaheads[first + tokens - 1]) if has_lookaheads else 0)
    padded = vectors_for(size) * LANES
    paired = is_paired(run_type)
    per_word = 2 if paired else 1

    run = typed_like(scratch, run_type)
    queries = at(scratch, _RUN * padded)
    sums = at(queries, heads * count * padded)
    scores = at(sums, heads * count * padded)
    states = at(scores, heads * count * SPAN)
    for query in range(heads * count):
        token, head = _place(query, count, group, kv_head)
        source = at(qkv, (first + token) * qkv_stride + head * size)
        for column in range(0, padded, LANES):
            store(queries, query * padded + column, load_within(source, column, size) * splat(scale[0]))
            store(sums, query * padded + column, splat(0))
        if paired:
            round_row(at(queries, query * padded), at(queries, query * padded), size)
        states[2 * query + _PEAK] = sinks[head] if has_sinks else -1e38
        states[2 * query + _MASS] = 1 if has_sinks else 0

    # A sheet is one head's part of a page.
    key_sheet = size * PAGE
    value_sheet = padded * PAGE
    run_sheet = value_sheet // per_word
    value_size = latent or size
    values = at(keys, (size - latent) * PAGE) if latent else at(values, kv_head * value_sheet)
    keys = at(keys, 0 if latent else kv_head * key_sheet)
    table = at(pages, rows[first] * pages_stride)
    last_page = (end - 1) // PAGE
    reach = window if window else end
    copies = count >= _MANY_QUERIES or latent > 0 or paired
    step = _RUN if copies else PAGE
    for start in range(max(position + 1 - reach, 0) // SPAN * SPAN, end, SPAN):
        width = min(SPAN, end - start)
        for offset in range(0, width, step):
            page = (start + offset) // PAGE
            num_pages = vectors_for(min(step, width - offset))
            for head in range(heads):
                sheets = at(keys, head * key_sheet)
                for index in range(num_pages if copies else 0):
                    _copy_sheet(at(run, index * run_sheet), at(sheets, table[page + index] * keys_stride), size, PAGE)
                upcoming = at(values, head * value_sheet + table[page] * keys_stride)
                multiply(
                    out=at(scores, head * count * SPAN + offset),
                    out_stride=SPAN,
                    x=at(queries, head * count * padded),
                    x_stride=padded,
                    rows=count,
                    w=run if copies else typed_like(at(sheets, table[page] * keys_stride), run),
                    w_step=PAGE,
                    w_stride=run_sheet,
                    vectors=num_pages,
                    depth=(size + per_word - 1) // per_word,
                    accumulate=False,
                    upcoming=typed_like(upcoming, run) if paired or not copies else run,
                    upcoming_stride=_distance(table, page, last_page) * keys_stride // 2 if paired else 0,
                )
        for head in range(heads):
            for token in range(tokens):
                after_own = position + token + 1 - start
                for query in range(head * count + token * group, head * count + (token + 1) * group):
                    _online_softmax(
                        scores=at(scores, query * SPAN),
                        width=width,
                        start=after_own - reach,
                        end=min(after_own + (int(lookaheads[first + token]) if has_lookaheads else 0), width),
                        state=at(states, 2 * query),
                        sums=at(sums, query * padded),
                        padded=padded,
                        run=run,
                    )
        # The keys to prefetch: this tile's next span, or the next tile's first.
        next_table, next_start, next_last = table, start + SPAN, last_page
        if paired and next_start >= end and tile + 1 < max_tiles and tile_sizes[tile + 1]:
            token = tile_starts[tile + 1]
            next_table, next_start, next_last = at(pages, rows[token] * pages_stride), 0, positions[token] // PAGE
        for offset in range(0, width, step):
            page = (start + offset) // PAGE
            length = min(step, width - offset)
            next_page = min((next_start + offset) // PAGE, next_last)
            for head in range(heads):
                sheets = at(values, head * value_sheet)
                if latent:
                    _transpose_run(run, values, at(table, page), length, keys_stride, latent)
                for index in range(vectors_for(length) if copies and not latent else 0):
                    sheet = at(sheets, table[page + index] * keys_stride)
                    _copy_sheet(at(run, index * run_sheet), sheet, min(length - index * PAGE, PAGE), padded)
                upcoming = at(keys, head * key_sheet + next_table[next_page] * keys_stride)
                multiply(
                    out=at(sums, head * count * padded),
                    out_stride=padded,
                    x=at(scores, head * count * SPAN + offset // per_word),
                    x_stride=SPAN,
                    rows=count,
                    w=run if copies else typed_like(at(sheets, table[page] * keys_stride), run),
                    w_step=LANES if latent else padded,
                    w_stride=_RUN * LANES // per_word if latent else LANES,
                    vectors=vectors_for(value_size),
                    depth=(length + per_word - 1) // per_word,
                    accumulate=True,
                    upcoming=typed_like(upcoming, run) if paired or not copies else run,
                    upcoming_stride=_distance(next_table, next_page, next_last) * keys_stride // 2 if paired else 0,
                )

    for query in range(heads * count):
        token, head = _place(query, count, group, kv_head)
        target = at(out, (first + token) * out_stride + head * value_size)
        mass = splat(states[2 * query + _MASS] / value_scale[0])
        for column in range(0, value_size, LANES):
            store_within(target, column, value_size, load(sums, query * padded + column) / mass)
