"""Packing weights, and the calls that read them: dense or quantized, alone or in a stack of experts."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from octavo_worker.kernels.cpu import experts, matmul, quantized, rowwise
from octavo_worker.kernels.cpu.memory import WeightArena
from octavo_worker.kernels.cpu.program import Argument, Tasks
from octavo_worker.kernels.cpu.recorder import Recorder
from octavo_worker.kernels.cpu.simd import LANES, vectors_for
from octavo_worker.kernels.cpu.tiles import TILE_VECTORS
from octavo_worker.kernels.interface import (
    Batch,
    Chunk,
    Coding,
    Matrix,
    Routing,
)


class MatrixKernels:
    """The part of `CpuKernels` that knows a matrix's layout."""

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
                tables = tables or [
                    self._weights.take((count, vectors_for(outputs), part.shape[1], LANES), part.dtype)
                    for part in parts
                ]
                for table, part in zip(tables, parts, strict=True):
                    matmul.pack_into(table[expert], first=first, rows=part)
                first += len(parts[0])
        return Matrix(tables[0], outputs=outputs, inputs=inputs, scales=tables[1] if coding else None, coding=coding)

    def replace_expert(self, stack: Matrix, index: int, weight: Tensor) -> None:
        matmul.pack_into(stack.data[index], first=0, rows=weight)

    def embed(self, batch: Batch, tokens: Matrix, positions: Matrix | None, first_token: int = 0) -> Tensor:
        out = self._new(len(batch.rows), tokens.inputs)
        self._call(
            quantized.embed_for(tokens.coding.code) if tokens.coding else matmul.embed,
            len(out),
            Tasks(rows_per_task=8, scratch_floats=quantized.SCRATCH_FLOATS),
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

    def _linear(self, x: Tensor, weight: Matrix) -> Tensor:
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

    def linear_by_head(self, x: Tensor, stack: Matrix) -> Tensor:
        out = self._new(len(x), len(stack.data) * stack.outputs)
        rows = matmul.rows_per_task(stack.inputs)
        padded = vectors_for(stack.outputs) * LANES
        self._call(
            matmul.linear_by_head,
            len(x),
            Tasks(rows, parts=len(stack.data), scratch_floats=rows * padded + matmul.scratch_floats(stack.inputs)),
            out=out,
            x=x,
            panels=stack.data,
            outputs=stack.outputs,
            inputs=stack.inputs,
            factor_type=self._factor_type(stack.data),
        )
        return out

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

    def _grouped_linear(self, x: Tensor, stack: Matrix, routing: Routing, by_slot: bool) -> Tensor:
        order = stack.coding.order if stack.coding else None
        if not by_slot or order is not None:
            x = self._spread(x, routing, by_slot=by_slot, order=order)
        if stack.coding:
            return self._quantized_grouped_linear(x, stack, stack.coding, routing)
        return self._dense_grouped_linear(x, stack, routing)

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
        factor_type = self._factor_type(stack.data)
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
            rows_at_once=len(x) if factor_type.dtype == torch.float32 else matmul.rows_per_task(stack.inputs),
            factor_type=factor_type,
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

    def _prepare(self, x: Tensor, coding: Coding) -> Tensor:
        rows, columns = x.shape
        out = self._new(rows, quantized.prepared_width(coding.code, columns=columns, group_size=coding.group_size))
        self._call(
            quantized.prepare_for(coding.code), rows, out=out, x=x, columns=columns, group_size=coding.group_size
        )
        return out

    def _gather(self, out: Tensor, x: Tensor, order: Tensor) -> Tensor:
        self._call(rowwise.gather, len(x), out=out, x=x, width=len(order), order=order)
        return out

    def _factor_type(self, stored: Tensor) -> Tensor:
        """A kernel learns a type from a pointer to it."""
        return stored if self._bfloat16_products and stored.dtype == torch.bfloat16 else torch.empty(1)


def _parts(weight: Matrix, panels_per_task: int) -> int:
    return -(-vectors_for(weight.outputs) // panels_per_task)


def _codes(weight: Matrix, coding: Coding) -> dict[str, Argument | None]:
    return {
        "words": weight.data,
        "scales": weight.scales,
        "columns": weight.data.shape[-2] * 32 // coding.code.bits,
        "group_size": coding.group_size,
    }
