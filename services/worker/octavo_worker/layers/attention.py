"""Grouped-query attention over the paged KV cache. Ranks divide its heads."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from torch import Tensor

from octavo_worker.checkpoint.loader import cache_scale
from octavo_worker.checkpoint.stored import Part, StoredAttention, parts_by_output
from octavo_worker.kernels.interface import AttentionSpec, Batch, HeadNorms, Heads
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.decoder import Cache, CacheWriter, PagedCache
from octavo_worker.layers.linear import Linear, RowParallelLinear
from octavo_worker.layers.rotary import QueryGrowth, Rope


class DenseAttention:
    """From projected queries, keys and values to the heads' outputs, over all that a token may see."""

    def __init__(self, builder: LayerBuilder, spec: AttentionSpec, name: str) -> None:
        """`name` is the attention layer's, under which a checkpoint may have scales for an FP8 cache."""

        def scale(part: str) -> float:
            return cache_scale(builder.weights, name, part) if builder.fp8_cache else 1.0

        self.kernels = builder.kernels
        self.spec = spec
        self.cache = PagedCache(
            page_size=self.kernels.page_size(spec.heads),
            window=spec.window,
            tile_tokens=self.kernels.tile_tokens(spec.heads),
            key_scale=scale("k"),
            value_scale=scale("k" if spec.heads.latent else "v"),
            has_values=not spec.heads.latent,
        )

    def __call__(self, qkv: Tensor, batch: Batch) -> Tensor:
        self.kernels.rotate_and_cache(qkv, batch, self.spec, self.cache.pages)
        return self.kernels.attend(qkv, batch, self.spec, self.cache.pages)

    def write(self, kv: Tensor, batch: Batch) -> None:
        no_queries = replace(self.spec, heads=replace(self.spec.heads, query=0))
        self.kernels.rotate_and_cache(kv, batch, no_queries, self.cache.pages)


class AttentionCore(Protocol):
    """`DenseAttention`, or another way to attend."""

    cache: PagedCache

    def __call__(self, qkv: Tensor, batch: Batch) -> Tensor: ...

    def write(self, kv: Tensor, batch: Batch) -> None:
        """Only cache them. `kv` is what follows the queries in `qkv`."""


MakeCore = Callable[[LayerBuilder, AttentionSpec, str], AttentionCore]


class Attention:
    def __init__(
        self,
        builder: LayerBuilder,
        stored: StoredAttention,
        heads: Heads,  # of the whole model
        *,
        rope: Rope | None = None,
        window: int = 0,  # the keys that a token sees; 0 is all
        scale: float | None = None,  # by default, one over the square root of a head's size
        norms: HeadNorms | None = None,
        query_growth: QueryGrowth | None = None,
        sinks: str | None = None,  # the name of their tensor
        is_causal: bool = True,
        borrowed_cache: PagedCache | None = None,  # an earlier layer's; this one then projects only queries
        qkv_parts: Sequence[Part] | None = None,  # this rank's, if the stored layers hold other rows too
        core: MakeCore = DenseAttention,
    ) -> None:
        shard = builder.shard
        self.kernels = builder.kernels
        self.spec = AttentionSpec(
            heads=Heads(heads.query // shard.size, max(heads.key_value // shard.size, 1), heads.size),
            scale=1 / math.sqrt(heads.size) if scale is None else scale,
            window=window if window < builder.max_length else 0,
            rotary=builder.rotary(rope, rope.turning_size(heads.size)) if rope else None,
            query_factors=self.kernels.place(query_growth.factors(builder.max_length)) if query_growth else None,
            norms=norms,
            sinks=builder.for_our_heads(sinks, heads.query) if sinks else None,
            borrows_cache=borrowed_cache is not None,
            is_causal=is_causal,
        )
        counts = [heads.query] if borrowed_cache else [heads.query, heads.key_value, heads.key_value]
        parts = qkv_parts or parts_by_output(stored.qkv, builder.hidden_size, counts, heads.size, shard)
        self.qkv = Linear(builder, parts)
        self._kv_parts = parts[-2:]
        self.out = RowParallelLinear(builder, stored.out, count=heads.query, unit=heads.size)
        self.core = core(builder, self.spec, stored.out.name.rpartition(".")[0])
        self.cache = self.core.cache = borrowed_cache or self.core.cache
        self.caches: list[Cache] = [] if borrowed_cache else [self.cache]

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.out(self.attend(self.qkv(x), batch))

    def attend(self, qkv: Tensor, batch: Batch) -> Tensor:
        return self.core(qkv, batch)

    def cache_writer(self, builder: LayerBuilder) -> CacheWriter:
        """With a second copy of the matrices for keys and values, which are small beside that for queries."""
        kv = Linear(builder, self._kv_parts, adaptable=False)
        return lambda x, batch: self.core.write(kv(x), batch)
