"""Latent attention in its absorbed form, for prompts and decoding alike, so that both round the same.

A token's cache is its rotary key and then its latent. Each head's matrix for keys moves onto its query, and its matrix
for values comes after the attention.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from octavo_worker.checkpoint.stored import Part, Stored, parts_by_output, rows_of
from octavo_worker.kernels.interface import AttentionSpec, Batch, Heads
from octavo_worker.layers.attention import MakeCore
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.decoder import Cache
from octavo_worker.layers.linear import Linear, RowParallelLinear, replicated_linear
from octavo_worker.layers.norm import rms_norm
from octavo_worker.layers.rotary import Rope

_MOST_HEADS_TOGETHER = 16  # that share one reading of the cache; their sums must fit a GPU's registers


class LatentAttention:
    def __init__(
        self,
        builder: LayerBuilder,
        name: str,
        *,
        num_heads: int,
        q_rank: int | None,  # None if the queries come straight from the hidden state
        kv_rank: int,
        nope_size: int,  # the dimensions of a query or a key that do not turn
        rope_size: int,
        value_size: int,
        rope: Rope | None,  # None if no dimension turns
        interleaved: bool,  # rope pairs neighbouring dimensions
        scale: float,
        bias: bool,
        epsilon: float,  # of the two inner norms
        core: MakeCore,
    ) -> None:
        hidden_size = builder.hidden_size
        ours = num_heads // builder.shard.size
        head_groups = next(n for n in range(1, ours + 1) if ours % n == 0 and ours // n <= _MOST_HEADS_TOGETHER)
        heads = Heads(query=ours, key_value=head_groups, size=rope_size + kv_rank, latent=kv_rank)
        self.kernels = builder.kernels
        spec = AttentionSpec(heads=heads, scale=scale, rotary=builder.rotary(rope, rope_size) if rope else None)

        def our_heads(part: str, inputs: int, size: int) -> list[Part]:
            return parts_by_output([Stored(f"{name}.{part}")], inputs, [num_heads], size, builder.shard)

        self.q_down = None
        if q_rank:
            self.q_down = replicated_linear(builder, Stored(f"{name}.q_a_proj", bias=bias), q_rank, hidden_size)
            self.q_norm = rms_norm(builder, f"{name}.q_a_layernorm", epsilon, size=q_rank)
        q_parts = our_heads("q_b_proj" if q_rank else "q_proj", q_rank or hidden_size, nope_size + rope_size)
        self.q_proj = Linear(builder, q_parts)

        kv_a = Stored(f"{name}.kv_a_proj_with_mqa", bias=bias)
        self.kv_down = Linear(builder, rows_of(kv_a, kv_rank + rope_size, hidden_size, spans=[(0, kv_rank)]))
        self.kv_norm = rms_norm(builder, f"{name}.kv_a_layernorm", epsilon, size=kv_rank)
        # If interleaved, the even dimensions and then the odd ones, which is how the kernels pair them.
        sources = [replace(kv_a, parity=0), replace(kv_a, parity=1)] if interleaved else [kv_a]
        first, count = kv_rank // len(sources), rope_size // len(sources)
        rope_parts = [part for each in sources for part in rows_of(each, first + count, hidden_size, [(first, count)])]
        self.k_rope = Linear(builder, rope_parts) if rope else None

        (kv_b,) = our_heads("kv_b_proj", kv_rank, nope_size + value_size)
        for_keys = partial(_absorb, num_heads=ours, nope_size=nope_size, rope_size=rope_size, interleaved=interleaved)
        self.w_uk, self.w_uv = builder.matrices.derived(
            kv_b, for_keys, lambda w: w.unflatten(0, (ours, -1))[:, nope_size:]
        )
        self.out = RowParallelLinear(builder, Stored(f"{name}.o_proj", bias=bias), count=num_heads, unit=value_size)
        self.core = core(builder, spec, name)
        self.caches: list[Cache] = [self.core.cache]

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.attend(x, self.query_input(x), batch)

    def query_input(self, x: Tensor) -> Tensor:
        return self.q_norm(self.q_down(x)) if self.q_down else x

    def attend(self, x: Tensor, query_input: Tensor, batch: Batch) -> Tensor:
        return self.out(self.kernels.linear_by_head(self.core(self._qkv(x, query_input), batch), self.w_uv))

    def _qkv(self, x: Tensor, query_input: Tensor) -> Tensor:
        q = self.kernels.linear_by_head(self.q_proj(query_input), self.w_uk)
        rotary_key = [self.k_rope(x)] if self.k_rope else []
        return self.kernels.concatenate([q, *rotary_key, self.kv_norm(self.kv_down(x))])


def _absorb(kv_b: Tensor, num_heads: int, nope_size: int, rope_size: int, interleaved: bool) -> Tensor:
    """Each head's matrix for keys. It also carries a query's rotary part to the front."""
    by_head = kv_b.unflatten(0, (num_heads, -1))
    order = [*range(0, rope_size, 2), *range(1, rope_size, 2)] if interleaved else list(range(rope_size))
    for_keys: Tensor = by_head.new_zeros(num_heads, rope_size + kv_b.shape[1], nope_size + rope_size)
    for_keys[:, :rope_size, nope_size:] = torch.eye(rope_size)[order]
    for_keys[:, rope_size:, :nope_size] = by_head[:, :nope_size].mT
    return for_keys
