"""Packing weights, and the calls that read them: dense or quantized, alone or in a stack of experts."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from octavo_worker.kernels.activations import Activation, terms_of
from octavo_worker.kernels.cpu import bfloat16, experts, matmul, quantized, rowwise
from octavo_worker.kernels.cpu.program import ALL_ROWS, Argument, Tasks
from octavo_worker.kernels.cpu.recorder import Recorder
from octavo_worker.kernels.cpu.simd import LANES, vectors_for
from octavo_worker.kernels.cpu.tiles import TILE_VECTORS
from octavo_worker.kernels.interface import Batch, Chunk, Coding, Matrix, RouterSpec, Routing, SigmoidScores
from octavo_worker.kernels.memory import HostMemory, Memory


class MatrixKernels:
    """The part of `CpuKernels` that knows a matrix's layout, and the order of the experts' slots."""

    def __init__(self, threads: int, bfloat16_products: bool = False) -> None:
        self._bfloat16_products = bfloat16_products
        self.memory: Memory = HostMemory()
        self._recorder = Recorder(threads)
        self._call = self._recorder.call
        self._compute = self._recorder.compute
        self._new = self._recorder.new

    def pack(self, chunks: Iterable[Chunk], outputs: int, inputs: int, bias: Tensor | None) -> Matrix:
        stack = self.pack_experts([chunks], count=1, outputs=outputs, inputs=inputs)
        return replace(
            stack,
            data=stack.data[0],
            scales=None if stack.scales is None else stack.scales[0],
            bias=None if bias is None else torch.nn.functional.pad(bias.float(), (0, -outputs % LANES)),
        )

    def pack_float32_router(self, weight: Tensor, bias: Tensor | None) -> Matrix:
        return self.pack([weight], outputs=weight.shape[0], inputs=weight.shape[1], bias=bias)

    def pack_experts(self, experts: Iterable[Iterable[Chunk]], count: int, outputs: int, inputs: int) -> Matrix:
        tables: list[Tensor] = []
        coding = None
        for expert, chunks in enumerate(experts):
            first = 0
            for chunk in chunks:
                parts = [chunk] if isinstance(chunk, Tensor) else [chunk.words, chunk.scales]
                coding = None if isinstance(chunk, Tensor) else chunk.coding
                tables = tables or [self._new_panels(count, outputs, part, coding) for part in parts]
                for table, part in zip(tables, parts, strict=True):
                    matmul.pack_into(table[expert], first=first, rows=part)
                first += len(parts[0])
        return Matrix(tables[0], outputs=outputs, inputs=inputs, scales=tables[1] if coding else None, coding=coding)

    def _new_panels(self, count: int, outputs: int, like: Tensor, coding: Coding | None) -> Tensor:
        depth, dtype = like.shape[1], like.dtype
        if not coding and self._is_rounded_for(like):
            depth, dtype = (depth + 1) // 2, torch.uint32
        return self.memory.zeros((count, vectors_for(outputs), depth, LANES), dtype)

    def replace_expert(self, stack: Matrix, index: int, weight: Tensor) -> None:
        matmul.pack_into(stack.data[index], first=0, rows=weight)

    def embed(self, batch: Batch, tokens: Matrix, positions: Matrix | None, first_token: int = 0) -> Tensor:
        return self._compute(
            quantized.embed_for(tokens.coding.code) if tokens.coding else matmul.embed,
            len(batch.rows),
            tokens.inputs,
            Tasks(rows_per_task=8, scratch_floats=quantized.SCRATCH_FLOATS),
            rows=batch.rows,
            positions=batch.positions,
            history=batch.history,
            first_token=first_token,
            num_tokens=tokens.outputs,
            position_panels=positions.data if positions else None,
            **(_codes(tokens, tokens.coding) if tokens.coding else {"token_panels": tokens.data}),
        )

    def linear(self, x: Tensor, weight: Matrix, activation: Activation | None = None, gated: bool = False) -> Tensor:
        coding = weight.coding
        if coding and coding.order is not None:
            x = self._compute(rowwise.gather, len(x), len(coding.order), x=x, order=coding.order)
        operands = self._operands(x, weight)
        tasks = _product_tasks(weight, rows_per_task=matmul.rows_per_task(x.shape[1] if coding else _depth(weight)))
        if not coding:
            even_parts = tasks.parts + -tasks.parts % self._recorder.threads  # the same number for each thread
            if vectors_for(weight.outputs) // even_parts >= TILE_VECTORS - 1:  # narrower tiles are slow
                tasks = tasks._replace(parts=even_parts)
            operands["parts"] = tasks.parts
        kernel = quantized.linear_for(coding.code) if coding else matmul.linear
        x = self._compute(kernel, len(x), weight.outputs, tasks, bias=weight.bias, **operands)
        return self.activate(x, activation, gated) if activation else x

    def linear_by_head(self, x: Tensor, stack: Matrix) -> Tensor:
        heads = len(stack.data)
        rows = matmul.rows_per_task(stack.inputs)
        padded = vectors_for(stack.outputs) * LANES
        tasks = Tasks(rows, parts=heads, scratch_floats=rows * padded + matmul.scratch_floats(stack.inputs))
        operands = self._operands(x, stack, heads)
        return self._compute(matmul.linear_by_head, len(x), heads * stack.outputs, tasks, **operands)

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        width = x.shape[1] // 2 if gated else x.shape[1]
        return self._compute(rowwise.activate, len(x), width, x=x, gated=gated, **terms_of(activation)._asdict())

    def route(self, x: Tensor, batch: Batch, spec: RouterSpec, router: Matrix | None = None) -> Routing:
        logits = self.linear(x, router) if router else x
        tokens, num_experts = logits.shape
        num_local = len(spec.local_experts)
        scoring = spec.sigmoid or SigmoidScores()
        chosen = torch.empty(tokens, spec.top_k, dtype=torch.int32)
        weights = torch.empty(tokens, spec.top_k, dtype=torch.float32)
        self._call(
            experts.route,
            tokens,
            Tasks(rows_per_task=8, scratch_floats=3 * num_experts),
            experts=chosen,
            weights=weights,
            logits=logits,
            num_experts=num_experts,
            top_k=spec.top_k,
            renormalize=spec.renormalize,
            first_local=spec.local_experts.start,
            num_local=num_local,
            scales=spec.scales,
            is_softmax=spec.sigmoid is None,
            is_sqrt_softplus=scoring.is_sqrt_softplus,
            biases=scoring.biases,
            num_groups=scoring.groups,
            top_groups=scoring.top_groups,
            table=scoring.table,
            table_rows=0 if scoring.table is None else len(scoring.table),
            rows=batch.rows,
            positions=batch.positions,
            history=batch.history,
            routed=None if batch.routed_experts is None else batch.routed_experts[spec.layer],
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

    def grouped_linear(
        self,
        x: Tensor,
        stack: Matrix,
        routing: Routing,
        by_slot: bool,
        activation: Activation | None = None,
        gated: bool = False,
    ) -> Tensor:
        groups, places = routing.plan
        slots = self._multiply_groups(self._spread(x, stack, routing, by_slot), stack, groups)
        if stack.bias is not None:
            self._call(
                experts.add_biases, len(slots), slots=slots, biases=stack.bias, experts=routing.experts, places=places
            )
        return self.activate(slots, activation, gated) if activation else slots

    def _spread(self, x: Tensor, stack: Matrix, routing: Routing, by_slot: bool) -> Tensor:
        """A row for each slot, sorted by expert, with the columns in that expert's order."""
        order = stack.coding.order if stack.coding else None
        if by_slot and order is None:
            return x
        _, places = routing.plan
        return self._compute(
            experts.spread,
            places.numel(),
            x.shape[1] if order is None else order.shape[1],
            x=x,
            by_slot=by_slot,
            top_k=places.shape[1],
            experts=routing.experts,
            places=places,
            order=order,
        )

    def _multiply_groups(self, x: Tensor, stack: Matrix, groups: Tensor) -> Tensor:
        # The call's rows are the groups, of which there are no more than slots or experts.
        tasks = _product_tasks(stack, rows_per_task=1, max_rows=len(stack.data))
        kernel = experts.quantized_linear_for(stack.coding.code) if stack.coding else experts.linear
        return self._compute(kernel, len(x), stack.outputs, tasks, groups=groups, **self._operands(x, stack))

    def _combine(self, slots: Tensor, routing: Routing) -> Tensor:
        _, places = routing.plan
        tokens, top_k = places.shape
        return self._compute(
            experts.combine, tokens, slots.shape[1], slots=slots, top_k=top_k, places=places, weights=routing.weights
        )

    def _prepare(self, x: Tensor, coding: Coding) -> Tensor:
        rows, columns = x.shape
        width = quantized.prepared_width(coding.code, columns=columns, group_size=coding.group_size)
        kernel = quantized.prepare_for(coding.code)
        return self._compute(kernel, rows, width, x=x, columns=columns, group_size=coding.group_size)

    def _operands(self, x: Tensor, weight: Matrix, heads: int = 1) -> dict[str, Argument | None]:
        """The input and a matrix or a stack, as the products' kernels take them."""
        if weight.coding:
            return {"x": self._prepare(x, weight.coding), "outputs": weight.outputs, **_codes(weight, weight.coding)}
        if weight.data.dtype == torch.uint32:
            tasks = Tasks(rows_per_task=8, parts=heads)
            x = self._compute(bfloat16.round_to_pairs, len(x), heads * _depth(weight), tasks, x=x, size=weight.inputs)
        return {"x": x, "outputs": weight.outputs, "inputs": _depth(weight), "panels": weight.data}

    def _is_rounded_for(self, stored: Tensor) -> bool:
        """Whether what multiplies it is first rounded to bfloat16."""
        return self._bfloat16_products and stored.dtype == torch.bfloat16


def _depth(weight: Matrix) -> int:
    """Its inputs, or its pairs of them."""
    return weight.data.shape[-2]


def _product_tasks(weight: Matrix, rows_per_task: int, max_rows: int = ALL_ROWS) -> Tasks:
    panels_per_task = quantized.PANELS_PER_TASK if weight.coding else TILE_VECTORS
    return Tasks(
        rows_per_task=rows_per_task,
        parts=-(-vectors_for(weight.outputs) // panels_per_task),
        scratch_floats=quantized.SCRATCH_FLOATS if weight.coding else matmul.scratch_floats(weight.inputs),
        max_rows=max_rows,
    )


def _codes(weight: Matrix, coding: Coding) -> dict[str, Argument | None]:
    return {
        "words": weight.data,
        "scales": weight.scales,
        "columns": weight.data.shape[-2] * 32 // coding.code.bits,
        "group_size": coding.group_size,
    }
