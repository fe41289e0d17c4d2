from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from torch import Tensor

from octavo_worker.kernels.cpu import attention, experts, matmul, quantized, rowwise, sampling
from octavo_worker.kernels.cpu.memory import WeightArena, untouched
from octavo_worker.kernels.cpu.program import ALL_ROWS, Argument, Program, Tasks
from octavo_worker.kernels.cpu.recorder import Recorder
from octavo_worker.kernels.cpu.simd import LANES, vectors_for
from octavo_worker.kernels.cpu.tiles import TILE_VECTORS
from octavo_worker.kernels.interface import (
    PAGE,
    SIGMOID_TERMS,
    Activation,
    AttentionSpec,
    Batch,
    Chunk,
    Coding,
    Heads,
    KVCache,
    Matrix,
    NormWeights,
    Recordable,
    RouterSpec,
    Routing,
    TokenLogprobs,
)
from octavo_worker.kernels.sampling_tables import SamplingTables


class CpuKernels:
    """`Kernels` in float32 arithmetic. A call runs at once, unless it is being recorded.

    With `bfloat16_products`, what multiplies a bfloat16 weight, key or value is first rounded to that type.
    """

    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, threads: int, bfloat16_products: bool = False) -> None:
        self._bfloat16_products = bfloat16_products
        self._weights = WeightArena()
        self._recorder = Recorder(threads)
        self._call = self._recorder.call
        self._new = self._recorder.new

    def pack(self, chunks: Iterable[Chunk], outputs: int, inputs: int, bias: Tensor | None) -> Matrix:
        stack = self.pack_experts([chunks], count=1, outputs=outputs, inputs=inputs)
        return replace(
            stack,
            data=stack.data[0],
            scales=None if stack.scales is None else stack.scales[0],
            bias=None if bias is None else torch.nn.functional.pad(bias.float(), (0, -outputs % LANES)),
        )

    def pack_experts(self, experts: Iterable[Iterable[Chunk]], count: int, outputs: int, inputs: int) -> Matrix:
        tables: list[Tensor] = []
        coding = None
        for expert, chunks in enumerate(experts):
            first = 0
            for chunk in chunks:
                parts = [chunk] if isinstance(chunk, Tensor) else [chunk.words, chunk.scales]
                coding = None if isinstance(chunk, Tensor) else chunk.coding
                tables = tables or [
                    self._weights.take((count, vectors_for(outputs), part.shape[1], LANES), part.dtype)
                    for part in parts
                ]
                for table, part in zip(tables, parts, strict=True):
                    matmul.pack_into(table[expert], first=first, rows=part)
                first += len(parts[0])
        return Matrix(tables[0], outputs=outputs, inputs=inputs, scales=tables[1] if coding else None, coding=coding)

    def place(self, values: Tensor) -> Tensor:
        return values.to(torch.float32, copy=True)

    def page_bytes(self, heads: Heads, dtype: torch.dtype) -> int:
        return heads.key_value * PAGE * (heads.size + vectors_for(heads.size) * LANES) * dtype.itemsize

    def new_cache(self, num_pages: int, heads: Heads, dtype: torch.dtype) -> KVCache:
        return KVCache(
            keys=untouched((num_pages, heads.key_value, heads.size, PAGE), dtype),
            values=untouched((num_pages, heads.key_value, PAGE, vectors_for(heads.size) * LANES), dtype),
        )

    def tile_tokens(self, heads: Heads) -> int:
        return attention.tile_tokens(heads)

    def embed(self, batch: Batch, tokens: Matrix, positions: Matrix | None, first_token: int = 0) -> Tensor:
        out = self._new(len(batch.rows), tokens.inputs)
        self._call(
            quantized.embed_for(tokens.coding.code) if tokens.coding else matmul.embed,
            len(out),
            out=out,
            width=tokens.inputs,
            rows=batch.rows,
            positions=batch.positions,
            history=batch.history,
            first_token=first_token,
            num_tokens=tokens.outputs,
            position_panels=positions.data if positions else None,
            **(_codes(tokens, tokens.coding) if tokens.coding else {"token_panels": tokens.data}),
        )
        return out

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        if weight.coding:
            return self._quantized_linear(x, weight, weight.coding)
        out = self._new(len(x), weight.outputs)
        tasks = Tasks(
            rows_per_task=matmul.rows_per_task(weight.inputs),
            parts=_parts(weight, panels_per_task=TILE_VECTORS),
            scratch_floats=matmul.scratch_floats(weight.inputs),
        )
        self._call(
            matmul.linear,
            len(x),
            tasks,
            out=out,
            x=x,
            panels=weight.data,
            outputs=weight.outputs,
            inputs=weight.inputs,
            bias=weight.bias,
            factor_type=self._factor_type(weight.data),
        )
        return out

    def _factor_type(self, stored: Tensor) -> Tensor:
        """A kernel learns a type from a pointer to it."""
        return stored if self._bfloat16_products and stored.dtype == torch.bfloat16 else torch.empty(1)

    def _quantized_linear(self, x: Tensor, weight: Matrix, coding: Coding) -> Tensor:
        if coding.order is not None:
            x = self._gather(self._new(len(x), len(coding.order)), x, coding.order)
        tasks = Tasks(
            rows_per_task=matmul.rows_per_task(x.shape[1]),
            parts=_parts(weight, panels_per_task=quantized.PANELS_PER_TASK),
            scratch_floats=quantized.SCRATCH_FLOATS,
        )
        x = self._prepare(x, coding)
        out = self._new(len(x), weight.outputs)
        self._call(
            quantized.linear_for(coding.code),
            len(x),
            tasks,
            out=out,
            x=x,
            outputs=weight.outputs,
            bias=weight.bias,
            **_codes(weight, coding),
        )
        return out

    def _prepare(self, x: Tensor, coding: Coding) -> Tensor:
        rows, columns = x.shape
        out = self._new(rows, columns + columns // coding.group_size)
        factors = quantized.place_factors(coding.code)
        self._call(
            quantized.prepare, rows, out=out, x=x, columns=columns, group_size=coding.group_size, factors=factors
        )
        return out

    def concatenate(self, parts: list[Tensor]) -> Tensor:
        widths = [part.shape[1] for part in parts]
        out = self._new(len(parts[0]), sum(widths))
        for target, part in zip(out.split(widths, dim=1), parts, strict=True):
            self._gather(target, part, order=torch.arange(part.shape[1], dtype=torch.int32))
        return out

    def _gather(self, out: Tensor, x: Tensor, order: Tensor) -> Tensor:
        self._call(rowwise.gather, len(x), out=out, x=x, width=len(order), order=order)
        return out

    def norm(self, residual: Tensor, update: Tensor | None, weights: NormWeights, update_scale: float = 1.0) -> Tensor:
        out = self._new(*residual.shape)
        self._call(
            rowwise.norm,
            len(out),
            out=out,
            residual=residual,
            update=update,
            update_scale=float(update_scale),
            width=out.shape[1],
            scale=weights.scale,
            shift=weights.shift,
            epsilon=float(weights.epsilon),
        )
        return out

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        width = x.shape[1] // 2 if gated else x.shape[1]
        out = self._new(len(x), width)
        linear_term, cubic_term = SIGMOID_TERMS[activation]
        self._call(
            rowwise.activate,
            len(x),
            out=out,
            x=x,
            width=width,
            gated=gated,
            linear_term=linear_term,
            cubic_term=cubic_term,
        )
        return out

    def scale(self, x: Tensor, factor: float) -> None:
        self._call(rowwise.scale, len(x), x=x, width=x.shape[1], factor=float(factor))

    def add_gated(self, out: Tensor, x: Tensor, gate: Tensor) -> None:
        self._call(rowwise.add_gated, len(x), out=out, x=x, gate=gate, width=x.shape[1])

    def rotate_and_cache(self, qkv: Tensor, batch: Batch, spec: AttentionSpec, cache: KVCache) -> None:
        self._call(
            attention.rotate_and_cache,
            len(qkv),
            Tasks(rows_per_task=PAGE),
            qkv=qkv,
            rotary=spec.rotary,
            norm_scales=spec.norms.scales if spec.norms else None,
            epsilon=float(spec.norms.epsilon if spec.norms else 0),
            **_paged(batch, spec.heads, cache),
        )

    def attend(self, qkv: Tensor, batch: Batch, spec: AttentionSpec, cache: KVCache) -> Tensor:
        heads = spec.heads
        tiles = batch.tiles[self.tile_tokens(heads)]
        out = self._new(len(qkv), heads.query * heads.size)
        self._call(
            attention.attend,
            len(qkv),
            Tasks(rows_per_task=1, parts=heads.key_value, scratch_floats=attention.scratch_floats(heads)),
            out=out,
            qkv=qkv,
            scale=float(spec.scale),
            window=spec.window,
            tile_starts=tiles.starts,
            tile_sizes=tiles.sizes,
            factor_type=self._factor_type(cache.keys),
            **_paged(batch, heads, cache),
        )
        return out

    def route(self, logits: Tensor, batch: Batch, spec: RouterSpec) -> Routing:
        tokens, num_experts = logits.shape
        num_local = len(spec.local_experts)
        chosen = torch.empty(tokens, spec.top_k, dtype=torch.int32)
        weights = torch.empty(tokens, spec.top_k, dtype=torch.float32)
        self._call(
            experts.route,
            tokens,
            Tasks(rows_per_task=8, scratch_floats=num_experts),
            experts=chosen,
            weights=weights,
            logits=logits,
            num_experts=num_experts,
            top_k=spec.top_k,
            renormalize=spec.renormalize,
            first_local=spec.local_experts.start,
            num_local=num_local,
        )
        groups = torch.empty(num_local + 1, experts.GROUP_COLUMNS, dtype=torch.int32)
        places = torch.empty_like(chosen)
        self._call(
            experts.sort_slots,
            chosen.numel(),
            Tasks(rows_per_task=ALL_ROWS, scratch_floats=2 * num_local),
            groups=groups,
            places=places,
            experts=chosen,
            num_local=num_local,
        )
        return Routing(experts=chosen, weights=weights, plan=(groups, places))

    def grouped_linear(self, x: Tensor, experts: Matrix, routing: Routing, by_slot: bool) -> Tensor:
        order = experts.coding.order if experts.coding else None
        if not by_slot or order is not None:
            x = self._spread(x, routing, by_slot=by_slot, order=order)
        if experts.coding:
            return self._quantized_grouped_linear(x, experts, experts.coding, routing)
        return self._dense_grouped_linear(x, experts, routing)

    def _spread(self, x: Tensor, routing: Routing, by_slot: bool, order: Tensor | None) -> Tensor:
        _, places = routing.plan
        out = self._new(places.numel(), x.shape[1] if order is None else order.shape[1])
        self._call(
            experts.spread,
            len(out),
            out=out,
            x=x,
            width=out.shape[1],
            by_slot=by_slot,
            top_k=places.shape[1],
            experts=routing.experts,
            places=places,
            order=order,
        )
        return out

    def _dense_grouped_linear(self, x: Tensor, stack: Matrix, routing: Routing) -> Tensor:
        groups, _ = routing.plan
        out = self._new(len(x), stack.outputs)
        tasks = Tasks(
            rows_per_task=1,
            max_rows=len(stack.data),  # its rows are the groups, of which there are no more than slots or experts
            parts=_parts(stack, panels_per_task=TILE_VECTORS),
            scratch_floats=matmul.scratch_floats(stack.inputs),
        )
        self._call(
            experts.linear,
            len(x),
            tasks,
            out=out,
            x=x,
            groups=groups,
            panels=stack.data,
            outputs=stack.outputs,
            inputs=stack.inputs,
            rows_at_once=matmul.rows_per_task(stack.inputs),
            factor_type=self._factor_type(stack.data),
        )
        return out

    def _quantized_grouped_linear(self, x: Tensor, stack: Matrix, coding: Coding, routing: Routing) -> Tensor:
        groups, _ = routing.plan
        x = self._prepare(x, coding)
        out = self._new(len(x), stack.outputs)
        tasks = Tasks(
            rows_per_task=1,
            max_rows=len(stack.data),
            parts=_parts(stack, panels_per_task=quantized.PANELS_PER_TASK),
            scratch_floats=quantized.SCRATCH_FLOATS,
        )
        self._call(
            experts.quantized_linear_for(coding.code),
            len(x),
            tasks,
            out=out,
            x=x,
            groups=groups,
            outputs=stack.outputs,
            **_codes(stack, coding),
        )
        return out

    def combine(self, slots: Tensor, routing: Routing) -> Tensor:
        _, places = routing.plan
        tokens, top_k = places.shape
        out = self._new(tokens, slots.shape[1])
        self._call(
            experts.combine,
            tokens,
            out=out,
            slots=slots,
            width=out.shape[1],
            top_k=top_k,
            places=places,
            weights=routing.weights,
        )
        return out

    def scatter(self, x: Tensor, slots: Tensor, out: Tensor) -> None:
        self._call(rowwise.scatter, len(x), out=out, x=x, width=x.shape[1], slots=slots)

    def sample(self, logits: Tensor, batch: Batch, tables: SamplingTables) -> Tensor:
        rows, vocab = logits.shape
        out = torch.empty(rows, dtype=torch.int32)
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
            bias_stride=tables.bias_values.stride(0),
            stop_tokens=tables.stop_tokens,
            stop_stride=tables.stop_tokens.stride(0),
            masks=tables.masks,
            mask_stride=tables.masks.stride(0),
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


def _parts(weight: Matrix, panels_per_task: int) -> int:
    return -(-vectors_for(weight.outputs) // panels_per_task)


def _codes(weight: Matrix, coding: Coding) -> dict[str, Argument | None]:
    return {
        "words": weight.data,
        "scales": weight.scales,
        "columns": weight.data.shape[-2] * 32 // coding.code.bits,
        "group_size": coding.group_size,
    }


def _paged(batch: Batch, heads: Heads, cache: KVCache) -> dict[str, Argument]:
    return {
        "rows": batch.rows,
        "positions": batch.positions,
        "pages": batch.pages,
        "keys": cache.keys,
        "values": cache.values,
        "query_heads": heads.query,
        "kv_heads": heads.key_value,
        "size": heads.size,
    }
