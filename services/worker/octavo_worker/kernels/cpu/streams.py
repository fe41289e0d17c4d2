"""`StreamKernels` on a CPU."""

import numpy as np
import torch
from torch import Tensor

from octavo_worker.kernels.cpu import rowwise
from octavo_worker.kernels.cpu.jit import Pointer, native
from octavo_worker.kernels.cpu.program import Tasks
from octavo_worker.kernels.cpu.recorder import Recorder
from octavo_worker.kernels.cpu.simd import LANES, at, exp, fma, lane, load, load_within, splat, store_within, total
from octavo_worker.kernels.interface import Batch, NormWeights
from octavo_worker.kernels.streams import LEAST_MATCH, HyperSpec, NgramTable


class CpuStreams:
    def __init__(self, recorder: Recorder) -> None:
        self._call = recorder.call
        self._compute = recorder.compute
        self._new = recorder.new

    def mix_and_collapse(
        self, streams: Tensor, update: Tensor | None, mixing: Tensor | None, spec: HyperSpec, norm: NormWeights
    ) -> tuple[Tensor, Tensor, Tensor]:
        tokens, width = streams.shape
        size = width // spec.count
        sizes = {"count": spec.count, "size": size}
        if update is not None:
            streams = self._compute(mix, tokens, width, streams=streams, update=update, weights=mixing, **sizes)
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
        x = self._compute(mix, tokens, size, streams=streams, update=None, weights=weights, **sizes)
        return streams, self.add_and_norm(x, None, None, count=1, norm=norm), weights[:, spec.count :]

    def add_and_norm(
        self, streams: Tensor, update: Tensor | None, gates: Tensor | None, count: int, norm: NormWeights
    ) -> Tensor:
        tokens = len(streams)
        if update is not None and gates is not None:
            self._call(rowwise.scale, tokens, x=update, factor=2.0)
            for stream, gate in zip(streams.chunk(count, 1), gates.chunk(count, 1), strict=True):
                self._call(rowwise.add_gated, tokens, out=stream, x=update, gate=gate)
        out = self._new(*streams.shape)
        shared = {"update": None, "update_scale": 1.0, "shift": None, "epsilon": float(norm.epsilon)}
        for ours, x, scale in zip(out.chunk(count, 1), streams.chunk(count, 1), norm.scale.chunk(count), strict=True):
            self._call(rowwise.norm, tokens, out=ours, residual=x, scale=scale, **shared)
        return out

    def gated_sum(self, streams: Tensor, gates: Tensor, count: int) -> Tensor:
        self._call(rowwise.gate, len(streams), x=streams, gates=gates)
        out, *others = streams.chunk(count, 1)
        for stream in others:
            self._call(rowwise.add, len(out), out=out, x=stream, factor=1.0)
        return out

    def gate_by_match(self, queries: Tensor, keys: Tensor, value: Tensor) -> Tensor:
        return self._compute(gate_by_match, *keys.shape, queries=queries, keys=keys, value=value, size=value.shape[1])

    def embed_ngrams(self, batch: Batch, table: NgramTable) -> Tensor:
        length, size = table.rows.shape
        return self._compute(
            embed_ngrams,
            len(batch.rows),
            len(table.hashes) * size,
            Tasks(rows_per_task=8, parts=len(table.hashes)),
            rows=batch.rows,
            positions=batch.positions,
            history=batch.history,
            table=table.rows,
            is_bfloat16=table.rows.dtype == torch.bfloat16,
            length=length,
            scale=table.scale,
            hashes=table.hashes,
            end_token=table.end_token,
        )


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
    has_update: int,
    weights: Pointer,
    weights_stride: int,
    count: int,
    size: int,
    width: int,
) -> None:
    """A token's weights are [the update if there is one and then each stream, the streams of `out`]."""
    targets = width // size
    for row in range(first, last):
        for target in range(targets):
            ours = at(weights, row * weights_stride + target)
            for column in range(0, size, LANES):
                value = splat(0)
                if has_update:
                    value = load_within(at(update, row * update_stride), column, size) * splat(ours[0])
                for source in range(count):
                    stream = load_within(at(streams, row * streams_stride + source * size), column, size)
                    value = fma(stream, splat(ours[(has_update + source) * targets]), value)
                store_within(at(out, row * out_stride + target * size), column, size, value)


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


def gate_by_match(
    first: int,
    last: int,
    part: int,
    scratch: Pointer,
    out: Pointer,
    out_stride: int,
    queries: Pointer,
    queries_stride: int,
    keys: Pointer,
    keys_stride: int,
    value: Pointer,
    value_stride: int,
    size: int,
    width: int,
) -> None:
    for row in range(first, last):
        for start in range(0, width, size):
            match = _dot(at(queries, row * queries_stride + start), at(keys, row * keys_stride + start), size)
            gate = splat(_sigmoid(np.sign(match) * np.sqrt(max(abs(match) / np.sqrt(size), LEAST_MATCH))))
            for column in range(0, size, LANES):
                gated = load_within(at(value, row * value_stride), column, size) * gate
                store_within(at(out, row * out_stride + start), column, size, gated)


def embed_ngrams(
    first: int,
    last: int,
    head: int,
    scratch: Pointer,
    out: Pointer,
    out_stride: int,
    rows: Pointer,
    positions: Pointer,
    history: Pointer,
    history_stride: int,
    table: Pointer,
    table_stride: int,
    is_bfloat16: int,
    length: int,
    scale: Pointer,
    hashes: Pointer,
    hashes_stride: int,
    end_token: int,
) -> None:
    ours = at(hashes, head * hashes_stride)
    n = hashes_stride - 2
    for index in range(first, last):
        tokens = at(history, rows[index] * history_stride + positions[index])
        hashed = 0
        has_ended = False
        for back in range(n):
            token = end_token if has_ended or back > positions[index] else tokens[-back]
            has_ended = back > 0 and token == end_token
            hashed ^= token * ours[back]
        row = hashed % ours[n] + ours[n + 1]
        for column in range(table_stride):
            vector, slot = divmod(row * table_stride + column, LANES)
            if is_bfloat16:  # a load takes a word's two halves for lanes that are 8 apart
                slot = slot // 2 + slot % 2 * 8
            value = lane(load(table, vector * LANES), slot) if 0 <= row < length else 0.0
            out[index * out_stride + head * table_stride + column] = value * scale[0]
