"""Compiles what a worker would launch, for a chip that is not here: `python -m tests.support.compile_for_gpu 90`.

The real runner and backend make the launches, on host tensors. A stand-in driver names the target, and each launch
stops after compiling. Prints a JSON line for each compilation.
"""

import json
import re
import sys
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget

from octavo_proto.steps import NewRequest, Sampling, Step
from octavo_worker.kernels.interface import (
    AttentionSpec,
    Code,
    Coding,
    HeadNorms,
    Heads,
    Matrix,
    NormWeights,
    RouterSpec,
)
from octavo_worker.kernels.triton import backend, graphs
from octavo_worker.parallel.shard import Shard
from octavo_worker.startup import devices
from octavo_worker.startup import load as startup
from octavo_worker.startup.memory_share import MemoryShare
from tests.support.in_process import load
from tests.support.kernels import activations, make_batch

KERNELS = backend.TritonKernels(torch.device("cpu"), torch.bfloat16, True, graphs.stand_in_graphs)
phase, seen = "start-up", set()


class StandInDriver:
    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


class StandInDevice(devices.Cpu):
    step_tokens = devices.Cuda.step_tokens

    def kernels(self, dtype):
        return KERNELS


def compile_only(kernel, *arguments, grid, warmup, launch=triton.JITFunction.run, **options):
    compiled = launch(kernel, *arguments, grid=grid, warmup=True, **options)
    if compiled.hash not in seen:
        seen.add(compiled.hash)
        facts = {"kernel": compiled.name, "phase": phase, "shared": compiled.metadata.shared}
        # Buffers for the loads that a loop fetches ahead, leaving out those for page numbers.
        buffers = re.findall(r"local_alloc +: \(\) -> !ttg.memdesc<(\d+)x\d+x\d+xbf16", compiled.asm["ttgir"])
        facts["buffers"] = min(map(int, buffers), default=0)
        print(json.dumps(facts | {"cubin": len(compiled.asm["cubin"]), "tensor_cores": "mma" in compiled.asm["ptx"]}))


def serve_the_8b_shape():
    """With two layers, and with weights that are never written."""
    global phase
    read_config = sys.modules[load.__module__].read_config
    sys.modules[load.__module__].read_config = lambda f: read_config(f).model_copy(update={"num_hidden_layers": 2})
    startup.choose_device = lambda *_: StandInDevice(MemoryShare(Shard(), folder=None), threads=1)
    startup.RandomWeights.read = lambda self, name, *shape: torch.empty(shape, dtype=torch.bfloat16)
    KERNELS.pack = lambda chunks, outputs, inputs, bias: Matrix(KERNELS._new(outputs, inputs), outputs, inputs)
    new = KERNELS._new
    KERNELS._new = lambda *shape, dtype=None: (
        new(*shape, dtype=dtype).zero_() if dtype == torch.int32 else new(*shape, dtype=dtype)
    )
    runner, _ = load("shape:llama-3.1-8b", max_model_len=9000, kv_cache_memory_bytes="1G")
    phase = "serving"
    for requests, length in [(1, 1), (1, 16), (3, 1), (17, 1), (33, 3), (129, 1), (256, 2), (5, 333), (1, 8191)]:
        sampling = Sampling(temperature=1.0, top_p=0.5, logprobs=requests % 20 if requests < 99 else None)
        arrivals = [NewRequest(i, [1] * length, length, 0, [0] * (length // 16 + 1), sampling) for i in range(requests)]
        runner.launch(Step(new=arrivals, counts=dict.fromkeys(range(requests), length)))
        runner.reset()


def launch_other_shapes():
    global phase
    phase = "other models"
    batch, x = make_batch(KERNELS, [0], [0]), activations(KERNELS, 1, 768)
    for spec in (
        AttentionSpec(Heads(12, 12, 64), scale=1.0),
        AttentionSpec(Heads(32, 8, 80), scale=0.1, window=4096),
        AttentionSpec(Heads(28, 4, 96), scale=0.1, norms=HeadNorms(x.float(), 1e-6)),
        AttentionSpec(Heads(8, 1, 256), scale=0.1),
    ):
        qkv = activations(KERNELS, 1, 8192)
        cache = KERNELS.new_cache(1, spec.heads, torch.bfloat16)
        tiled = make_batch(KERNELS, [0], [0], tile_sizes={KERNELS.tile_tokens(spec.heads)})
        KERNELS.rotate_and_cache(qkv, tiled, spec, cache)
        KERNELS.attend(qkv, tiled, spec, cache)
    KERNELS.scale(x, 12.0)
    KERNELS.add_gated(x, x, activations(KERNELS, 1, 1))
    KERNELS.embed(batch, Matrix(x, 1, 768), Matrix(x, 1, 768))
    KERNELS.add_in_order(torch.stack([x, x]), x)
    KERNELS.norm(x, x, NormWeights(x.float(), x.float(), 1e-5))
    KERNELS.activate(KERNELS.linear(x, Matrix(x, 50257, 768, x)), "gelu_tanh", gated=False)


def launch_quantized():
    global phase
    phase = "other models"
    batch, order = make_batch(KERNELS, [0], [0]), torch.zeros(4096, dtype=torch.int32)
    for coding in (Coding(Code.UINT4, 32), Coding(Code.UINT8, 64), Coding(Code.FLOAT8, 4096, order)):
        weight = Matrix(order, 6144, 4096, None, order.half(), coding)
        for rows in (1, 200) if coding.code is Code.UINT4 else (1,):
            KERNELS.linear(activations(KERNELS, rows, 4096), weight)
        if coding.code is Code.UINT8:
            KERNELS.embed(batch, weight, None)


def serve_experts(num_experts, top_k, outputs, inputs, by_slot, coding=None, batch_invariant=True):
    """One stack's launches, at start-up and then at other batch sizes."""
    global phase
    kernels = backend.TritonKernels(KERNELS.device, KERNELS.dtype, batch_invariant)
    spec = RouterSpec(top_k=top_k, renormalize=True, local_experts=range(num_experts))
    data = torch.empty(1, dtype=torch.int32 if coding else kernels.dtype)
    stack = Matrix(data, outputs, inputs, scales=data.half() if coding else None, coding=coding)
    batch = make_batch(kernels, [0] * 8192, range(8192))

    def layer(tokens):
        logits = torch.empty(tokens, num_experts, dtype=kernels.dtype)
        routing = kernels.route(logits, replace(batch, positions=batch.positions[:tokens]), spec)
        x = torch.empty(tokens * top_k if by_slot else tokens, inputs, dtype=kernels.dtype)
        slots = kernels.grouped_linear(x, stack, routing, by_slot)
        return (kernels.combine(slots, routing) if by_slot else slots,)

    phase = "start-up"
    replay = kernels.record(layer, 8192)
    phase = "serving"
    for tokens in (2, 16, 17, 64, 65, 256, 257, 1024, 1025, 8191):
        replay(tokens)


def serve_mixtures():
    """Qwen3-30B-A3B's two stacks and Mixtral-8x7B's, which between them meet every tile and every code."""
    qwen = {"num_experts": 128, "top_k": 8}
    serve_experts(**qwen, outputs=2 * 768, inputs=2048, by_slot=False, batch_invariant=False)
    serve_experts(**qwen, outputs=2048, inputs=768, by_slot=True, coding=Coding(Code.UINT4, 128))
    mixtral = {"num_experts": 8, "top_k": 2}
    reordered = Coding(Code.UINT8, 64, order=torch.zeros(8, 4096, dtype=torch.int32))
    serve_experts(**mixtral, outputs=4096, inputs=14336, by_slot=True)
    serve_experts(**mixtral, outputs=2 * 14336, inputs=4096, by_slot=False, coding=reordered, batch_invariant=False)
    serve_experts(**mixtral, outputs=4096, inputs=14336, by_slot=True, coding=Coding(Code.FLOAT8, 128))


if __name__ == "__main__":
    triton.runtime.driver.set_active(StandInDriver())
    triton.JITFunction.run = compile_only
    serve_the_8b_shape()
    launch_other_shapes()
    launch_quantized()
    serve_mixtures()
