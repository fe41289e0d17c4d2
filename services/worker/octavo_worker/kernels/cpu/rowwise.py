"""Kernels that treat each token on its own: norms, activations, and moving rows and columns."""

import numpy as np

from octavo_worker.kernels.cpu.jit import Pointer, Vector, native
from octavo_worker.kernels.cpu.simd import (
    LANES,
    at,
    exp,
    first_lanes,
    fma,
    load_within,
    maximum,
    minimum,
    splat,
    store_within,
    total,
)


def norm(
    first: int,
    last: int,
    part: int,
    scratch: Pointer,
    out: Pointer,
    out_stride: int,
    residual: Pointer,
    residual_stride: int,
    update: Pointer,
    update_stride: int,
    has_update: int,
    update_scale: Pointer,
    width: int,
    scale: Pointer,
    shift: Pointer,
    has_shift: int,
    epsilon: Pointer,
) -> None:
    """With a shift it is LayerNorm, which also takes out the mean."""
    for row in range(first, last):
        x = at(residual, row * residual_stride)
        sums = splat(0)
        for column in range(0, width, LANES):
            value = load_within(x, column, width)
            if has_update:
                value = fma(load_within(at(update, row * update_stride), column, width), splat(update_scale[0]), value)
                store_within(x, column, width, value)
            sums = sums + value
        mean = splat(total(sums) / width if has_shift else 0.0)
        squares = splat(0)
        for column in range(0, width, LANES):
            value = first_lanes(width - column, load_within(x, column, width) - mean, splat(0))
            squares = fma(value, value, squares)
        factor = splat(1 / np.sqrt(total(squares) / width + epsilon[0]))
        for column in range(0, width, LANES):
            value = (load_within(x, column, width) - mean) * factor * load_within(scale, column, width)
            if has_shift:
                value = value + load_within(shift, column, width)
            store_within(at(out, row * out_stride), column, width, value)


@native
def _gelu(x: Vector) -> Vector:
    """With the normal distribution's tail by Abramowitz and Stegun's formula 7.1.26, whose error is under 1e-7."""
    size = maximum(x, splat(0) - x)
    t = splat(1) / fma(size, splat(0.3275911 / np.sqrt(2)), splat(1))
    series = fma(t, splat(1.061405429), splat(-1.453152027))
    series = fma(t, series, splat(1.421413741))
    series = fma(t, series, splat(-0.284496736))
    series = fma(t, series, splat(0.254829592))
    both_tails = t * series * exp(x * x * splat(-0.5))
    return splat(0.5) * (x + size - size * both_tails)


@native
def sigmoid(x: Vector) -> Vector:
    return splat(1) / (splat(1) + exp(splat(0) - x))


@native
def softplus(x: Vector) -> Vector:
    """log(1 + exp(x)). With u = exp(-|x|), log(1 + u) is 2 * atanh(u / (2 + u)), whose series is short."""
    u = exp(minimum(x, splat(0) - x))
    ratio = u / (splat(2) + u)
    series = splat(0)
    for odd in range(15, 0, -2):
        series = fma(series, ratio * ratio, splat(2 / odd))
    return fma(series, ratio, maximum(splat(0), x))


def activate(
    first: int,
    last: int,
    part: int,
    scratch: Pointer,
    out: Pointer,
    out_stride: int,
    x: Pointer,
    x_stride: int,
    width: int,
    gated: int,
    linear: Pointer,
    cubic: Pointer,
    limit: Pointer,
    offset: Pointer,
    is_gelu: int,
    is_relu2: int,
) -> None:
    a = splat(-linear[0])
    b = splat(-cubic[0])
    for row in range(first, last):
        source = at(x, row * x_stride)
        for column in range(0, width, LANES):
            value = load_within(source, column, width)
            if limit[0]:
                value = minimum(splat(limit[0]), value)
            if is_relu2:
                value = maximum(splat(0), value)  # in this order it keeps a NaN
                value = value * value
            else:
                value = _gelu(value) if is_gelu else value / (splat(1) + exp(value * fma(value * b, value, a)))
            if gated:
                up = load_within(at(source, width), column, width)
                if limit[0]:
                    up = maximum(splat(-limit[0]), minimum(splat(limit[0]), up)) + splat(offset[0])
                value = value * up
            store_within(at(out, row * out_stride), column, width, value)


def scale(
    first: int,
    last: int,
    part: int,
    scratch: Pointer,
    x: Pointer,
    x_stride: int,
    width: int,
    factor: Pointer,
) -> None:
    for row in range(first, last):
        values = at(x, row * x_stride)
        for column in range(0, width, LANES):
            store_within(values, column, width, load_within(values, column, width) * splat(factor[0]))


def add(
    first: int,
    last: int,
    part: int,
    scratch: Pointer,
    out: Pointer,
    out_stride: int,
    x: Pointer,
    x_stride: int,
    width: int,
    factor: Pointer,
) -> None:
    for row in range(first, last):
        source = at(x, row * x_stride)
        target = at(out, row * out_stride)
        for column in range(0, width, LANES):
            value = load_within(target, column, width) + load_within(source, column, width)
            store_within(target, column, width, value * splat(factor[0]))


def soft_cap(
    first: int,
    last: int,
    part: int,
    scratch: Pointer,
    x: Pointer,
    x_stride: int,
    width: int,
    cap: Pointer,
) -> None:
    for row in range(first, last):
        values = at(x, row * x_stride)
        for column in range(0, width, LANES):
            value = load_within(values, column, width)
            tanh = splat(1) - splat(2) / (splat(1) + exp(value * splat(2 / cap[0])))
            store_within(values, column, width, fma(value, splat(0), tanh * splat(cap[0])))  # which keeps a NaN


def add_gated(
    first: int,
    last: int,
    part: int,
    scratch: Pointer,
    out: Pointer,
    out_stride: int,
    x: Pointer,
    x_stride: int,
    gate: Pointer,
    gate_stride: int,
    width: int,
) -> None:
    for row in range(first, last):
        share = sigmoid(splat(gate[row * gate_stride]))
        source = at(x, row * x_stride)
        target = at(out, row * out_stride)
        for column in range(0, width, LANES):
            value = fma(load_within(source, column, width), share, load_within(target, column, width))
            store_within(target, column, width, value)


def gate(
    first: int,
    last: int,
    part: int,
    scratch: Pointer,
    x: Pointer,
    x_stride: int,
    gates: Pointer,
    gates_stride: int,
    width: int,
) -> None:
    for row in range(first, last):
        values = at(x, row * x_stride)
        for column in range(0, width, LANES):
            divisor = splat(1) + exp(splat(0) - load_within(at(gates, row * gates_stride), column, width))
            store_within(values, column, width, load_within(values, column, width) / divisor)


def sum_squares(
    first: int,
    last: int,
    part: int,
    scratch: Pointer,
    out: Pointer,
    out_stride: int,
    qkv: Pointer,
    qkv_stride: int,
    query_width: int,
    key_width: int,
) -> None:
    for row in range(first, last):
        for half, (start, width) in enumerate(((0, query_width), (query_width, key_width))):
            squares = splat(0)
            for column in range(0, width, LANES):
                value = load_within(at(qkv, row * qkv_stride + start), column, width)
                squares = fma(value, value, squares)
            out[row * out_stride + half] = total(squares)


def norm_across_heads(
    first: int,
    last: int,
    part: int,
    scratch: Pointer,
    qkv: Pointer,
    qkv_stride: int,
    squares: Pointer,
    squares_stride: int,
    ranks: int,
    scale: Pointer,
    epsilon: Pointer,
    query_width: int,
    key_width: int,
) -> None:
    for row in range(first, last):
        for half, (start, width) in enumerate(((0, query_width), (query_width, key_width))):
            factor = splat(1 / np.sqrt(squares[row * squares_stride + half] / (width * ranks) + epsilon[0]))
            values = at(qkv, row * qkv_stride + start)
            for column in range(0, width, LANES):
                value = load_within(values, column, width) * factor
                store_within(values, column, width, value * load_within(at(scale, start), column, width))


def copy(
    first: int,
    last: int,
    part: int,
    scratch: Pointer,
    out: Pointer,
    out_stride: int,
    x: Pointer,
    x_stride: int,
    width: int,
) -> None:
    for row in range(first, last):
        for column in range(0, width, LANES):
            store_within(at(out, row * out_stride), column, width, load_within(at(x, row * x_stride), column, width))


def scatter(
    first: int,
    last: int,
    part: int,
    scratch: Pointer,
    out: Pointer,
    out_stride: int,
    x: Pointer,
    x_stride: int,
    width: int,
    slots: Pointer,
) -> None:
    for row in range(first, last):
        for column in range(width if slots[row] >= 0 else 0):
            out[slots[row] * out_stride + column] = x[row * x_stride + column]


def gather(
    first: int,
    last: int,
    part: int,
    scratch: Pointer,
    out: Pointer,
    out_stride: int,
    x: Pointer,
    x_stride: int,
    width: int,
    order: Pointer,
) -> None:
    for row in range(first, last):
        for column in range(width):
            out[row * out_stride + column] = x[row * x_stride + order[column]] if order[column] >= 0 else 0.0
