"""The recurrent layers. A task takes one head of one request through all its tokens.

A state is each head's last inputs to the convolution, oldest first, and then each value head's matrix: for each 16 of
its columns, a line for each dimension of a key. A line is one vector.

Accepted draft tokens count as the tokens just before a run's first. They are convolved in place, in the log.
"""

import numpy as np

from octavo_worker.kernels.cpu.jit import Pointer, Vector, native
from octavo_worker.kernels.cpu.rowwise import sigmoid, softplus
from octavo_worker.kernels.cpu.simd import (
    LANES,
    at,
    exp,
    fma,
    lane,
    load,
    load_within,
    maximum,
    minimum,
    splat,
    store,
    store_within,
    total,
    vectors_for,
)
from octavo_worker.kernels.interface import Run
from octavo_worker.kernels.recurrence import DeltaSpec

_FIRST_TOKEN, _SOURCE, _REPEATS, _FIRST_STOP, _END_STOP = range(5)
_FIRST_LOGGED, _NUM_LOGGED, _FIRST_DRAFTED, _NUM_DRAFTED = range(5, _RUN_COLUMNS := len(Run._fields))
_L2_EPSILON = 1e-6

# The pool, the stride of its slabs, their number, the lines in a slab's row, the page tables and their stride.
Pool = tuple[Pointer, int, int, int, Pointer, int]


def _matrix_lines(spec: DeltaSpec) -> int:
    return vectors_for(spec.value_size) * spec.key_size


def convolution_lines(spec: DeltaSpec) -> int:
    """Rounded up, so that 16 columns of a matrix need not straddle two rows of the pool."""
    vectors = 2 * spec.key_heads * vectors_for(spec.key_size) + spec.value_heads * vectors_for(spec.value_size)
    return -(-len(spec.convolution) * vectors // spec.key_size) * spec.key_size


def state_lines(spec: DeltaSpec) -> int:
    return convolution_lines(spec) + spec.value_heads * _matrix_lines(spec)


def scratch_floats(spec: DeltaSpec) -> int:
    """For a head's inputs to the convolution, or for its matrix and its decays."""
    inputs = len(spec.convolution) * vectors_for(max(spec.key_size, spec.value_size))
    return LANES * max(inputs, _matrix_lines(spec) + vectors_for(spec.decays))


@native
def _locate(where: Pool, row: int, line: int) -> Pointer:
    pool, slab_stride, num_slabs, row_lines, pages, pages_stride = where
    piece, start = divmod(line, row_lines)
    page = pages[row * pages_stride + piece // num_slabs]
    return at(pool, piece % num_slabs * slab_stride + (page * row_lines + start) * LANES)


@native
def _transfer(scratch: Pointer, where: Pool, row: int, first_line: int, lines: int, storing: bool) -> None:
    """Between scratch and a state. Row -1 reads as zeros, and is never written."""
    _, _, _, row_lines, _, _ = where
    if row < 0:
        for line in range(0 if storing else lines):
            store(scratch, line * LANES, splat(0))
        return
    done = 0
    while done < lines:
        stored = _locate(where, row, first_line + done)
        ours = at(scratch, done * LANES)
        count = min(row_lines - (first_line + done) % row_lines, lines - done)
        source, target = (ours, stored) if storing else (stored, ours)
        for offset in range(0, count * LANES, LANES):
            store(target, offset, load(source, offset))
        done += count


@native
def _num_accepted(run: Pointer, positions: Pointer, slots: Pointer, slot_positions: Pointer) -> int:
    if not run[_NUM_LOGGED]:
        return 0
    return max(positions[run[_FIRST_TOKEN]] - slot_positions[slots[run[_FIRST_LOGGED]]], 0)


@native
def _copy(target: Pointer, source: Pointer, size: int) -> None:
    for column in range(0, size, LANES):
        store_within(target, column, size, load_within(source, column, size))


@native
def _silu(x: Vector) -> Vector:
    return x / (splat(1) + exp(splat(0) - x))


def convolve(
    run: int,
    next_run: int,
    head: int,
    scratch: Pointer,
    out: Pointer,
    out_stride: int,
    qkv: Pointer,
    qkv_stride: int,
    weights: Pointer,
    weights_stride: int,
    bias: Pointer,
    has_bias: int,
    ba: Pointer,
    ba_stride: int,
    ba_width: int,
    taps: int,
    is_mamba: int,
    key_heads: int,
    key_size: int,
    value_size: int,
    first_line: int,
    runs: Pointer,
    stops: Pointer,
    positions: Pointer,
    slots: Pointer,
    slot_positions: Pointer,
    log: Pointer,
    log_stride: int,
    qkv_width: int,
    pool: Pointer,
    pool_stride: int,
    num_slabs: int,
    row_lines: int,
    pages: Pointer,
    pages_stride: int,
) -> None:
    """A head of queries, keys or values. A delta net gives the first two a length of 1, and then scales queries."""
    ours = at(runs, run * _RUN_COLUMNS)
    if ours[_FIRST_STOP] == ours[_END_STOP]:
        return
    where = pool, pool_stride, num_slabs, row_lines, pages, pages_stride
    is_value = head >= 2 * key_heads
    size = value_size if is_value else key_size
    first_column = 2 * key_heads * (key_size - size) + head * size
    padded = vectors_for(size) * LANES
    lines = taps * vectors_for(size)
    first_line += 2 * key_heads * (taps * vectors_for(key_size) - lines) + head * lines
    _transfer(scratch, where, ours[_SOURCE], first_line, lines, False)
    for index in range(ours[_NUM_DRAFTED]):
        token = stops[2 * ours[_END_STOP] - 2] - ours[_NUM_DRAFTED] + index
        slot = slots[ours[_FIRST_DRAFTED] + index]
        _copy(at(log, slot * log_stride + first_column), at(qkv, token * qkv_stride + first_column), size)
        if head == 0:
            _copy(at(log, slot * log_stride + qkv_width), at(ba, token * ba_stride), ba_width)
            slot_positions[slot] = positions[token]
    begin = ours[_FIRST_TOKEN] - _num_accepted(ours, positions, slots, slot_positions)
    to_slot = ours[_FIRST_LOGGED] - begin
    for stop in range(ours[_FIRST_STOP], ours[_END_STOP]):
        for token in range(begin, stops[2 * stop]):
            source = at(qkv, token * qkv_stride + first_column)
            target = at(out, token * out_stride + first_column)
            if token < ours[_FIRST_TOKEN]:
                source = target = at(log, slots[token + to_slot] * log_stride + first_column)
            is_new = not (ours[_REPEATS] and token == ours[_FIRST_TOKEN])
            squares = splat(0)
            for column in range(0, size, LANES):
                value = load_within(at(bias, first_column), column, size) if has_bias else splat(0)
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
            if not (is_value or is_mamba):
                factor = splat(1 / np.sqrt((total(squares) + _L2_EPSILON) * (key_size if head < key_heads else 1)))
                for column in range(0, size, LANES):
                    store_within(target, column, size, load_within(target, column, size) * factor)
        begin = stops[2 * stop]
        _transfer(scratch, where, stops[2 * stop + 1], first_line, lines, True)


@native
def _recall(state: Pointer, size: int, key: Pointer) -> Vector:
    """A key times sixteen columns of the state. Four sums hide the latency of an add."""
    a = b = c = d = splat(0)
    for line in range(0, size, 4):
        a = fma(load(state, line * LANES), splat(key[line]), a)
        b = fma(load(state, (line + 1) * LANES), splat(key[line + 1]), b)
        c = fma(load(state, (line + 2) * LANES), splat(key[line + 2]), c)
        d = fma(load(state, (line + 3) * LANES), splat(key[line + 3]), d)
    return a + b + (c + d)


@native
def _update(state: Pointer, line: int, decay: Vector, key: Pointer, update: Vector) -> Vector:
    updated = fma(load(state, line * LANES), decay, splat(key[line]) * update)
    store(state, line * LANES, updated)
    return updated


@native
def _advance(state: Pointer, size: int, query: Pointer, key: Pointer, decay: Vector, update: Vector) -> Vector:
    """Sixteen columns of the state by one token, which gives their outputs."""
    a = b = splat(0)
    for line in range(0, size, 2):
        a = fma(_update(state, line, decay, key, update), splat(query[line]), a)
        b = fma(_update(state, line + 1, decay, key, update), splat(query[line + 1]), b)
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
    ba: Pointer,
    ba_stride: int,
    rates: Pointer,
    biases: Pointer,
    num_decays: int,
    least_dt: Pointer,
    most_dt: Pointer,
    log_decay_bound: Pointer,
    skips: Pointer,
    is_mamba: int,
    key_heads: int,
    value_heads: int,
    key_size: int,
    value_size: int,
    first_line: int,
    runs: Pointer,
    stops: Pointer,
    positions: Pointer,
    slots: Pointer,
    slot_positions: Pointer,
    log: Pointer,
    log_stride: int,
    qkv_width: int,
    pool: Pointer,
    pool_stride: int,
    num_slabs: int,
    row_lines: int,
    pages: Pointer,
    pages_stride: int,
) -> None:
    """A value head. A decoded token updates the matrix where it lies in the pool, and any other run in scratch."""
    ours = at(runs, run * _RUN_COLUMNS)
    if ours[_FIRST_STOP] == ours[_END_STOP]:
        return
    where = pool, pool_stride, num_slabs, row_lines, pages, pages_stride
    lines = vectors_for(value_size) * key_size
    first_line += head * lines
    decays = at(scratch, lines * LANES)
    begin = ours[_FIRST_TOKEN] - _num_accepted(ours, positions, slots, slot_positions)
    to_slot = ours[_FIRST_LOGGED] - begin
    end, final_row = stops[2 * ours[_FIRST_STOP]], stops[2 * ours[_FIRST_STOP] + 1]
    is_decoding = ours[_END_STOP] == ours[_FIRST_STOP] + 1 and end == begin + 1 and final_row == ours[_SOURCE]
    is_in_place = is_decoding and row_lines % key_size == 0 and first_line % key_size == 0
    copied = 0 if is_in_place else lines
    _transfer(scratch, where, ours[_SOURCE], first_line, copied, False)
    for stop in range(ours[_FIRST_STOP], ours[_END_STOP]):
        for token in range(begin, stops[2 * stop]):
            convolved = at(qkv, token * qkv_stride)
            b = at(ba, token * ba_stride)
            is_logged = token < ours[_FIRST_TOKEN]
            if is_logged:
                convolved = at(log, slots[token + to_slot] * log_stride)
                b = at(convolved, qkv_width)
            a = at(b, 0 if is_mamba else value_heads)
            dt = splat(0)
            for index in range(head * num_decays, (head + 1) * num_decays, LANES):
                x = load_within(a, index, (head + 1) * num_decays) + load_within(biases, index, (head + 1) * num_decays)
                rate = load_within(rates, index, (head + 1) * num_decays)
                dt = minimum(splat(most_dt[0]), maximum(splat(least_dt[0]), softplus(x)))
                power = splat(log_decay_bound[0]) * sigmoid(rate * x) if log_decay_bound[0] else splat(0) - rate * dt
                store(decays, index - head * num_decays, exp(power))
            is_new = not (ours[_REPEATS] and token == ours[_FIRST_TOKEN])  # or else the state must stay as it is
            decay = splat(decays[0] if is_new and num_decays == 1 else 1)
            beta = splat(lane(dt, 0)) if is_mamba else sigmoid(splat(b[head]))
            query = at(convolved, head // (value_heads // key_heads) * key_size)
            key = at(query, key_heads * key_size)
            values = at(convolved, 2 * key_heads * key_size + head * value_size)
            for column in range(0, value_size, LANES):
                line = column // LANES * key_size
                state = _locate(where, final_row, first_line + line) if is_in_place else at(scratch, line * LANES)
                if is_new and num_decays > 1:
                    for index in range(key_size):
                        store(state, index * LANES, load(state, index * LANES) * splat(decays[index]))
                value = load_within(values, column, value_size)
                error = value if is_mamba else value - _recall(state, key_size, key) * decay
                result = _advance(state, key_size, query, key, decay, error * beta if is_new else splat(0))
                if is_mamba:
                    result = fma(value, splat(skips[head]), result)
                if not is_logged:
                    store_within(at(out, token * out_stride + head * value_size), column, value_size, result)
        begin = stops[2 * stop]
        _transfer(scratch, where, stops[2 * stop + 1], first_line, copied, True)


def gated_norm(
    first: int,
    last: int,
    group: int,
    scratch: Pointer,
    x: Pointer,
    x_stride: int,
    gates: Pointer,
    gates_stride: int,
    scale: Pointer,
    epsilon: Pointer,
    size: int,
    sigmoid_gate: int,
    gates_first: int,
) -> None:
    """RMSNorm of a group of `size` columns, in place."""
    end = (group + 1) * size
    for token in range(first, last):
        row = at(x, token * x_stride)
        squares = splat(0)
        for column in range(group * size, end, LANES):
            value = load_within(row, column, end)
            gate = load_within(at(gates, token * gates_stride), column, end)
            gated = value * (sigmoid(gate) if sigmoid_gate else _silu(gate))
            squares = fma(gated, gated, squares) if gates_first else fma(value, value, squares)
            store_within(row, column, end, gated)
        factor = splat(1 / np.sqrt(total(squares) / size + epsilon[0]))
        for column in range(group * size, end, LANES):
            store_within(row, column, end, load_within(row, column, end) * factor * load_within(scale, column, end))
