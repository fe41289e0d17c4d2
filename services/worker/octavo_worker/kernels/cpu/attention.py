"""Paged attention. A few queries read the cache in place, and many share a copy of four pages at a time.

Keys are [page, head, dimension, token], so that a page's 16 scores are one vector. Values are [page, head, token,
dimension], with the dimension padded to whole vectors. Keys are walked in spans fixed by absolute position, and a
masked key adds an exact zero, so a token's result is the same alone and among others.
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
from octavo_worker.kernels.interface import PAGE, Heads

_SPAN = 8 * PAGE  # keys between two rescalings of the online softmax
_QUERIES = 48  # query vectors that share one pass over the keys
_MANY_QUERIES = 18  # from here it pays to copy a run of pages side by side, so that tiles are wide and deep
_RUN = 4 * PAGE  # keys; they fit the first-level cache


def tile_tokens(heads: Heads) -> int:
    return max(1, _QUERIES // (heads.query // heads.key_value))


def scratch_floats(heads: Heads) -> int:
    queries, padded = tile_tokens(heads) * (heads.query // heads.key_value), vectors_for(heads.size) * LANES
    return _RUN * padded + queries * (3 * padded + _RUN + _SPAN + 2)


@native
def _normalize(head: Pointer, size: int, scale: Pointer, epsilon: float) -> None:
    squares = splat(0)
    for column in range(0, size, LANES):
        value = load_within(head, column, size)
        squares = fma(value, value, squares)
    factor = splat(1 / np.sqrt(total(squares) / size + epsilon))
    for column in range(0, size, LANES):
        store_within(head, column, size, load_within(head, column, size) * factor * load_within(scale, column, size))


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
    values: Pointer,
    query_heads: int,
    kv_heads: int,
    size: int,
    rotary: Pointer,
    has_rotary: int,
    norm_scales: Pointer,
    has_norms: int,
    epsilon: Pointer,
) -> None:
    half, padded = size // 2, vectors_for(size) * LANES
    for index in range(first, last):
        position, token = positions[index], at(qkv, index * qkv_stride)
        for head in range(query_heads + kv_heads if has_norms else 0):
            _normalize(at(token, head * size), size, at(norm_scales, size if head >= query_heads else 0), epsilon[0])
        for head in range(query_heads + kv_heads if has_rotary else 0):
            low, high = at(token, head * size), at(token, head * size + half)
            for column in range(0, half, LANES):
                cosine = load_within(at(rotary, position * size), column, half)
                sine = load_within(at(rotary, position * size + half), column, half)
                x, y = load_within(low, column, half), load_within(high, column, half)
                store_within(low, column, half, x * cosine - y * sine)
                store_within(high, column, half, y * cosine + x * sine)
        page, slot = pages[rows[index] * pages_stride + position // PAGE], position % PAGE
        for head in range(kv_heads):
            key, value = at(token, (query_heads + head) * size), at(token, (query_heads + kv_heads + head) * size)
            sheet = page * kv_heads + head
            for column in range(0, size, LANES):
                target = at(keys, (sheet * size + column) * PAGE)
                store_column(target, slot, load_within(key, column, size), size - column)
                store(values, (sheet * PAGE + slot) * padded + column, load_within(value, column, size))


@native
def _soften(scores: Pointer, width: int, start: int, end: int, state: Pointer, sums: Pointer, padded: int) -> None:
    """Turn one query's scores into weights, zero outside start to end, and rescale what it has summed so far."""
    hidden, peaks = splat(-np.inf), splat(state[0])
    for column in range(0, width, LANES):
        value = load(scores, column)
        if column < start or column + LANES > end:
            value = first_lanes(start - column, hidden, first_lanes(end - column, value, hidden))
            store(scores, column, value)
        peaks = maximum(peaks, value)
    peak, mass = largest(peaks), splat(0)
    for column in range(0, width, LANES):
        weights = exp(load(scores, column) - splat(peak))
        store(scores, column, weights)
        mass = mass + weights
    if peak > state[0]:
        shrink = exp(splat(state[0] - peak))
        for column in range(0, padded, LANES):
            store(sums, column, load(sums, column) * shrink)
        state[0] = peak
        state[1] *= lane(shrink, 0)
    state[1] += total(mass)


@native
def _copy_run(run: Pointer, cache: Pointer, table: Pointer, pages: int, page_stride: int, sheet_size: int) -> None:
    for page in range(pages):
        sheet = at(cache, table[page] * page_stride)
        for index in range(sheet_size):
            run[page * sheet_size + index] = sheet[index]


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
    values: Pointer,
    query_heads: int,
    kv_heads: int,
    size: int,
    window: int,
    tile_starts: Pointer,
    tile_sizes: Pointer,
    factor_type: Pointer,
) -> None:
    first, tokens = tile_starts[tile], tile_sizes[tile]
    if not tokens:
        return
    row, position = rows[first], positions[first]
    group, vectors = query_heads // kv_heads, vectors_for(size)
    count, padded = tokens * group, vectors * LANES
    run, room = typed_like(scratch, keys), typed_like(at(scratch, _RUN * padded), factor_type)
    queries = at(scratch, _RUN * padded + count * (padded + _RUN))
    sums, scores = at(queries, count * padded), at(queries, 2 * count * padded)
    states = at(scores, count * _SPAN)  # each query's highest score and total weight
    for query in range(count):
        source = at(qkv, (first + query // group) * qkv_stride + (kv_head * group + query % group) * size)
        for column in range(0, padded, LANES):
            store(queries, query * padded + column, load_within(source, column, size) * splat(1 / np.sqrt(size)))
            store(sums, query * padded + column, splat(0))
        states[2 * query], states[2 * query + 1] = -1e38, 0

    key_sheet, value_sheet = size * PAGE, padded * PAGE
    keys, values = at(keys, kv_head * key_sheet), at(values, kv_head * value_sheet)
    key_page, value_page = kv_heads * key_sheet, kv_heads * value_sheet
    table, end = at(pages, row * pages_stride), position + tokens
    reach, last_page = window if window else end, (end - 1) // PAGE
    step = _RUN if count >= _MANY_QUERIES else PAGE
    for start in range(max(position + 1 - reach, 0) // _SPAN * _SPAN, end, _SPAN):
        width = min(_SPAN, end - start)
        for offset in range(0, width, step):
            page, length = (start + offset) // PAGE, min(step, width - offset)
            product = at(scores, offset), _SPAN, queries, padded, count
            if step == _RUN:
                _copy_run(run, keys, at(table, page), (length + PAGE - 1) // PAGE, key_page, key_sheet)
                multiply(*product, run, PAGE, key_sheet, vectors_for(length), size, False, run, room)
            else:
                later = at(values, table[page] * value_page)
                multiply(*product, at(keys, table[page] * key_page), PAGE, 0, 1, size, False, later, room)
        for query in range(count):
            visible = position + query // group + 1 - start
            own_scores, own_sums = at(scores, query * _SPAN), at(sums, query * padded)
            _soften(own_scores, width, visible - reach, visible, at(states, 2 * query), own_sums, padded)
        for offset in range(0, width, step):
            page, length = (start + offset) // PAGE, min(step, width - offset)
            product = sums, padded, at(scores, offset), _SPAN, count
            if step == _RUN:
                _copy_run(run, values, at(table, page), (length + PAGE - 1) // PAGE, value_page, value_sheet)
                multiply(*product, run, padded, LANES, vectors, length, True, run, room)
            else:
                later = at(keys, table[min(page + _SPAN // PAGE, last_page)] * key_page)
                sheet = at(values, table[page] * value_page)
                multiply(*product, sheet, padded, LANES, vectors, length, True, later, room)

    for query in range(count):
        target = at(out, (first + query // group) * out_stride + (kv_head * group + query % group) * size)
        for column in range(0, size, LANES):
            store_within(target, column, size, load(sums, query * padded + column) / splat(states[2 * query + 1]))
