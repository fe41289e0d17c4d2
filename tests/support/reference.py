"""The kernels in plain PyTorch, in float64."""

import torch
import torch.nn.functional as F

from octavo_worker.checkpoint.quantization.rounding import GROUP_SIZES
from octavo_worker.kernels.activations import ClampedSwiglu
from octavo_worker.kernels.interface import Code


def expanded(rounded, code):
    codes, scales, zeros, _ = rounded
    if code is Code.FLOAT8:
        return codes.view(torch.float8_e4m3fn).float() * scales
    groups = torch.arange(codes.shape[1]) // GROUP_SIZES[code]
    return (codes - zeros.float()[:, groups]) * scales.float()[:, groups]


def norm(x, scale, shift, epsilon):
    if shift is None:
        return F.rms_norm(x.double(), x.shape[1:], scale.double(), epsilon)
    return F.layer_norm(x.double(), x.shape[1:], scale.double(), shift.double(), epsilon)


def activate(x, activation, gated):
    x, factor = x.double().chunk(2, dim=1) if gated else (x.double(), 1)
    if isinstance(activation, ClampedSwiglu):
        x = x.clamp(max=activation.limit)
        up = factor.clamp(-activation.limit, activation.limit) + activation.offset
        return x * (activation.alpha * x).sigmoid() * up
    if activation == "relu2":
        return x.relu().square() * factor
    if activation == "silu":
        return F.silu(x) * factor
    return F.gelu(x, approximate="none" if activation == "gelu" else "tanh") * factor


def attention(qkv, spec, cache_dtype, start=0, cache_scales=(1, 1)):
    """Causal attention of one sequence's tokens from `start` on."""
    heads = spec.heads
    length = len(qkv)
    parts = qkv.double().view(length, -1, heads.size).split([heads.query, heads.key_value, heads.key_value], dim=1)
    queries, keys, values = (part.transpose(0, 1) for part in parts)
    if spec.rotary is not None:
        cos, sin = spec.rotary[:length].cpu().double().chunk(2, dim=1)
        halves = (x.chunk(2, dim=2) for x in (queries, keys))
        queries, keys = (torch.cat([a * cos - b * sin, b * cos + a * sin], dim=2) for a, b in halves)
    keys, values = ((x / by).to(cache_dtype).double() * by for x, by in zip((keys, values), cache_scales, strict=True))
    distance = torch.arange(start, length)[:, None] - torch.arange(length)
    visible = (distance >= 0) & (distance < (spec.window or length))
    queries = queries[:, start:]
    mask = torch.zeros(heads.query, *visible.shape, dtype=torch.float64).masked_fill(~visible, -torch.inf)
    if spec.sinks is not None:  # one more key, whose score is the sink and whose value is zero
        keys, values = (F.pad(x, (0, 0, 0, 1)) for x in (keys, values))
        mask = torch.cat([mask, spec.sinks.cpu().double()[:, None, None].expand(-1, len(visible), 1)], dim=2)
    attended = F.scaled_dot_product_attention(queries, keys, values, mask, scale=spec.scale, enable_gqa=True)
    return attended.transpose(0, 1).flatten(1)


def route(logits, top_k, renormalize):
    """Each token's experts, best first and the lower of two equals first, and their weights."""
    logits = logits.double()
    experts = logits.argsort(dim=1, descending=True, stable=True)[:, :top_k]
    weights = logits.gather(1, experts).softmax(1) if renormalize else logits.softmax(1).gather(1, experts)
    return experts, weights


def mixture(x, logits, spec, expert):
    """The weighted sum of `expert(index among the local experts, a token's row)` over each token's local experts."""
    experts, weights = route(logits, spec.top_k, spec.renormalize)
    rows = x.double()
    sums = torch.zeros(len(x), len(expert(0, rows[0])), dtype=torch.float64)
    for token, chosen in enumerate(experts.tolist()):
        for index, weight in zip(chosen, weights[token], strict=True):
            if index in spec.local_experts:
                sums[token] += weight * expert(spec.local_experts.index(index), rows[token])
    return sums


def next_token_distribution(logits, sampling, prompt, output):
    """vLLM's order: bias, min_tokens, penalties, temperature, min_p, top_k, top_p."""
    logits = logits.double().clone()
    for token, bias in sampling.logit_bias.items():
        logits[token] += bias
    if len(output) < sampling.min_tokens:
        logits[sampling.stop_tokens] = -torch.inf
    logits[sampling.vocab_limit or len(logits) :] = -torch.inf
    for token in {*prompt, *output}:
        logits[token] *= 1 / sampling.repetition_penalty if logits[token] > 0 else sampling.repetition_penalty
    for token in set(output):
        logits[token] -= sampling.frequency_penalty * output.count(token) + sampling.presence_penalty
    if sampling.temperature < 1e-5:
        return F.one_hot(logits.argmax(), len(logits)).double()
    probabilities = (logits / sampling.temperature).softmax(0)
    probabilities[probabilities < sampling.min_p * probabilities.max()] = 0
    if sampling.top_k:
        probabilities[logits < logits.topk(sampling.top_k).values[-1]] = 0
    ordered, order = (probabilities / probabilities.sum()).sort(descending=True)
    probabilities[order[ordered.cumsum(0) - ordered >= sampling.top_p]] = 0
    return probabilities / probabilities.sum()
