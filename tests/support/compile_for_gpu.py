"""Compiles what a worker would launch, for a chip that is not here: `python -m tests.support.compile_for_gpu 90 loops`.

The real runner and backend make the launches, on host tensors. A stand-in driver names the target, and each launch
stops after compiling. Prints a JSON line for each compilation. `loops` are the kernels that have a budget, `hybrids`
those of delta nets and latents, and `all` is everything that a model can launch.
"""

import json
import re
import sys
from dataclasses import replace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from octavo_proto.steps import NewRequest, Sampling, Step
from octavo_worker.kernels.activations import ClampedSwiglu
from octavo_worker.kernels.interface import (
    AttentionSpec,
    Code,
    Coding,
    HeadNorms,
    Heads,
    Matrix,
    NormWeights,
    RouterSpec,
    SigmoidScores,
)
from octavo_worker.kernels.recurrence import DeltaSpec, StateCache, StateRuns
from octavo_worker.kernels.triton import backend, fp8, graphs
from octavo_worker.kernels.triton.chips import Chip
from octavo_worker.parallel.shard import Shard
from octavo_worker.startup import devices
from octavo_worker.startup import load as startup
from octavo_worker.startup.memory_share import MemoryShare
from tests.support import loop_bounds, sass
from tests.support.in_process import load
from tests.support.kernels import activations, make_batch, new_cache

MULTIPROCESSORS = {80: 108, 89: 142, 90: 132, 100: 148, 120: 188}  # A100, L40S, H100, B200, RTX PRO 6000
CODINGS = {
    "int4 in groups of 32": Coding(Code.UINT4, 32),
    "int4 in groups of 128": Coding(Code.UINT4, 128),
    "int8": Coding(Code.UINT8, 64),
    "nvfp4": Coding(Code.FLOAT4, 16),
    "mxfp4": Coding(Code.FLOAT4, 32),
    "fp8": Coding(Code.FLOAT8, 128),
}
QWEN_EXPERTS = {"num_experts": 128, "top_k": 8}
MIXTRAL_EXPERTS = {"num_experts": 8, "top_k": 2}
CHIP = Chip(capability=int(sys.argv[1]), multiprocessors=MULTIPROCESSORS[int(sys.argv[1])])

phase = "start-up"  # what the next compilation is reported under
seen = set()


class UnlaunchedKernels(backend.TritonKernels):
    def __init__(self, batch_invariant):
        super().__init__(
            device=torch.device("cpu"),
            dtype=torch.bfloat16,
            chip=CHIP,
            batch_invariant=batch_invariant,
            make_graphs=graphs.stand_in_graphs,
        )

    def pack(self, chunks, outputs, inputs, bias):
        return Matrix(self._new(outputs, inputs), outputs, inputs)

    def _new(self, *shape, dtype=None):
        """Integers are zeros, since the host reads some of them as token ids."""
        tensor = super()._new(*shape, dtype=dtype)
        return tensor.zero_() if dtype == torch.int32 else tensor


INVARIANT = UnlaunchedKernels(batch_invariant=True)
FASTEST = UnlaunchedKernels(batch_invariant=False)


class StandInDriver:
    def get_current_target(self):
        return GPUTarget("cuda", CHIP.capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


class StandInDevice(devices.Cpu):
    step_tokens = devices.Cuda.step_tokens

    def __init__(self, kernels):
        super().__init__(MemoryShare(Shard(), folder=None), threads=1)
        self._kernels = kernels

    def kernels(self, dtype, fp8_products):
        return self._kernels


def stand_in_cublas(x, weight, bias):
    return x.new_empty(len(x), len(weight))


def compile_only(kernel, *arguments, grid, warmup, launch=triton.JITFunction.run, **options):
    compiled = launch(kernel, *arguments, grid=grid, warmup=True, **options)
    if compiled.hash not in seen:
        seen.add(compiled.hash)
        print(json.dumps({"kernel": compiled.name, "phase": phase} | facts(compiled, options)))


def facts(compiled, constants):
    found = {"shared": compiled.metadata.shared} | sass.resources(compiled.asm["cubin"])
    found["tensor_memory"] = compiled.metadata.tmem_size or 0
    found["lost_bounds"] = loop_bounds.count_lost_bounds(compiled)
    if compiled.name not in ("attend", "linear", "grouped_linear"):
        return found
    code = sass.disassemble(compiled.asm["cubin"])
    # Buffers for the loads that a loop fetches ahead, leaving out those for page numbers.
    buffers = re.findall(r"local_alloc +: \(\) -> !ttg.memdesc<(\d+)x\d+x\d+x(?:bf16|f8|i8)", compiled.asm["ttgir"])
    found["buffers"] = min(map(int, buffers), default=0)
    found["hazards"] = code.wgmma_hazards()
    found["tensor_cores"] = any(each.is_product for each in code.instructions)
    loops = code.product_loops()
    if not loops:  # ptxas unrolls a short one
        return found
    loop = min(loops, key=len)  # attention has a second, longer loop for the few keys that need a mask
    if compiled.name == "attend":
        found["instructions"] = len(loop) * 32 / constants["KEYS"]
    else:
        weights_per_thread = constants["COLUMNS"] * constants["DEPTH"] / (32 * constants["num_warps"])
        found["instructions"] = len(loop) / weights_per_thread
    return found


def unwritten_matrix(outputs, inputs, coding):
    """Its stride is a multiple of 16, as a real stack's is, so that the loads are as wide."""
    data = torch.empty(1, 16, dtype=torch.int32 if coding else torch.bfloat16)
    scales = coding and (data if coding.code is Code.FLOAT4 else data.bfloat16())
    return Matrix(data, outputs, inputs, scales=scales, coding=coding)


def attend(kernels, spec, tokens, cache_dtype=None, **cache_options):
    heads = spec.heads
    qkv = torch.empty(tokens, spec.qkv_heads * heads.size, dtype=kernels.dtype)
    cache = new_cache(kernels, 1, heads, cache_dtype or kernels.dtype, **cache_options)
    batch = make_batch(kernels, [0] * tokens, range(tokens), pages=[[0] * 512], tile_sizes={kernels.tile_tokens(heads)})
    if not spec.is_causal:
        batch = replace(batch, lookaheads=batch.rows, rotary_shifts=batch.rows)
    kernels.rotate_and_cache(qkv, batch, spec, cache)
    kernels.attend(qkv, batch, spec, cache)


def experts_layer(kernels, num_experts, top_k, stack, by_slot):
    spec = RouterSpec(top_k=top_k, renormalize=True, local_experts=range(num_experts))
    batch = make_batch(kernels, [0] * 8192, range(8192))

    def layer(tokens):
        logits = torch.empty(tokens, num_experts, dtype=kernels.dtype)
        routing = kernels.route(logits, replace(batch, positions=batch.positions[:tokens]), spec)
        x = torch.empty(tokens * top_k if by_slot else tokens, stack.inputs, dtype=kernels.dtype)
        slots = kernels.grouped_linear(x, stack, routing, by_slot)
        return (kernels.combine(slots, routing),) if by_slot else ()

    return layer


def launch_budgeted_loops():
    """With the widths of the 8B shape, and of Qwen3-30B-A3B's experts."""
    global phase
    for name, coding in CODINGS.items():
        phase = name
        FASTEST.linear(activations(FASTEST, 1, 4096), unwritten_matrix(2 * 14336, 4096, coding))
        experts_layer(FASTEST, **QWEN_EXPERTS, stack=unwritten_matrix(2 * 768, 2048, coding), by_slot=False)(1)
    spec = AttentionSpec(Heads(32, 8, 128), scale=0.1)
    for name, kernels, tokens in (("tall", FASTEST, 8192), ("short", FASTEST, 512), ("invariant", INVARIANT, 8192)):
        phase = f"{name} tile"
        attend(kernels, spec, tokens, gap=0)  # as in that model's pool, whose layers are all alike


def serve_the_8b_shape(kernels):
    """With two layers, and with weights that are never written."""
    global phase
    phase = "start-up"
    with (
        patch.object(startup, "choose_device", lambda *_: StandInDevice(kernels)),
        patch.object(startup.RandomWeights, "read", lambda _, name, *shape: torch.empty(shape, dtype=kernels.dtype)),
    ):
        flags = {"hf_overrides": {"num_hidden_layers": 2}, "max_model_len": 9000, "kv_cache_memory_bytes": "1G"}
        runner, _ = load("shape:llama-3.1-8b", **flags)
    phase = "serving"
    for requests, length in [(1, 1), (1, 16), (3, 1), (17, 1), (33, 3), (129, 1), (256, 2), (5, 333), (1, 8191)]:
        sampling = Sampling(temperature=1.0, top_p=0.5, logprobs=requests % 20 if requests < 99 else None)
        arrivals = [NewRequest(i, [1] * length, length, 0, [0] * (length // 16 + 1), sampling) for i in range(requests)]
        runner.launch(Step(new=arrivals, counts=dict.fromkeys(range(requests), length)))
        runner.reset()


def serve_layer(kernels, layer):
    """Its launches at start-up, and then at other batch sizes."""
    global phase
    phase = "start-up"
    replay = kernels.record(layer, 8192)
    phase = "serving"
    for tokens in (2, 16, 17, 64, 65, 256, 257, 513, 1024, 1025, 8191):
        replay(tokens)


def serve_quantized():
    def serve(kernels, coding):
        weight = unwritten_matrix(6144, 4096, coding)
        serve_layer(kernels, lambda tokens: (kernels.linear(torch.empty(tokens, 4096, dtype=kernels.dtype), weight),))

    serve(FASTEST, Coding(Code.UINT4, 32))
    serve(FASTEST, Coding(Code.FLOAT4, 16))
    serve(INVARIANT, Coding(Code.FLOAT8, 4096, order=torch.zeros(4096, dtype=torch.int32)))


def serve_mixtures():
    """Qwen3-30B-A3B's two stacks and Mixtral-8x7B's, which between them meet every tile and every code."""
    reordered = Coding(Code.UINT8, 64, order=torch.zeros(8, 4096, dtype=torch.int32))
    for kernels, experts, stack, by_slot in (
        (FASTEST, QWEN_EXPERTS, unwritten_matrix(2 * 768, 2048, None), False),
        (INVARIANT, QWEN_EXPERTS, unwritten_matrix(2048, 768, Coding(Code.UINT4, 128)), True),
        (INVARIANT, MIXTRAL_EXPERTS, unwritten_matrix(4096, 14336, None), True),
        (FASTEST, MIXTRAL_EXPERTS, unwritten_matrix(2 * 14336, 4096, reordered), False),
        (INVARIANT, MIXTRAL_EXPERTS, unwritten_matrix(4096, 14336, Coding(Code.FLOAT8, 128)), True),
    ):
        serve_layer(kernels, experts_layer(kernels, **experts, stack=stack, by_slot=by_slot))


def launch_other_shapes():
    global phase
    phase = "other models"
    kernels = INVARIANT
    batch = make_batch(kernels, [0], [0])
    x = activations(kernels, 1, 768)
    for spec in (
        AttentionSpec(Heads(12, 12, 64), scale=1.0),
        AttentionSpec(Heads(32, 8, 80), scale=0.1, window=4096),
        AttentionSpec(Heads(28, 4, 96), scale=0.1, norms=HeadNorms(x.float(), 1e-6)),
        AttentionSpec(Heads(8, 1, 256), scale=0.1),
        AttentionSpec(Heads(32, 16, 256), scale=1.0, window=1024, norms=HeadNorms(x.float(), 1e-6, on_values=True)),
        AttentionSpec(Heads(32, 4, 512), scale=1.0, norms=HeadNorms(x.float(), 1e-6, on_values=True)),
        AttentionSpec(Heads(8, 1, 512), scale=1.0, borrows_cache=True),
        AttentionSpec(Heads(64, 8, 64), scale=0.1, window=128, sinks=x.float()),
    ):
        attend(INVARIANT, spec, tokens=1)
        attend(FASTEST, spec, tokens=1024)
    attend(
        FASTEST, AttentionSpec(Heads(32, 16, 128), 0.1, window=1024, rotary=x.float()[:, :128], is_causal=False), 1024
    )
    kernels.activate(x, "gelu", gated=False)
    for heads in (Heads(32, 8, 128), Heads(32, 4, 512)):
        attend(FASTEST, AttentionSpec(heads, scale=0.1), 1024, cache_dtype=torch.float8_e4m3fn, value_scale=0.1)
    kernels.scale(x, 12.0)
    kernels.add(x, x, factor=0.5)
    kernels.soft_cap(x, 30.0)
    kernels.activate(x, ClampedSwiglu(alpha=1.702, limit=7.0), gated=True)
    routing = kernels.route(
        x[:, :32], batch, RouterSpec(top_k=1, renormalize=True, local_experts=range(32), scales=x.float())
    )
    kernels.add_expert_biases(x, x.float(), routing)
    kernels.add_gated(x, x, activations(kernels, 1, 1))
    kernels.embed(batch, Matrix(x, 1, 768), Matrix(x, 1, 768))
    kernels.embed(batch, unwritten_matrix(6144, 4096, Coding(Code.UINT8, 64)), None)
    kernels.embed(batch, unwritten_matrix(6144, 4096, Coding(Code.FLOAT4, 32)), None)
    kernels.linear(x, unwritten_matrix(64, 768, Coding(Code.FLOAT4, 8)))
    kernels.norm(x, x, NormWeights(x.float(), x.float(), 1e-5))
    kernels.activate(kernels.linear(x, Matrix(x, 50257, 768, x)), "gelu_tanh", gated=False)
    if CHIP.has_fp8:
        words = torch.empty(16, 6, 32, dtype=torch.int32)
        with patch.object(fp8, "scaled_mm"):
            fp8.linear(x, fp8.RowScaled(words, 16, 768, row_scales=torch.ones(1, 16)))


def launch_hybrids_and_latents():
    """With the widths of Qwen3.5-27B, DeepSeek-V3 on eight ranks, and MiniMax-M2."""
    kernels = INVARIANT
    x = activations(kernels, 1, 16 * 512)
    table = x.float()
    integers = torch.zeros(1, 5, dtype=torch.int32)
    batch = replace(make_batch(kernels, [0], [0]), states=StateRuns(pages=integers, runs=integers, stops=integers))
    spec = DeltaSpec(16, 48, 128, 128, torch.empty(4, 10240), decay_terms=table, norm_scale=table, epsilon=1e-6)
    state = StateCache(pool=torch.empty(32, 1, 8192), first_line=0)
    kernels.delta_net(activations(kernels, 1, 16384), x, batch, spec, state)
    kernels.gate(x, x)
    attend(FASTEST, AttentionSpec(Heads(24, 4, 256), scale=0.1, rotary=table[:, :64]), tokens=1)
    for each, tokens in ((INVARIANT, 1), (FASTEST, 1024)):
        attend(each, AttentionSpec(Heads(16, 1, 576, latent=512), scale=0.1, rotary=table[:, :64]), tokens)
        each.linear_by_head(activations(each, tokens, 16 * 192), Matrix(x.view(16, -1), 576, 192))
    sigmoid = SigmoidScores(biases=table, groups=8, top_groups=4)
    router = RouterSpec(top_k=8, renormalize=True, local_experts=range(256), scales=table, sigmoid=sigmoid)
    kernels.route(kernels.precise_linear(x, Matrix(x, 256, 16 * 512)), batch, router)
    heads = Heads(48, 8, 128)
    kernels.norm_across_heads(x, heads, kernels.sum_squares(x, heads), 1, NormWeights(table, None, 1e-6))


def launch_all():
    serve_the_8b_shape(INVARIANT)
    serve_the_8b_shape(FASTEST)
    serve_quantized()
    serve_mixtures()
    launch_other_shapes()
    launch_hybrids_and_latents()


if __name__ == "__main__":
    triton.runtime.driver.set_active(StandInDriver())
    triton.JITFunction.run = compile_only
    torch.nn.functional.linear = stand_in_cublas
    {"loops": launch_budgeted_loops, "hybrids": launch_hybrids_and_latents, "all": launch_all}[sys.argv[2]]()
