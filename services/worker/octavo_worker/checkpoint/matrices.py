"""From a checkpoint's layers to the kernels' matrices, a few rows at a time so that loading needs little memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from octavo_worker.checkpoint.loader import Weights
from octavo_worker.checkpoint.quantization.formats import Quantization
from octavo_worker.checkpoint.quantization.layout import CodedLayer, Layout
from octavo_worker.checkpoint.quantization.rounding import rounded
from octavo_worker.kernels.interface import Code, Kernels, Matrix, Quantized

# Weights in a chunk. Rounding one stays in a CPU's cache, and on a GPU is worth its launches.
_CHUNK = {"cpu": 1 << 18, "cuda": 1 << 24}


@dataclass(frozen=True)
class Stored:
    """How a linear layer lies in the checkpoint."""

    name: str
    bias: bool = False
    transposed: bool = False


class Part(NamedTuple):
    """Some rows of a stored layer."""

    stored: Stored
    outputs: int  # of the whole layer
    rows: slice


class _DenseLayer(NamedTuple):
    dtype: torch.dtype
    read: Callable[[slice], Tensor]

    def is_like(self, other: "_DenseLayer") -> bool:
        return self.dtype == other.dtype


_Source = CodedLayer | _DenseLayer


class MatrixLoader:
    def __init__(self, weights: Weights, kernels: Kernels, dtype: torch.dtype, quantization: Quantization) -> None:
        self._weights, self._kernels, self._dtype, self._quantization = weights, kernels, dtype, quantization
        self._read_coded = quantization.reader(weights)
        self.bytes = 0  # of all matrices so far

    def linear(self, parts: Sequence[Part], inputs: int, columns: slice, with_bias: bool) -> list[Matrix]:
        """One matrix with the rows of all parts, or one for each if they are not stored alike."""
        sources = [self._source(part, inputs, columns, self._quantization.layers) for part in parts]
        pieces = list(zip(parts, sources, strict=True))
        fused = all(type(source) is type(sources[0]) and source.is_like(sources[0]) for source in sources)  # type: ignore[arg-type]
        return [
            self._pack(group, columns.stop - columns.start, self._bias(group) if with_bias else None)
            for group in ([pieces] if fused else [[piece] for piece in pieces])
        ]

    def table(self, name: str, length: int, width: int, rows: slice, may_round: bool = True) -> Matrix:
        """`rows` may run past the end, where they are zeros."""
        part = Part(Stored(name), length, rows)
        source = self._source(part, width, slice(0, width), self._quantization.tables if may_round else None)
        return self._pack([(part, source)], width, None)

    def has(self, name: str, outputs: int, inputs: int) -> bool:
        return f"{name}.weight" in self._weights or self._read_coded(name, outputs, inputs) is not None

    def are_equal(self, names: Sequence[str], outputs: int, inputs: int) -> bool:
        if any(self._read_coded(name, outputs, inputs) for name in names):
            return False
        readers = [self._dense(Stored(name), outputs, inputs) for name in names]
        return all(torch.equal(*(read(rows) for read in readers)) for rows in self._chunks(0, outputs, inputs))

    def _dense(self, stored: Stored, outputs: int, inputs: int) -> Callable[[slice], Tensor]:
        name, read = f"{stored.name}.weight", self._weights.read
        return lambda rows: (read(name, inputs, outputs).T if stored.transposed else read(name, outputs, inputs))[rows]

    def _source(self, part: Part, inputs: int, columns: slice, rounding: Code | None) -> _Source:
        if coded := self._read_coded(part.stored.name, part.outputs, inputs):
            return coded.columns(columns)
        read = self._dense(part.stored, part.outputs, inputs)
        if rounding is not None:
            return rounded(read, columns, rounding, self._kernels.device)
        dtype = min(read(slice(0)).dtype, self._dtype, key=lambda dtype: dtype.itemsize)
        return _DenseLayer(dtype, lambda rows: read(rows)[:, columns].to(dtype))

    def _bias(self, pieces: Sequence[tuple[Part, _Source]]) -> Tensor:
        return torch.cat(
            [self._weights.read(f"{part.stored.name}.bias", part.outputs)[part.rows] for part, _ in pieces]
        )

    def _chunks(self, start: int, stop: int, inputs: int) -> Iterator[slice]:
        step = max(_CHUNK[self._kernels.device.type] // inputs // 16, 1) * 16
        return (slice(first, min(first + step, stop)) for first in range(start, stop, step))

    def _pack(self, pieces: Sequence[tuple[Part, _Source]], inputs: int, bias: Tensor | None) -> Matrix:
        like = pieces[0][1]
        layout = Layout(like) if isinstance(like, CodedLayer) else None

        def chunks() -> Iterator[Tensor | Quantized]:
            for part, source in pieces:
                # A rank whose rows are all padding still needs a chunk, to know the matrix's kind. No one reads it.
                start = min(part.rows.start, part.outputs - 1)
                for rows in self._chunks(start, min(part.rows.stop, part.outputs), inputs):
                    chunk = source.read(rows)
                    if isinstance(chunk, Tensor):
                        yield chunk
                    elif layout:
                        yield layout.arrange(chunk)

        matrix = self._kernels.pack(chunks(), sum(part.rows.stop - part.rows.start for part, _ in pieces), inputs, bias)
        self.bytes += matrix.data.nbytes + (0 if matrix.scales is None else matrix.scales.nbytes)
        return matrix
