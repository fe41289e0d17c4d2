"""The gated delta net. A task takes one head of one request through all its tokens, with the state in scratch.

A state is each head's last inputs to the convolution, oldest first, and then each value head's matrix: for each 16 of
its columns, a line for each dimension of a key. A line is one vector.
"""

import numpy as np

from octavo_worker.kernels.cpu.jit import Pointer, Vector, native
from octavo_worker.kernels.cpu.simd import (
    LANES,
    at,
    exp,
    fma,
    load,
    load_within,
    splat,
    store,
    store_within,
    total,
    vectors_for,
)
from octavo_worker.kernels.interface import Run
from octavo_worker.kernels.recurrence import DeltaSpec

_FIRST_TOKEN, _SOURCE, _REPEATS, _FIRST_STOP, _END_STOP = range(_RUN_COLUMNS := len(Run._fields))
_L2_EPSILON = 1e-6

# The pool, the stride of its slabs, their number, the lines in a slab's row, the page tables and their stride.
Pool = tuple[Pointer, int, int, int, Pointer, int]


def _input_lines(spec: DeltaSpec) -> int:
    """Of one head's last inputs to the convolution."""
    return len(spec.convolution) * vectors_for(max(spec.key_size, spec.value_size))


def _matrix_lines(spec: DeltaSpec) -> int:
    return vectors_for(spec.value_size) * spec.key_size


def convolution_lines(spec: DeltaSpec) -> int:
    return spec.convolved_heads * _input_lines(spec)


def state_lines(spec: DeltaSpec) -> int:
    return convolution_lines(spec) + spec.value_heads * _matrix_lines(spec)


def scratch_floats(spec: DeltaSpec) -> int:
    return LANES * max(_input_lines(spec), _matrix_lines(spec))


@native
def _transfer(scratch: Pointer, where: Pool, row: int, first_line: int, lines: int, storing: bool) -> None:
    """Between scratch and a state. Row -1 reads as zeros, and is never written."""
    pool, slab_stride, num_slabs, row_lines, pages, pages_stride = where
    if row < 0:
        for line in range(0 if storing else lines):
            store(scratch, line * LANES, splat(0))
        return
    done = 0
    while done < lines:
        piece, start = divmod(first_line + done, row_lines)
        page = pages[row * pages_stride + piece // num_slabs]
        stored = at(pool, piece % num_slabs * slab_stride + (page * row_lines + start) * LANES)
        ours = at(scratch, done * LANES)
        count = min(row_lines - start, lines - done)
        source, target = (ours, stored) if storing else (stored, ours)
        for offset in range(0, count * LANES, LANES):
            store(target, offset, load(source, offset))
        done += count


@native
def _silu(x: Vector) -> Vector:
    return x / (splat(1) + exp(splat(0) - x))


@native
def _sigmoid(x: Vector) -> Vector:
    return splat(1) / (splat(1) + exp(splat(0) - x))


def convolve(
    run: int,
    next_run: int,
    head: int,
    scratch: Pointer,
    out: Pointer,
    out_stride: int,
    qkvz: Pointer,
    qkvz_stride: int,
    weights: Pointer,
    weights_stride: int,
    taps: int,
    key_heads: int,
    key_size: int,
    value_size: int,
    first_line: int,
    runs: Pointer,
    stops: Pointer,
    pool: Pointer,
    pool_stride: int,
    num_slabs: int,
    row_lines: int,
    pages: Pointer,
    pages_stride: int,
) -> None:
    """A head of queries, keys or values. The first two come out with a length of 1, and queries then scaled."""
    ours = at(runs, run * _RUN_COLUMNS)
    if ours[_FIRST_STOP] == ours[_END_STOP]:
        return
    where = pool, pool_stride, num_slabs, row_lines, pages, pages_stride
    is_value = head >= 2 * key_heads
    size = value_size if is_value else key_size
    first_column = 2 * key_heads * (key_size - size) + head * size
    padded = vectors_for(max(key_size, value_size)) * LANES
    lines = taps * padded // LANES
    _transfer(scratch, where, ours[_SOURCE], first_line + head * lines, lines, False)
    begin = ours[_FIRST_TOKEN]
    for stop in range(ours[_FIRST_STOP], ours[_END_STOP]):
        for token in range(begin, stops[2 * stop]):
            source = at(qkvz, token * qkvz_stride + first_column)
            target = at(out, token * out_stride + first_column)
            is_new = not (ours[_REPEATS] and token == ours[_FIRST_TOKEN])
            squares = splat(0)
            for column in range(0, size, LANES):
                value = splat(0)
                for tap in range(taps):
                    place = tap * padded + column
                    if is_new:
                        store(
                            scratch,
                            place,
                            load(scratch, place + padded) if tap < taps - 1 else load_within(source, column, size),
                        )
                    weight = load_within(at(weights, tap * weights_stride + first_column), column, size)
                    value = fma(load(scratch, place), weight, value)
                value = _silu(value)
                squares = fma(value, value, squares)
                store_within(target, column, size, value)
            if not is_value:
                factor = splat(1 / np.sqrt((total(squares) + _L2_EPSILON) * (key_size if head < key_heads else 1)))
                for column in range(0, size, LANES):
                    store_within(target, column, size, load_within(target, column, size) * factor)
        begin = stops[2 * stop]
        _transfer(scratch, where, stops[2 * stop + 1], first_line + head * lines, lines, True)


@native
def _update(state: Pointer, line: int, decay: Vector, key: Pointer, delta: Vector) -> Vector:
    updated = fma(load(state, line * LANES), decay, splat(key[line]) * delta)
    store(state, line * LANES, updated)
    return updated


@native
def _advance(
    state: Pointer, size: int, query: Pointer, key: Pointer, value: Vector, decay: Vector, beta: Vector
) -> Vector:
    """Sixteen columns of the state by one token, which gives their outputs. Four sums hide the latency of an add."""
    a = b = c = d = splat(0)
    for line in range(0, size, 4):
        a = fma(load(state, line * LANES), splat(key[line]), a)
        b = fma(load(state, (line + 1) * LANES), splat(key[line + 1]), b)
        c = fma(load(state, (line + 2) * LANES), splat(key[line + 2]), c)
        d = fma(load(state, (line + 3) * LANES), splat(key[line + 3]), d)
    delta = (value - (a + b + (c + d)) * decay) * beta
    a = b = splat(0)
    for line in range(0, size, 2):
        a = fma(_update(state, line, decay, key, delta), splat(query[line]), a)
        b = fma(_update(state, line + 1, decay, key, delta), splat(query[line + 1]), b)
    return a + b


def recur(
    run: int,
    next_run: int,
    head: int,
    scratch: Pointer,
    out: Pointer,
    out_stride: int,
    qkv: Pointer,
    qkv_stride: int,
    gates: Pointer,
    gates_stride: int,
    ba: Pointer,
    ba_stride: int,
    decay_terms: Pointer,
    norm_scale: Pointer,
    epsilon: Pointer,
    sigmoid_gate: int,
    key_heads: int,
    value_heads: int,
    key_size: int,
    value_size: int,
    first_line: int,
    runs: Pointer,
    stops: Pointer,
    pool: Pointer,
    pool_stride: int,
    num_slabs: int,
    row_lines: int,
    pages: Pointer,
    pages_stride: int,
) -> None:
    """A value head, with its gated norm."""
    ours = at(runs, run * _RUN_COLUMNS)
    if ours[_FIRST_STOP] == ours[_END_STOP]:
        return
    where = pool, pool_stride, num_slabs, row_lines, pages, pages_stride
    lines = vectors_for(value_size) * key_size
    _transfer(scratch, where, ours[_SOURCE], first_line + head * lines, lines, False)
    begin = ours[_FIRST_TOKEN]
    for stop in range(ours[_FIRST_STOP], ours[_END_STOP]):
        for token in range(begin, stops[2 * stop]):
            query = at(qkv, token * qkv_stride + head // (value_heads // key_heads) * key_size)
            key = at(query, key_heads * key_size)
            value = at(qkv, token * qkv_stride + 2 * key_heads * key_size + head * value_size)
            target = at(out, token * out_stride + head * value_size)
            step = ba[token * ba_stride + value_heads + head] + decay_terms[value_heads + head]
            softplus = np.maximum(step, 0) + np.log1p(np.exp(-abs(step)))
            decay = exp(splat(-decay_terms[head] * softplus))
            beta = _sigmoid(splat(ba[token * ba_stride + head]))
            if ours[_REPEATS] and token == ours[_FIRST_TOKEN]:  # this leaves the state as it is
                decay = splat(1)
                beta = splat(0)
            squares = splat(0)
            for column in range(0, value_size, LANES):
                state = at(scratch, column * key_size)
                result = _advance(state, key_size, query, key, load_within(value, column, value_size), decay, beta)
                squares = fma(result, result, squares)
                store_within(target, column, value_size, result)
            factor = splat(1 / np.sqrt(total(squares) / value_size + epsilon[0]))
            gate = at(gates, token * gates_stride + head * value_size)
            for column in range(0, value_size, LANES):
                normed = load_within(target, column, value_size) * factor * load_within(norm_scale, column, value_size)
                z = load_within(gate, column, value_size)
                store_within(target, column, value_size, normed * (_sigmoid(z) if sigmoid_gate else _silu(z)))
        begin = stops[2 * stop]
        _transfer(scratch, where, stops[2 * stop + 1], first_line + head * lines, lines, True)
