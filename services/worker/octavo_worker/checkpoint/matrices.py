"""From a checkpoint's layers to the kernels' matrices, a few rows at a time so that loading needs little memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from octavo_runtime.errors import StartupError
from octavo_worker.checkpoint.loader import Weights, find_experts
from octavo_worker.checkpoint.quantization.formats import Quantization
from octavo_worker.checkpoint.quantization.layout import CodedLayer, Grouping, Layout, stack_layouts
from octavo_worker.checkpoint.sources import DenseLayer, Role, Source, Sources, are_alike, kind_of
from octavo_worker.checkpoint.stored import Part, Stored, StoredExperts, part_by_input, parts_by_output
from octavo_worker.kernels.backend import Kernels
from octavo_worker.kernels.interface import Chunk, Code, Matrix
from octavo_worker.parallel.shard import Shard

# Weights in a chunk. Rounding one stays in a CPU's cache, and on a GPU is worth its launches.
_CODED_CHUNK = {"cpu": 1 << 18, "cuda": 1 << 24}
_DENSE_CHUNK = {"cpu": 1 << 21, "cuda": 1 << 24}  # is only copied, and each maps its file anew


class _Piece(NamedTuple):
    part: Part
    source: Source


def _length(span: slice) -> int:
    return int(span.stop - span.start)


class MatrixLoader:
    def __init__(
        self,
        weights: Weights,
        kernels: Kernels,
        dtype: torch.dtype,
        quantization: Quantization,
        keeps_float32_routers: bool = False,
    ) -> None:
        self._weights = weights
        self._kernels = kernels
        self._sources = Sources(weights, quantization, dtype=dtype, device=kernels.device)
        router_dtype = torch.float32 if keeps_float32_routers else dtype
        self._router_sources = Sources(weights, quantization, dtype=router_dtype, device=kernels.device)
        self.dtype = dtype
        self.bytes = 0  # of all matrices so far
        self.has_integer_codes = False  # in any matrix so far
        self.has_wider_routers = False  # than `dtype`

    @classmethod
    def for_model(
        cls, weights: Weights, kernels: Kernels, dtype: torch.dtype, quantization: Quantization, stored: torch.dtype
    ) -> Self:
        """A router stays in float32 where the model's maker left it wider than the `stored` type of the rest."""
        return cls(weights, kernels, dtype, quantization, keeps_float32_routers=stored != torch.float32)

    def linear(self, parts: Sequence[Part], with_bias: bool, may_round: bool = True) -> list[Matrix]:
        """One matrix with the rows of all parts, or one for each run of those that are stored alike."""
        pieces = self._open(parts, "layer" if may_round else "exact")
        runs: list[list[_Piece]] = []
        for piece in pieces:
            if runs and are_alike(runs[-1][0].source, piece.source):
                runs[-1].append(piece)
            else:
                runs.append([piece])
        return [self._pack(run, bias=self._bias([part for part, _ in run]) if with_bias else None) for run in runs]

    def router(self, experts: StoredExperts, outputs: int, inputs: int) -> Matrix:
        """Whole and never quantized: it is small, and a slight error in it picks another expert."""
        names = [f"{block}.{router}" for block in experts.blocks for router in experts.routers]
        # Failing all, the usual name, for the error to give.
        stored = Stored(next(filter(self._weights.has_layer, names), names[0]), bias=experts.router_bias)
        part = Part(stored, outputs=outputs, inputs=inputs, rows=slice(0, outputs), columns=slice(0, inputs))
        source = self._router_sources.open(stored, outputs, inputs, part.columns, "exact")
        bias = self._bias([part]) if stored.bias else None
        if isinstance(source, DenseLayer) and source.dtype.itemsize > self.dtype.itemsize:
            self.has_wider_routers = True
            return self._counted(self._kernels.pack_float32_router(source.read(part.rows), bias))
        return self._pack(self._open([part], "exact"), bias=bias)

    def experts(
        self, stored: StoredExperts, count: int, hidden_size: int, width: int, local: range, of_width: Shard
    ) -> tuple[list[Matrix], Matrix]:
        """Stacks of the `local` ones: gates and up projections, in two if not stored alike, and down projections."""
        mlps = find_experts(self._weights, stored, num_experts=count, hidden_size=hidden_size)
        counts = [width, width] if stored.gated else [width]
        ups = [parts_by_output(mlp.up, hidden_size, counts, unit=1, shard=of_width) for mlp in mlps]
        downs = [[part_by_input(mlp.down, hidden_size, count=width, unit=1, shard=of_width)] for mlp in mlps]
        has_bias = mlps[0].down.bias
        up = self._stacks(ups, local, with_bias=has_bias)
        (down,) = self._stacks(downs, local, with_bias=has_bias and of_width.rank == 0)  # the ranks add up
        return up, down

    def derived(self, part: Part, *derivations: Callable[[Tensor], Tensor]) -> list[Matrix]:
        """A dense stack from each function of a small layer's weights, however those are stored."""
        ((_, source),) = self._open([part], "exact")
        weights = source.weights(part.rows).to(self.dtype) if isinstance(source, CodedLayer) else source.read(part.rows)
        return [self.stack(derive(weights)) for derive in derivations]

    def stack(self, weights: Tensor) -> Matrix:
        """Of dense matrices that a layer has made from stored ones."""
        count, outputs, inputs = weights.shape
        chunks = ([matrix] for matrix in weights)
        return self._counted(self._kernels.pack_experts(chunks, count=count, outputs=outputs, inputs=inputs))

    def table(
        self, name: str, length: int, width: int, rows: slice, columns: slice | None = None, may_round: bool = True
    ) -> Matrix:
        """`rows` may run past the end, where they are zeros."""
        part = Part(Stored(name), outputs=length, inputs=width, rows=rows, columns=columns or slice(0, width))
        return self._pack(self._open([part], "table" if may_round else "exact"), bias=None)

    def plain_table(self, name: str, length: int, width: int, dtype: torch.dtype) -> Tensor:
        """Room for the stored table `name`, whose rows the caller copies as they are. No flag rounds them."""
        table = self._kernels.new_pages(length, width, dtype)
        self.bytes += table.nbytes
        return table

    def has(self, name: str, outputs: int, inputs: int) -> bool:
        return f"{name}.weight" in self._weights or self._sources.coded(Stored(name), outputs, inputs) is not None

    def are_equal(self, names: Sequence[str], outputs: int, inputs: int) -> bool:
        if any(self._sources.coded(Stored(name), outputs, inputs) for name in names):
            return False
        first, second = (self._sources.dense(Stored(name), outputs, inputs) for name in names)
        return all(torch.equal(first(rows), second(rows)) for rows in self._row_spans(0, outputs, inputs))

    def _open(self, parts: Sequence[Part], role: Role) -> list[_Piece]:
        return [
            _Piece(part, self._sources.open(part.stored, part.outputs, part.inputs, part.columns, role))
            for part in parts
        ]

    def _bias(self, parts: Sequence[Part]) -> Tensor:
        return torch.cat([self._sources.bias(part.stored, part.outputs)[part.rows] for part in parts])

    def _stacks(self, experts: Sequence[Sequence[Part]], local: range, with_bias: bool) -> list[Matrix]:
        """Every expert's tensors are checked, on every rank."""
        # Sources are opened again when their turn comes: together they would hold a whole layer's files in memory.
        kinds: list[str] = []
        fused = True
        for parts in experts:
            pieces = self._open(parts, "layer")
            kinds = kinds or [kind_of(piece.source) for piece in pieces]
            _check_kinds(pieces, kinds, first=experts[0])
            fused = fused and all(are_alike(piece.source, pieces[0].source) for piece in pieces[1:])
        ours = [experts[index] for index in local]
        if fused:
            stacks = [self._pack_experts(ours)]
        else:
            stacks = [self._pack_experts([[part] for part in same_parts]) for same_parts in zip(*ours, strict=True)]
        if not with_bias:
            return stacks
        biases = torch.stack(list(map(self._bias, ours))).chunk(len(stacks), dim=1)
        place = self._kernels.place
        return [replace(stack, bias=place(bias.contiguous())) for stack, bias in zip(stacks, biases, strict=True)]

    def _pack(self, pieces: Sequence[_Piece], bias: Tensor | None) -> Matrix:
        part, source = pieces[0]
        layout = Layout.of(source) if isinstance(source, CodedLayer) else None
        matrix = self._kernels.pack(
            self._chunks(pieces, layout),
            outputs=sum(_length(piece.part.rows) for piece in pieces),
            inputs=_length(part.columns),
            bias=bias,
        )
        return self._counted(matrix)

    def _pack_experts(self, experts: Sequence[Sequence[Part]]) -> Matrix:
        firsts = (self._open(parts[:1], "layer")[0].source for parts in experts)
        groupings = [Grouping.of(source) for source in firsts if isinstance(source, CodedLayer)]
        layouts: Sequence[Layout | None] = stack_layouts(groupings) if groupings else [None] * len(experts)
        matrix = self._kernels.pack_experts(
            (self._chunks(self._open(parts, "layer"), layout) for parts, layout in zip(experts, layouts, strict=True)),
            count=len(experts),
            outputs=sum(_length(part.rows) for part in experts[0]),
            inputs=_length(experts[0][0].columns),
        )
        return self._counted(matrix)

    def _chunks(self, pieces: Iterable[_Piece], layout: Layout | None) -> Iterator[Chunk]:
        for part, source in pieces:
            # A rank whose rows are all padding still needs a chunk, to know the matrix's kind. No one reads it.
            start = min(part.rows.start, part.outputs - 1)
            stop = min(part.rows.stop, part.outputs)
            for rows in self._row_spans(start, stop, inputs=_length(part.columns), is_coded=layout is not None):
                chunk = source.read(rows)
                if isinstance(chunk, Tensor):
                    yield chunk
                elif layout:
                    yield layout.arrange(chunk)

    def _row_spans(self, start: int, stop: int, inputs: int, is_coded: bool = False) -> Iterator[slice]:
        size = (_CODED_CHUNK if is_coded else _DENSE_CHUNK)[self._kernels.device.type]
        step = max(size // inputs // 16, 1) * 16
        return (slice(first, min(first + step, stop)) for first in range(start, stop, step))

    def _counted(self, matrix: Matrix) -> Matrix:
        self.bytes += matrix.data.nbytes + (0 if matrix.scales is None else matrix.scales.nbytes)
        self.has_integer_codes |= matrix.coding is not None and matrix.coding.code in (Code.UINT4, Code.UINT8)
        return matrix


def _check_kinds(pieces: Sequence[_Piece], kinds: Sequence[str], first: Sequence[Part]) -> None:
    for (part, source), kind, first_part in zip(pieces, kinds, first, strict=True):
        if kind_of(source) != kind:
            raise StartupError(
                f"{part.stored.name} is {kind_of(source)}, but {first_part.stored.name} is {kind}: "
                "a layer's experts must be stored alike"
            )
