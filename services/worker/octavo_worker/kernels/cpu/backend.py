from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from octavo_worker.kernels.cpu import attention, matmul, quantized, rowwise, sampling
from octavo_worker.kernels.cpu.memory import ActivationPool, WeightArena, untouched
from octavo_worker.kernels.cpu.program import Argument, Program
from octavo_worker.kernels.cpu.simd import LANES, vectors_for
from octavo_worker.kernels.cpu.tiles import TILE_VECTORS
from octavo_worker.kernels.interface import (
    PAGE,
    SIGMOID_TERMS,
    Activation,
    Batch,
    Coding,
    HeadNorms,
    Heads,
    KVCache,
    Matrix,
    NormWeights,
    Quantized,
    Recordable,
    Results,
    TokenLogprobs,
)
from octavo_worker.kernels.sampling_tables import SamplingTables

_ROWWISE_TASK = 8


def _strided(x: Tensor) -> tuple[Tensor, int]:
    return x, x.stride(0)


def _optional(x: Tensor | None) -> tuple[Tensor, bool]:
    return (torch.empty(1), False) if x is None else (x, True)


def _paged(batch: Batch, heads: Heads, cache: KVCache) -> tuple[Argument, ...]:
    return batch.rows, batch.positions, *_strided(batch.pages), *cache, heads.query, heads.key_value, heads.size


def _coded(weight: Matrix, coding: Coding) -> tuple[Argument, ...]:
    assert weight.scales is not None
    return weight.scales, weight.data.shape[1] * 32 // coding.code.bits, coding.group_size


@dataclass
class _Recording:
    """Programs, with an exchange between each and the next. Every stage is called with the number of rows."""

    stages: list[Callable[[int], None]] = field(default_factory=list)
    open_program: Program | None = None
    activations: ActivationPool = field(default_factory=ActivationPool)


class CpuKernels:
    """`Kernels` in float32 arithmetic. A call runs at once, unless it is being recorded.

    With `bfloat16_products`, what multiplies a bfloat16 weight, key or value is first rounded to that type.
    """

    device, dtype = torch.device("cpu"), torch.float32

    def __init__(self, threads: int, bfloat16_products: bool = False) -> None:
        self._threads, self._bfloat16_products = threads, bfloat16_products
        self._weights = WeightArena()
        self._recording: _Recording | None = None

    def pack(self, chunks: Iterable[Tensor | Quantized], outputs: int, inputs: int, bias: Tensor | None) -> Matrix:
        tables: list[Tensor] = []
        first, coding = 0, None
        for chunk in chunks:
            parts, coding = ([chunk], None) if isinstance(chunk, Tensor) else (list(chunk[:2]), chunk.coding)
            tables = tables or [self._weights.take((vectors_for(outputs), p.shape[1], LANES), p.dtype) for p in parts]
            for panels, part in zip(tables, parts, strict=True):
                matmul.pack_into(panels, first, part)
            first += len(parts[0])
        if bias is not None:
            bias = torch.nn.functional.pad(bias.float(), (0, -outputs % LANES))
        return Matrix(tables[0], outputs, inputs, bias, tables[1] if coding else None, coding)

    def place(self, values: Tensor) -> Tensor:
        return values.to(torch.float32, copy=True)

    def page_bytes(self, heads: Heads, dtype: torch.dtype) -> int:
        return heads.key_value * PAGE * (heads.size + vectors_for(heads.size) * LANES) * dtype.itemsize

    def new_cache(self, num_pages: int, heads: Heads, dtype: torch.dtype) -> KVCache:
        keys = untouched((num_pages, heads.key_value, heads.size, PAGE), dtype)
        return KVCache(keys, untouched((num_pages, heads.key_value, PAGE, vectors_for(heads.size) * LANES), dtype))

    def tile_tokens(self, heads: Heads) -> int:
        return attention.tile_tokens(heads)

    def embed(self, batch: Batch, tokens: Matrix, positions: Matrix | None, first_token: int = 0) -> Tensor:
        out = self._new(len(batch.rows), tokens.inputs)
        ids = batch.rows, batch.positions, *_strided(batch.history)
        tables = tokens.data, first_token, tokens.outputs, *_optional(positions.data if positions else None)
        operands = *_strided(out), tokens.inputs, *ids, *tables
        if coding := tokens.coding:
            self._call(quantized.embed_for(coding.code), len(out), *operands, *_coded(tokens, coding))
        else:
            self._call(matmul.embed, len(out), *operands)
        return out

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        if weight.coding:
            return self._quantized_linear(x, weight, weight.coding)
        out = self._new(len(x), weight.outputs)
        operands = *_strided(x), weight.data, weight.outputs, weight.inputs, *_optional(weight.bias)
        rows_per_task, parts = matmul.rows_per_task(weight.inputs), -(-len(weight.data) // TILE_VECTORS)
        split = {"rows_per_task": rows_per_task, "parts": parts, "scratch_floats": matmul.scratch_floats(weight.inputs)}
        self._call(matmul.linear, len(x), *_strided(out), *operands, self._factor_type(weight.data), **split)
        return out

    def _factor_type(self, stored: Tensor) -> Tensor:
        """A kernel learns a type from a pointer to it."""
        return stored if self._bfloat16_products and stored.dtype == torch.bfloat16 else torch.empty(1)

    def _quantized_linear(self, x: Tensor, weight: Matrix, coding: Coding) -> Tensor:
        if coding.order is not None:
            x = self._gather(self._new(len(x), len(coding.order)), x, coding.order)
        rows, columns = x.shape
        prepared, factors = (
            self._new(rows, columns + columns // coding.group_size),
            quantized.place_factors(coding.code),
        )
        self._call(quantized.prepare, rows, *_strided(prepared), *_strided(x), columns, coding.group_size, factors)
        out = self._new(rows, weight.outputs)
        operands = *_strided(prepared), weight.data, weight.outputs, *_coded(weight, coding), *_optional(weight.bias)
        split = {
            "rows_per_task": matmul.rows_per_task(columns),
            "parts": -(-len(weight.data) // quantized.PANELS_PER_TASK),
            "scratch_floats": quantized.SCRATCH_FLOATS,
        }
        self._call(quantized.linear_for(coding.code), rows, *_strided(out), *operands, **split)
        return out

    def concatenate(self, parts: list[Tensor]) -> Tensor:
        widths = [part.shape[1] for part in parts]
        out = self._new(len(parts[0]), sum(widths))
        for target, part in zip(out.detach().split(widths, dim=1), parts, strict=True):
            self._gather(target, part, torch.arange(part.shape[1], dtype=torch.int32))
        return out

    def _gather(self, out: Tensor, x: Tensor, order: Tensor) -> Tensor:
        self._call(rowwise.gather, len(x), *_strided(out), *_strided(x), len(order), order)
        return out

    def norm(self, residual: Tensor, update: Tensor | None, weights: NormWeights) -> Tensor:
        out = self._new(*residual.shape)
        inputs = *_strided(residual), *_strided(residual if update is None else update), update is not None
        parameters = weights.scale, *_optional(weights.shift), float(weights.epsilon)
        self._call(rowwise.norm, len(out), *_strided(out), *inputs, out.shape[1], *parameters)
        return out

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        width = x.shape[1] // 2 if gated else x.shape[1]
        out = self._new(len(x), width)
        terms = SIGMOID_TERMS[activation]
        self._call(rowwise.activate, len(x), *_strided(out), *_strided(x), width, gated, *terms)
        return out

    def rotate_and_cache(
        self, qkv: Tensor, batch: Batch, heads: Heads, rotary: Tensor | None, cache: KVCache, norms: HeadNorms | None
    ) -> None:
        scales, epsilon = norms or (None, 0.0)
        operands = *_strided(qkv), *_paged(batch, heads, cache), *_optional(rotary), *_optional(scales), float(epsilon)
        self._call(attention.rotate_and_cache, len(qkv), *operands, rows_per_task=PAGE)

    def attend(self, qkv: Tensor, batch: Batch, heads: Heads, cache: KVCache) -> Tensor:
        out = self._new(len(qkv), heads.query * heads.size)
        operands = *_strided(qkv), *_paged(batch, heads, cache), heads.window, batch.tile_starts, batch.tile_sizes
        split = {"rows_per_task": 1, "parts": heads.key_value, "scratch_floats": attention.scratch_floats(heads)}
        self._call(attention.attend, len(qkv), *_strided(out), *operands, self._factor_type(cache.keys), **split)
        return out

    def scatter(self, x: Tensor, slots: Tensor, out: Tensor) -> None:
        self._call(rowwise.scatter, len(x), *_strided(out), *_strided(x), x.shape[1], slots)

    def sample(self, logits: Tensor, batch: Batch, tables: SamplingTables) -> Tensor:
        rows, vocab = logits.shape
        out = torch.empty(rows, dtype=torch.int32)
        inputs = *_strided(logits), vocab, batch.rows, batch.positions, *_strided(batch.history)
        edits: tuple[Argument, ...] = tables.bias_tokens, *_strided(tables.bias_values), *_strided(tables.stop_tokens)
        edits += _strided(tables.masks)
        split = {"rows_per_task": 1, "scratch_floats": sampling.scratch_floats(vocab)}
        self._call(sampling.sample, rows, out, *inputs, tables.floats, tables.integers, *edits, **split)
        return out

    def logprobs(self, logits: Tensor, tokens: Tensor, count: int) -> TokenLogprobs:
        rows, vocab = logits.shape
        ranks, top_tokens = torch.empty(rows, dtype=torch.int32), torch.empty(rows, count, dtype=torch.int32)
        out = TokenLogprobs(torch.empty(rows), ranks, top_tokens, torch.empty(rows, count))
        split = {"rows_per_task": 1, "scratch_floats": sampling.scratch_floats(vocab)}
        self._call(sampling.logprobs, rows, *out, count, *_strided(logits), vocab, tokens, **split)
        return out

    def exchange(self, x: Tensor, width: int, communicate: Callable[[Tensor, Tensor], None]) -> Tensor:
        out = self._new(len(x), width)
        if self._recording:
            source, target = x.detach(), out.detach()  # the originals return to the pool when the model drops them
            self._recording.stages.append(lambda rows: communicate(source[:rows], target[:rows]))
            self._recording.open_program = None
        else:
            communicate(x, out)
        return out

    def add_in_order(self, parts: Tensor, out: Tensor) -> None:
        torch.add(parts[0], parts[1], out=out)
        for part in parts[2:]:
            out += part

    def record(self, function: Recordable, max_rows: int) -> Recordable:
        self._recording = recording = _Recording()
        try:
            results = function(max_rows)
        finally:
            self._recording = None

        def replay(rows: int) -> Results:
            for stage in recording.stages:
                stage(rows)
            return results

        return replay

    def progress(self) -> int:
        return Program.progress()

    def _new(self, rows: int, width: int) -> Tensor:
        return (self._recording.activations if self._recording else ActivationPool()).take(rows, width)

    def _call(
        self,
        kernel: Callable[..., None],
        rows: int,
        *arguments: Argument,
        rows_per_task: int = _ROWWISE_TASK,
        **split: int,
    ) -> None:
        recording = self._recording or _Recording()
        if recording.open_program is None:
            recording.open_program = Program(self._threads)
            recording.stages.append(recording.open_program.run)
        recording.open_program.add(kernel, *arguments, rows_per_task=rows_per_task, **split)
        if not self._recording:
            recording.open_program.run(rows)
