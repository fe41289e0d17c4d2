"""Attention with a gate on its output, and with norms that span all heads."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from octavo_worker.checkpoint.stored import Stored
from octavo_worker.kernels.interface import Batch
from octavo_worker.layers.attention import Attention, PagedCache
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.linear import Linear, parts_by_output, rows_of


@dataclass
class GatedAttention:
    attention: Attention
    gates: Linear

    @property
    def cache(self) -> PagedCache:
        return self.attention.cache

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        attended = self.attention.attend(x, batch)
        self.attention.kernels.gate(attended, self.gates(x))
        return self.attention.out(attended)


def qkv_and_gates(layers: LayerBuilder, stored: list[Stored]) -> tuple[Linear, Linear]:
    """The query projection holds each head's query and then its gate."""
    config = layers.config
    size = config.head_size
    heads = range(config.num_attention_heads)[layers.shard.of(config.num_attention_heads)]
    queries, gates = (
        rows_of(
            stored[0],
            outputs=2 * config.num_attention_heads * size,
            inputs=config.hidden_size,
            spans=[((2 * head + half) * size, size) for head in heads],
        )
        for half in range(2)
    )
    keys_and_values = parts_by_output(
        stored[1:], config.hidden_size, [config.kv_heads] * 2, unit=size, shard=layers.shard
    )
    return layers.linears.of_parts(queries + keys_and_values), layers.linears.of_parts(gates)


def with_norms_across_heads(layers: LayerBuilder, attention: Attention, name: str, epsilon: float) -> Attention:
    """The ranks add up their squares. A KV head that several of them hold counts as often in the mean."""
    config = layers.config
    kernels = layers.kernels
    heads = attention.spec.heads
    sum_over_ranks = layers.linears.sum_over_ranks
    ranks = layers.shard.size
    scales = [
        layers.vector(f"{name}.{part}_norm.weight", count * heads.size)[layers.shard.of(count, heads.size)]
        for part, count in (("q", config.num_attention_heads), ("k", config.kv_heads))
    ]
    weights = layers.norm_with(torch.cat(scales), epsilon).weights

    def normalized_qkv(x: Tensor) -> Tensor:
        qkv = attention.qkv(x)
        squares = sum_over_ranks(kernels.sum_squares(qkv, heads))
        kernels.norm_across_heads(qkv, heads, squares=squares, ranks=ranks, weights=weights)
        return qkv

    return replace(attention, qkv=normalized_qkv)
