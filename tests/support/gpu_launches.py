"""What `compile_for_gpu.py` launches: the published shapes' widths, on weights that are never written."""

import json
from dataclasses import replace
from unittest.mock import patch

import torch

from octavo_proto.steps import NewRequest, Sampling, Step
from octavo_runtime.errors import StartupError
from octavo_worker.kernels.activations import ClampedSwiglu
from octavo_worker.kernels.interface import (
    AttentionSpec,
    Code,
    Coding,
    HeadNorms,
    Heads,
    NormWeights,
    Quantized,
    RouterSpec,
    SigmoidScores,
    Term,
    Update,
)
from octavo_worker.kernels.recurrence import DeltaSpec, StateCache, StateRuns
from octavo_worker.kernels.triton import backend, graphs
from octavo_worker.kernels.triton.products import packing
from octavo_worker.kernels.triton.products.operands import Fp8Matrix
from octavo_worker.parallel.shard import Shard
from octavo_worker.startup import devices
from octavo_worker.startup import load as startup
from octavo_worker.startup.memory import MemoryShare
from tests.support.in_process import load
from tests.support.kernels import make_batch, new_cache

TYPE = torch.bfloat16


class UnlaunchedKernels(backend.TritonKernels):
    def pack_experts(self, experts, count, outputs, inputs):
        return self.unwritten(outputs, inputs, count=count)

    def unwritten(self, outputs, inputs, coding=None, count=None):
        """With a `count`, a stack."""
        first = Quantized(torch.empty(1, inputs * coding.code.bits // 32), None, coding) if coding else torch.empty(0)
        with patch.object(torch, "zeros", torch.empty):
            stack = packing._empty_stack(first, (count or 1, outputs, inputs), self.device, TYPE, self._fp8_products)
        if isinstance(stack, Fp8Matrix) and not coding.has_row_scales:
            stack = replace(stack, block_scales=stack.scales[..., 0])
        return stack if count else packing.first_of(stack)

    def sample(self, logits, batch, tables):
        """The host reads the result as token ids."""
        return super().sample(logits, batch, tables).zero_()


class StandInDevice(devices.Cpu):
    step_tokens = devices.Cuda.step_tokens
    block_size = devices.Cuda.block_size

    def __init__(self, kernels):
        super().__init__(MemoryShare(Shard(), folder=None), threads=1)
        self._kernels = kernels

    def kernels(self, dtype, fp8_products):
        return self._kernels


class Worker:
    def __init__(self, chip):
        self.kernels = UnlaunchedKernels(
            torch.device("cpu"), TYPE, chip, fp8_products=True, make_graphs=graphs.stand_in_graphs
        )
        self.case = ""  # what the next compilation is reported under
        self.is_serving = False
        self.shared_memory_left = None  # a kernel that needs more fails, as Triton's launch would

    def load(self, shape, **flags):
        self.case = shape
        with (
            patch.object(startup, "choose_device", lambda *_: StandInDevice(self.kernels)),
            patch.object(startup.RandomWeights, "read", lambda _, name, *shape, **__: torch.empty(shape, dtype=TYPE)),
        ):
            runner, _ = load(f"shape:{shape}", kv_cache_memory_bytes="1G", **flags)
        return runner

    def serve_layer(self, case, layer):
        """Its launches at start-up, and then at other batch sizes."""
        self.case = case
        replay = self.kernels.record(layer, 8192)
        self.is_serving = True
        for tokens in (2, 3, 16, 17, 64, 65, 256, 257, 513, 1024, 1025, 2049, 8191):
            replay(tokens)
        self.is_serving = False


def rows(count, width):
    return torch.empty(count, width, dtype=TYPE)


def serve_the_8b_shape(worker):
    runner = worker.load("llama-3.1-8b", hf_overrides={"num_hidden_layers": 2}, max_model_len=9000)
    worker.is_serving = True
    for requests, length in [(1, 1), (1, 16), (3, 1), (17, 1), (33, 3), (129, 1), (256, 2), (5, 333), (1, 8191)]:
        sampling = Sampling(temperature=1.0, top_p=0.5, logprobs=requests % 20 if requests < 99 else None)
        blocks = [[0] * (length // 64 + 1)]
        arrivals = [NewRequest(i, [1] * length, length, 0, blocks, sampling) for i in range(requests)]
        runner.launch(Step(new=arrivals, counts=dict.fromkeys(range(requests), length)))
        runner.reset()
    worker.is_serving = False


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


def attend(worker, spec, cache_dtype=TYPE, **layout):
    """In a large step, which is first compared with the tile of a small one."""
    kernels = worker.kernels
    heads = spec.heads
    worker.case = f"attention with heads of {heads.size}"
    qkv = rows(1024, spec.qkv_heads * heads.size)
    cache = new_cache(kernels, 4, heads, cache_dtype, pages_per_block=4, **layout)
    batch = make_batch(kernels, [0] * 1024, range(1024), pages=[[0] * 512], tile_sizes={kernels.tile_tokens(heads)})
    if not spec.is_causal:
        batch = replace(batch, lookaheads=batch.rows, rotary_shifts=batch.rows)
    kernels.rotate_and_cache(qkv, batch, spec, cache)
    kernels.attend(qkv, batch, spec, cache)


def launch_attention(worker):
    table = torch.empty(1, 768)
    for spec in (
        AttentionSpec(Heads(64, 8, 64), scale=0.1, window=128, sinks=table),
        AttentionSpec(Heads(28, 4, 96), scale=0.1, norms=HeadNorms(table, 1e-6)),
        AttentionSpec(Heads(32, 16, 128), 0.1, window=1024, rotary=table[:, :128], is_causal=False),
        AttentionSpec(Heads(24, 4, 256), scale=0.1, rotary=table[:, :64]),
        AttentionSpec(Heads(16, 8, 256), scale=1.0, window=1024, norms=HeadNorms(table, 1e-6, on_values=True)),
        AttentionSpec(Heads(16, 2, 512), scale=1.0, borrows_cache=True),
        AttentionSpec(Heads(16, 1, 576, latent=512), scale=0.1, rotary=table[:, :64]),
    ):
        attend(worker, spec)
    for heads in (Heads(32, 8, 128), Heads(32, 4, 512)):
        attend(worker, AttentionSpec(heads, scale=0.1), cache_dtype=torch.float8_e4m3fn, value_scale=0.1)


def launch_delta_net(worker):
    """With the widths of Qwen3.5-27B."""
    worker.case = "delta net"
    kernels = worker.kernels
    table = torch.empty(1, 128)
    integers = torch.zeros(1, 5, dtype=torch.int32)
    spec = DeltaSpec(16, 48, 128, 128, torch.empty(4, 10240), decay_terms=table, norm_scale=table, epsilon=1e-6)
    state = StateCache(pool=torch.empty(32, 1, 8192), first_line=0)
    for tokens in (1, 1024):
        batch = make_batch(kernels, [0] * tokens, range(tokens))
        batch = replace(batch, states=StateRuns(pages=integers, runs=integers, stops=integers))
        kernels.delta_net(rows(tokens, 16384), rows(tokens, 96), batch, spec, state)


def launch_the_rest(worker):
    """Of Gemma 4, DeepSeek-V3 on eight ranks, MiniMax-M2, GPT-2 and BERT."""
    worker.case = "others"
    kernels = worker.kernels
    batch = make_batch(kernels, [0], [0])
    x = rows(1, 2816)
    table = torch.empty(1, 2816)
    norm = NormWeights(table, None, 1e-6)
    sigmoid = SigmoidScores(biases=table, groups=8, top_groups=4)
    spec = RouterSpec(top_k=8, renormalize=True, local_experts=range(256), scales=table, sigmoid=sigmoid)
    routing = kernels.route(x, batch, spec, kernels.unwritten(256, 2816))
    terms = Term(rows(8, 2816), routing, norm=norm), Term(x, norm=norm, gate=x)
    kernels.add_and_norm(x, Update(terms=terms, norm=norm), [norm, norm, replace(norm, shift=table)])
    kernels.scale(x, 12.0)
    kernels.soft_cap(x, 30.0)
    kernels.gate(x, x)
    kernels.add_in_order(x.expand(4, -1, -1), x)
    kernels.embed(batch, kernels.unwritten(64, 768), kernels.unwritten(64, 768))
    for coding in (Coding(Code.UINT8, 64), Coding(Code.FLOAT4, 32)):
        kernels.embed(batch, kernels.unwritten(6144, 4096, coding), None)
    kernels.linear(rows(1, 776), replace(kernels.unwritten(50257, 776), bias=x), "gelu")
    kernels.linear_by_head(rows(1024, 16 * 192), kernels.unwritten(576, 192, count=16))
    heads = Heads(48, 8, 128)
    kernels.norm_across_heads(x, heads, kernels.sum_squares(x, heads), 1, norm)


def start_with_too_little_shared_memory(worker):
    worker.shared_memory_left = 4096
    try:
        worker.load("toy", max_num_batched_tokens=4)
    except StartupError as error:
        print(json.dumps({"refusal": str(error)}))


SETS = {
    "8b": serve_the_8b_shape,
    "quantized": serve_quantized,
    "experts": serve_experts,
    "router": serve_float32_router,
    "attention": launch_attention,
    "delta_net": launch_delta_net,
    "rest": launch_the_rest,
    "unfit": start_with_too_little_shared_memory,
}
ALL = [name for name in SETS if name != "unfit"]
