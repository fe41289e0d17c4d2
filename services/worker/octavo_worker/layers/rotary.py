"""The rotary table. A scaling slows each frequency by some share of its factor: all, none, or a blend between."""

import math

import torch
from torch import Tensor

from octavo_worker.models.rope import LinearRope, Llama3Rope, ProportionalRope, QueryGrowth, Rope, YarnRope


def _llama3_share(rope: Llama3Rope, frequencies: Tensor) -> Tensor:
    turns = rope.original_max_position_embeddings * frequencies / (2 * math.pi)
    return ((rope.high_freq_factor - turns) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)


def _yarn_share(rope: YarnRope, head_size: int) -> Tensor:
    def pair_that_makes(turns: float) -> float:
        """In the original context."""
        return head_size / 2 * math.log(rope.original_max_position_embeddings / (2 * math.pi * turns), rope.rope_theta)

    first = pair_that_makes(rope.beta_fast)
    last = pair_that_makes(rope.beta_slow)
    if rope.truncate:
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, head_size - 1)
    return ((torch.arange(head_size // 2) - first) / (last - first or 0.001)).clamp(0, 1)


def _yarn_amplitude(rope: YarnRope) -> float:
    def amplitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(rope.factor, 1))

    if rope.attention_factor is not None:
        return rope.attention_factor
    return (
        amplitude(rope.mscale) / amplitude(rope.mscale_all_dim) if rope.mscale and rope.mscale_all_dim else amplitude(1)
    )


def rotary_table(rope: Rope, head_size: int, length: int) -> Tensor:
    """[position, cosines then sines], in float32 throughout, as the models were trained."""
    frequencies = 1.0 / rope.rope_theta ** (torch.arange(0, head_size, 2, dtype=torch.float32) / head_size)
    if isinstance(rope, LinearRope):
        frequencies = frequencies / rope.factor
    elif isinstance(rope, ProportionalRope):
        frequencies = frequencies / rope.factor
        frequencies[int(rope.partial_rotary_factor * head_size // 2) :] = 0
    elif isinstance(rope, Llama3Rope | YarnRope):
        share = _yarn_share(rope, head_size) if isinstance(rope, YarnRope) else _llama3_share(rope, frequencies)
        frequencies = frequencies / rope.factor * share + frequencies * (1 - share)
    angles = torch.outer(torch.arange(length, dtype=torch.float32), frequencies)
    table = torch.cat([angles.cos(), angles.sin()], dim=1)
    return table.mul_(_yarn_amplitude(rope)) if isinstance(rope, YarnRope) else table


def query_factors(growth: QueryGrowth, length: int) -> Tensor:
    """For each position."""
    contexts = torch.arange(length) // growth.original_max_position_embeddings
    return 1 + growth.llama_4_scaling_beta * torch.log1p(contexts)
