"""Quantized products, experts and routers."""

from dataclasses import replace

import torch

from octavo_worker.kernels.activations import ClampedSwiglu
from octavo_worker.kernels.interface import (
    Code,
    Coding,
    RouterSpec,
    SigmoidScores,
    Term,
    Update,
)
from tests.support.gpu_launches.worker import rows
from tests.support.kernels import make_batch


def serve_quantized(worker):
    """Between them these meet every tile and every code."""
    kernels = worker.kernels

    def serve(case, outputs, inputs, coding, **activation):
        weight = kernels.unwritten(outputs, inputs, coding)
        worker.serve_layer(case, lambda tokens: (kernels.linear(rows(tokens, inputs), weight, **activation),))

    serve("int4", 28672, 4096, Coding(Code.UINT4, 32), activation="silu", gated=True)
    serve("int8 with act-order", 6144, 4096, Coding(Code.UINT8, 32, order=torch.zeros(4096, dtype=torch.int32)))
    serve("nvfp4", 512, 2880, Coding(Code.FLOAT4, 16))
    serve("fp8 by block", 28672, 4096, Coding(Code.FLOAT8, 128), activation="silu", gated=True)
    serve("fp8 by row", 4096, 4096, Coding(Code.FLOAT8, 256, has_row_scales=True))


def serve_experts(worker):
    """The first stack of Qwen3-30B-A3B and of gpt-oss-20b, and the second of the former."""
    kernels = worker.kernels
    batch = make_batch(kernels, [0] * 8192, range(8192))

    def serve(case, top_k, stack, by_slot=False, activation=None):
        spec = RouterSpec(top_k=top_k, renormalize=True, local_experts=range(len(stack.data)))
        router = kernels.unwritten(len(stack.data), 2048)

        def layer(tokens):
            routing = kernels.route(
                rows(tokens, 2048), replace(batch, positions=batch.positions[:tokens]), spec, router
            )
            x = rows(tokens * top_k if by_slot else tokens, stack.inputs)
            slots = kernels.grouped_linear(x, stack, routing, by_slot, activation, gated=bool(activation))
            return (kernels.evaluate(Update(terms=(Term(slots, routing),))),)

        worker.serve_layer(case, layer)

    serve("experts", 8, kernels.unwritten(2 * 768, 2048, count=128), activation="silu")
    with_biases = replace(kernels.unwritten(2 * 2880, 2880, Coding(Code.FLOAT4, 32), count=32), bias=torch.empty(1))
    serve("mxfp4 experts", 4, with_biases, activation=ClampedSwiglu(alpha=1.702, limit=7.0))
    serve("fp8 experts", 8, kernels.unwritten(2048, 768, Coding(Code.FLOAT8, 128), count=128), by_slot=True)
    reordered = Coding(Code.UINT8, 64, order=torch.zeros(128, 768, dtype=torch.int32))
    serve("int8 experts with act-order", 8, kernels.unwritten(2048, 768, reordered, count=128), by_slot=True)


def serve_float32_router(worker):
    """With the widths of Kimi K2, whose 384 experts' terms are more outputs than any plain router has."""
    kernels = worker.kernels
    batch = make_batch(kernels, [0] * 8192, range(8192))
    router = kernels.pack_float32_router(torch.empty(384, 7168), bias=None)
    spec = RouterSpec(8, renormalize=True, local_experts=range(384), sigmoid=SigmoidScores(biases=torch.empty(384)))

    def layer(tokens):
        positions = batch.positions[:tokens]
        return (kernels.route(rows(tokens, 7168), replace(batch, positions=positions), spec, router).weights,)

    worker.serve_layer("float32 router", layer)


def serve_other_experts(worker):
    """The first stacks of DeepSeek V4 Flash, under each of its routers, and of Nemotron 3 Nano and Super."""
    kernels = worker.kernels
    batch = make_batch(kernels, [0] * 8192, range(8192), history=[[0] * 8192])

    def serve(case, top_k, hidden_size, scoring, stack, activation):
        spec = RouterSpec(top_k, renormalize=True, local_experts=range(len(stack.data)), sigmoid=scoring)
        router = kernels.unwritten(len(stack.data), hidden_size)
        reported = None if scoring.table is None else torch.empty(1, 8192, top_k, dtype=torch.int32)

        def layer(tokens):
            own = replace(batch, rows=batch.rows[:tokens], positions=batch.positions[:tokens], routed_experts=reported)
            routing = kernels.route(rows(tokens, hidden_size), own, spec, router)
            x = rows(tokens, stack.inputs)
            slots = kernels.grouped_linear(x, stack, routing, False, activation, gated=activation != "relu2")
            return (kernels.evaluate(Update(terms=(Term(slots, routing),))),)

        worker.serve_layer(case, layer)

    swiglu = ClampedSwiglu(alpha=1, limit=10, offset=0)
    fp4 = kernels.unwritten(2 * 2048, 4096, Coding(Code.FLOAT4, 32), count=256)
    serve("sqrt softplus", 6, 4096, SigmoidScores(torch.empty(256), is_sqrt_softplus=True), fp4, swiglu)
    serve("hash routing", 6, 4096, SigmoidScores(is_sqrt_softplus=True, table=torch.empty(129280, 6)), fp4, swiglu)
    nvfp4 = kernels.unwritten(1856, 2688, Coding(Code.FLOAT4, 16), count=128)
    serve("nvfp4 experts with no gate", 6, 2688, SigmoidScores(torch.empty(128)), nvfp4, "relu2")
    fp8 = kernels.unwritten(2688, 1024, Coding(Code.FLOAT8, 256, has_row_scales=True), count=512)
    serve("latent fp8 experts", 22, 4096, SigmoidScores(torch.empty(512)), fp8, "relu2")


SETS = {
    "quantized": serve_quantized,
    "experts": serve_experts,
    "router": serve_float32_router,
    "other-experts": serve_other_experts,
}
