"""`Kernels` on a CPU: each method records or runs calls of Numba kernels."""

import copy
from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor

from octavo_worker.kernels.cpu import attention, rowwise, sampling
from octavo_worker.kernels.cpu.matrices import MatrixKernels
from octavo_worker.kernels.cpu.program import Argument, Program, Tasks
from octavo_worker.kernels.cpu.recurrent import CpuRecurrent
from octavo_worker.kernels.cpu.simd import LANES, vectors_for
from octavo_worker.kernels.cpu.sparse import CpuSparse
from octavo_worker.kernels.cpu.streams import CpuStreams
from octavo_worker.kernels.interface import (
    PAGE,
    AttentionSpec,
    Batch,
    Heads,
    KVCache,
    NormWeights,
    Recordable,
    Term,
    TokenLogprobs,
    Update,
)
from octavo_worker.kernels.memory import HostMemory
from octavo_worker.kernels.recurrence import RecurrentKernels
from octavo_worker.kernels.sampling_tables import SamplingTables
from octavo_worker.kernels.sparse import SparseKernels
from octavo_worker.kernels.streams import StreamKernels


class CpuKernels(MatrixKernels):
    """`Kernels` in float32 arithmetic. A call runs at once, unless it is being recorded.

    With `bfloat16_products`, what multiplies a bfloat16 weight, key or value is first rounded to that type.
    """

    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, threads: int, bfloat16_products: bool = False) -> None:
        super().__init__(threads, bfloat16_products)
        self.recurrent: RecurrentKernels = CpuRecurrent(self._recorder)
        self.sparse: SparseKernels = CpuSparse(self._recorder)
        self.streams: StreamKernels = CpuStreams(self._recorder)

    def on_host(self) -> Self:
        twin = copy.copy(self)
        twin.memory = HostMemory(is_packed=False)
        return twin

    def place(self, values: Tensor) -> Tensor:
        return values.to(torch.float32, copy=True)

    def page_size(self, heads: Heads) -> int:
        return heads.cached_keys * PAGE * vectors_for(heads.size) * LANES

    def new_pages(self, count: int, size: int, dtype: torch.dtype) -> Tensor:
        return self.memory.empty((count, size), dtype)

    def tile_tokens(self, heads: Heads) -> int:
        return attention.tile_tokens(heads, self._bfloat16_products)

    def concatenate(self, parts: list[Tensor]) -> Tensor:
        widths = [part.shape[1] for part in parts]
        out = self._new(len(parts[0]), sum(widths))
        for target, part in zip(out.split(widths, dim=1), parts, strict=True):
            self._call(rowwise.copy, len(part), out=target, x=part)
        return out

    def evaluate(self, update: Update) -> Tensor:
        first, *others = update.terms
        total = self._before_gate(first)
        for term in others:
            x = self._before_gate(term)
            if term.gate is None:
                self._add(total, x)
            else:
                self._call(rowwise.add_gated, len(x), out=total, x=x, gate=term.gate)
        return self._norm(total, None, update.norm) if update.norm else total

    def _before_gate(self, term: Term) -> Tensor:
        x = self._combine(term.x, term.routing) if term.routing else term.x
        return self._norm(x, None, term.norm) if term.norm else x

    def add_and_norm(self, stream: Tensor, update: Update, norms: Sequence[NormWeights]) -> list[Tensor]:
        x = self.evaluate(update) if update.terms else None
        if x is not None and (len(norms) != 1 or update.stream_scale != 1):  # or else the norm adds it, in one pass
            if update.scale != 1:
                self.scale(x, update.scale)
            self._add(stream, x, factor=update.stream_scale)
            x = None
        return [self._norm(stream, x, weights, update_scale=update.scale) for weights in norms]

    def _norm(self, residual: Tensor, update: Tensor | None, weights: NormWeights, update_scale: float = 1.0) -> Tensor:
        return self._compute(
            rowwise.norm,
            len(residual),
            residual.shape[1],
            residual=residual,
            update=update,
            update_scale=float(update_scale),
            scale=weights.scale,
            shift=weights.shift,
            epsilon=float(weights.epsilon),
        )

    def scale(self, x: Tensor, factor: float) -> None:
        self._call(rowwise.scale, len(x), x=x, factor=float(factor))

    def _add(self, out: Tensor, x: Tensor, factor: float = 1.0) -> None:
        self._call(rowwise.add, len(x), out=out, x=x, factor=float(factor))

    def soft_cap(self, x: Tensor, cap: float) -> None:
        self._call(rowwise.soft_cap, len(x), Tasks(rows_per_task=1), x=x, cap=float(cap))

    def gate(self, x: Tensor, gates: Tensor) -> None:
        self._call(rowwise.gate, len(x), x=x, gates=gates)

    def sum_squares(self, qkv: Tensor, heads: Heads) -> Tensor:
        return self._compute(rowwise.sum_squares, len(qkv), 2, qkv=qkv, **_widths(heads))

    def norm_across_heads(self, qkv: Tensor, heads: Heads, squares: Tensor, ranks: int, weights: NormWeights) -> None:
        self._call(
            rowwise.norm_across_heads,
            len(qkv),
            qkv=qkv,
            squares=squares,
            ranks=ranks,
            scale=weights.scale,
            epsilon=float(weights.epsilon),
            **_widths(heads),
        )

    def rotate_and_cache(self, qkv: Tensor, batch: Batch, spec: AttentionSpec, cache: KVCache) -> None:
        self._call(
            attention.rotate_and_cache,
            len(qkv),
            Tasks(rows_per_task=PAGE),
            qkv=qkv,
            rotary=spec.rotary,
            rotary_shifts=batch.rotary_shifts,
            query_factors=spec.query_factors,
            norm_scales=spec.norms.scales if spec.norms else None,
            epsilon=float(spec.norms.epsilon if spec.norms else 0),
            norms_values=bool(spec.norms and spec.norms.on_values),
            key_scale=float(cache.key_scale),
            value_scale=float(cache.value_scale),
            rotary_size=spec.rotary_size,
            key_heads=spec.written_keys,
            value_heads=spec.written_values,
            **_paged(batch, spec.heads, cache),
        )

    def attend(self, qkv: Tensor, batch: Batch, spec: AttentionSpec, cache: KVCache) -> Tensor:
        heads = spec.heads
        tile_tokens = self.tile_tokens(heads)
        tiles = batch.tiles[tile_tokens]
        scratch_floats = attention.scratch_floats(heads, tile_tokens)
        is_paired = self._is_rounded_for(cache.keys)
        return self._compute(
            attention.attend,
            len(qkv),
            heads.query * heads.value_size,
            Tasks(rows_per_task=1, parts=heads.key_value, scratch_floats=scratch_floats, by_part=is_paired),
            qkv=qkv,
            scale=float(spec.scale * cache.key_scale),
            value_scale=float(cache.value_scale),
            kv_heads=heads.key_value,
            latent=heads.latent,
            window=spec.window,
            sinks=spec.sinks,
            lookaheads=None if spec.is_causal else batch.lookaheads,
            tile_starts=tiles.starts,
            tile_sizes=tiles.sizes,
            max_tiles=len(tiles.sizes),
            shares=self._recorder.threads if is_paired else heads.key_value,
            run_type=torch.empty(1, dtype=torch.uint32) if is_paired else cache.keys,
            **_paged(batch, heads, cache),
        )

    def scatter(self, x: Tensor, slots: Tensor, out: Tensor) -> None:
        self._call(rowwise.scatter, len(x), out=out, x=x, slots=slots)

    def sample(self, logits: Tensor, batch: Batch, tables: SamplingTables) -> Tensor:
        rows, vocab = logits.shape
        out = torch.empty(rows, 2, dtype=torch.int32)
        self._call(
            sampling.sample,
            rows,
            Tasks(rows_per_task=1, scratch_floats=sampling.scratch_floats(vocab)),
            out=out,
            logits=logits,
            model_vocab=vocab,
            rows=batch.rows,
            positions=batch.positions,
            history=batch.history,
            all_floats=tables.floats,
            all_integers=tables.integers,
            bias_tokens=tables.bias_tokens,
            bias_values=tables.bias_values,
            stop_tokens=tables.stop_tokens,
            masks=tables.masks,
            guide_rows=tables.guide_rows,
            processed=tables.processed,
        )
        return out

    def logprobs(self, logits: Tensor, tokens: Tensor, count: int) -> TokenLogprobs:
        rows, vocab = logits.shape
        out = TokenLogprobs(
            logprobs=torch.empty(rows),
            ranks=torch.empty(rows, dtype=torch.int32),
            top_tokens=torch.empty(rows, count, dtype=torch.int32),
            top_logprobs=torch.empty(rows, count),
        )
        self._call(
            sampling.logprobs,
            rows,
            Tasks(rows_per_task=1, scratch_floats=sampling.scratch_floats(vocab)),
            out=out.logprobs,
            ranks=out.ranks,
            top_tokens=out.top_tokens,
            top_logprobs=out.top_logprobs,
            count=count,
            logits=logits,
            vocab=vocab,
            tokens=tokens,
        )
        return out

    def exchange(self, x: Tensor, width: int, communicate: Callable[[Tensor, Tensor], None]) -> Tensor:
        out = self._new(len(x), width)
        self._recorder.call_python(communicate, x, out)
        return out

    def add_in_order(self, parts: Tensor, out: Tensor) -> None:
        torch.add(parts[0], parts[1], out=out)
        for part in parts[2:]:
            out += part

    def record(self, function: Recordable, max_rows: int) -> Recordable:
        return self._recorder.record(function, max_rows)

    def progress(self) -> int:
        return Program.progress()


def _paged(batch: Batch, heads: Heads, cache: KVCache) -> dict[str, Argument]:
    return {
        "rows": batch.rows,
        "positions": batch.positions,
        "pages": batch.pages[cache.group],
        "keys": cache.keys,
        "values": cache.values,
        "query_heads": heads.query,
        "size": heads.size,
    }


def _widths(heads: Heads) -> dict[str, Argument]:
    return {"query_width": heads.query * heads.size, "key_width": heads.key_value * heads.size}
