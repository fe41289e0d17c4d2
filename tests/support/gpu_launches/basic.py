"""A whole dense model, attention and the small kernels."""

import json
from dataclasses import replace

import torch

from octavo_proto.steps import NewRequest, Sampling, Step
from octavo_runtime.errors import StartupError
from octavo_worker.kernels.interface import (
    AttentionSpec,
    Code,
    Coding,
    HeadNorms,
    Heads,
    NormWeights,
    RouterSpec,
    SigmoidScores,
    Term,
    Update,
)
from tests.support.gpu_launches.worker import TYPE, rows
from tests.support.kernels import make_batch, new_cache


def serve_the_8b_shape(worker):
    runner, _ = worker.load("llama-3.1-8b", hf_overrides={"num_hidden_layers": 2}, max_model_len=9000)
    worker.is_serving = True
    for requests, length in [(1, 1), (1, 16), (3, 1), (17, 1), (33, 3), (129, 1), (256, 2), (5, 333), (1, 8191)]:
        sampling = Sampling(temperature=1.0, top_p=0.5, logprobs=requests % 20 if requests < 99 else None)
        blocks = [[0] * (length // 64 + 1)]
        arrivals = [NewRequest(i, [1] * length, length, 0, blocks, sampling) for i in range(requests)]
        runner.launch(Step(new=arrivals, counts=dict.fromkeys(range(requests), length)))
        runner.reset()
    worker.is_serving = False


def serve_rollouts(worker):
    """With processed logprobs and routed experts."""
    flags = {"logprobs_mode": "processed_logprobs", "enable_return_routed_experts": True, "max_num_batched_tokens": 32}
    runner, _ = worker.load("toy-experts", hf_overrides={"vocab_size": 151936}, **flags)
    worker.is_serving = True
    sampling = Sampling(temperature=1.0, logprobs=3, prompt_logprobs=3, routed_experts_start=0)
    runner.launch(Step(new=[NewRequest(0, [1] * 9, 9, 0, [[0]], sampling)], counts={0: 9}))
    worker.is_serving = False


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
    "rollouts": serve_rollouts,
    "attention": launch_attention,
    "rest": launch_the_rest,
    "unfit": start_with_too_little_shared_memory,
}
