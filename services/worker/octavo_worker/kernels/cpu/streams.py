"""`StreamKernels` on a CPU."""

import numpy as np
from torch import Tensor

from octavo_worker.kernels.cpu.jit import Pointer, native
from octavo_worker.kernels.cpu.program import Tasks
from octavo_worker.kernels.cpu.recorder import Recorder
from octavo_worker.kernels.cpu.simd import LANES, at, exp, fma, lane, load_within, splat, store_within, total
from octavo_worker.kernels.interface import NormWeights
from octavo_worker.kernels.streams import HyperSpec


class CpuStreams:
    def __init__(self, recorder: Recorder) -> None:
        self._compute = recorder.compute

    def mix_and_collapse(
        self, streams: Tensor, update: Tensor | None, mixing: Tensor | None, spec: HyperSpec, norm: NormWeights
    ) -> tuple[Tensor, Tensor, Tensor]:
        tokens, width = streams.shape
        size = width // spec.count
        sizes = {"count": spec.count, "size": size}
        if update is not None:
            streams = self._compute(mix, tokens, width, streams=streams, update=update, mixing=mixing, **sizes)
        weights = self._compute(
            weigh,
            tokens,
            len(spec.bias),
            Tasks(rows_per_task=1),
            streams=streams,
            projection=spec.projection,
            bias=spec.bias,
            norm_epsilon=float(spec.norm_epsilon),
            epsilon=float(spec.epsilon),
            rounds=spec.rounds,
            **sizes,
        )
        x = self._compute(
            collapse,
            tokens,
            size,
            streams=streams,
            weights=weights,
            scale=norm.scale,
            epsilon=float(norm.epsilon),
            **sizes,
        )
        return streams, x, weights[:, spec.count :]


@native
def _dot(x: Pointer, y: Pointer, size: int) -> float:
    sums = splat(0)
    for column in range(0, size, LANES):
        sums = fma(load_within(x, column, size), load_within(y, column, size), sums)
    return float(total(sums))


@native
def _sigmoid(x: float) -> float:
    return float(1 / (1 + lane(exp(splat(-x)), 0)))


@native
def _weighted_sum(out: Pointer, rows: Pointer, weights: Pointer, step: int, count: int, size: int) -> None:
    """Of `count` adjacent rows, whose weights are `step` apart."""
    for column in range(0, size, LANES):
        value = splat(0)
        for index in range(count):
            value = fma(load_within(at(rows, index * size), column, size), splat(weights[index * step]), value)
        store_within(out, column, size, value)


@native
def _add_scaled(out: Pointer, x: Pointer, factor: float, size: int) -> None:
    for column in range(0, size, LANES):
        value = fma(load_within(x, column, size), splat(factor), load_within(out, column, size))
        store_within(out, column, size, value)


@native
def _normalize(out: Pointer, x: Pointer, scale: Pointer, epsilon: float, size: int) -> None:
    factor = splat(1 / np.sqrt(_dot(x, x, size) / size + epsilon))
    for column in range(0, size, LANES):
        store_within(out, column, size, load_within(x, column, size) * factor * load_within(scale, column, size))


@native
def _balance(matrix: Pointer, count: int, across: int, along: int, epsilon: float) -> None:
    """Divide each line by its sum. The strides make the lines rows or columns."""
    for line in range(count):
        divisor = float(epsilon)
        for index in range(count):
            divisor += matrix[line * across + index * along]
        for index in range(count):
            matrix[line * across + index * along] /= divisor


@native
def _sinkhorn(matrix: Pointer, count: int, rounds: int, epsilon: float) -> None:
    """From logits, in place. The first round's rows are a softmax."""
    for start in range(0, count * count, count):
        largest = matrix[start]
        for index in range(start, start + count):
            largest = max(largest, matrix[index])
        for index in range(start, start + count):
            matrix[index] = lane(exp(splat(matrix[index] - largest)), 0)
    _balance(matrix, count, count, 1, 0.0)
    for index in range(count * count):
        matrix[index] += epsilon
    _balance(matrix, count, 1, count, epsilon)
    for _ in range(rounds - 1):
        _balance(matrix, count, count, 1, epsilon)
        _balance(matrix, count, 1, count, epsilon)


def mix(
    first: int,
    last: int,
    part: int,
    scratch: Pointer,
    out: Pointer,
    out_stride: int,
    streams: Pointer,
    streams_stride: int,
    update: Pointer,
    update_stride: int,
    mixing: Pointer,
    mixing_stride: int,
    count: int,
    size: int,
) -> None:
    for row in range(first, last):
        for stream in range(count):
            target = at(out, row * out_stride + stream * size)
            weights = at(mixing, row * mixing_stride + stream)
            _weighted_sum(target, at(streams, row * streams_stride), at(weights, count), count, count, size)
            _add_scaled(target, at(update, row * update_stride), weights[0], size)


def weigh(
    first: int,
    last: int,
    part: int,
    scratch: Pointer,
    out: Pointer,
    out_stride: int,
    streams: Pointer,
    streams_stride: int,
    projection: Pointer,
    bias: Pointer,
    norm_epsilon: Pointer,
    epsilon: Pointer,
    rounds: int,
    count: int,
    size: int,
    width: int,
) -> None:
    inputs = count * size
    for row in range(first, last):
        x = at(streams, row * streams_stride)
        weights = at(out, row * out_stride)
        rms = np.sqrt(_dot(x, x, inputs) / inputs + norm_epsilon[0])
        for index in range(width):
            weights[index] = _dot(x, at(projection, index * inputs), inputs) / rms + bias[index]
        for index in range(count):
            weights[index] = _sigmoid(weights[index]) + epsilon[0]
        if rounds:
            for index in range(count, 2 * count):
                weights[index] = 2 * _sigmoid(weights[index])
            _sinkhorn(at(weights, 2 * count), count, rounds, epsilon[0])


def collapse(
    first: int,
    last: int,
    part: int,
    scratch: Pointer,
    out: Pointer,
    out_stride: int,
    streams: Pointer,
    streams_stride: int,
    weights: Pointer,
    weights_stride: int,
    scale: Pointer,
    epsilon: Pointer,
    count: int,
    size: int,
) -> None:
    for row in range(first, last):
        x = at(out, row * out_stride)
        _weighted_sum(x, at(streams, row * streams_stride), at(weights, row * weights_stride), 1, count, size)
        _normalize(x, x, scale, epsilon[0], size)
