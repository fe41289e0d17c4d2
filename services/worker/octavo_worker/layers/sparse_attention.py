"""Sparse attention: a small indexer scores all earlier tokens, and attention reads only the best of them.

Every rank has the whole indexer, so all select the same tokens with no exchange.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from octavo_worker.checkpoint.stored import Stored
from octavo_worker.kernels.interface import AttentionSpec, Batch, NormWeights
from octavo_worker.kernels.sparse import PoolSpec, Rotation
from octavo_worker.layers.attention import Attention
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.compression import EntryCache, Pooling, refuse_cache_scales
from octavo_worker.layers.decoder import Cache, PagedCache
from octavo_worker.layers.latent_attention import LatentAttention
from octavo_worker.layers.linear import replicated_linear, scoring_linear
from octavo_worker.layers.norm import layer_norm, rms_norm

_SELECTION = "selection"  # in a batch's plans: the latest indexer's, which the layers with no indexer share


class SelectedAttention:
    """An `AttentionCore` over the tokens that the latest indexer selected."""

    def __init__(self, builder: LayerBuilder, spec: AttentionSpec, name: str) -> None:
        refuse_cache_scales(builder, name, parts="k" if spec.heads.latent else "kv")
        self.kernels = builder.kernels.sparse
        self.spec = spec
        self._cache = EntryCache(builder, width=(spec.written_keys + spec.written_values) * spec.heads.size)
        self.cache: PagedCache = self._cache
        norms = [NormWeights(scale, None, spec.norms.epsilon) for scale in spec.norms.scales] if spec.norms else [None]
        self.query_rotation = Rotation(spec.heads.size, norm=norms[0])
        self.key_rotation = Rotation(spec.heads.size, norm=norms[-1])

    def __call__(self, qkv: Tensor, batch: Batch) -> Tensor:
        heads = self.spec.heads
        queries, entry = qkv.tensor_split([heads.query * heads.size], dim=1)
        if self.spec.rotary is not None:
            angles = self.kernels.angles(batch, self.spec.rotary)
            self.kernels.rotate(queries, angles, self.query_rotation)
            self.kernels.rotate(entry[:, : heads.cached_keys * heads.size], angles, self.key_rotation)
        return self.kernels.attend(queries, batch, self.spec, self._cache.write(entry, batch), batch.plans[_SELECTION])


class Indexer:
    """Keeps a key for each `ratio` tokens, and selects the `top_k` keys that suit a token's queries best.

    The papers' positive factors on all scores are left out, since they change no order.
    """

    def __init__(self, builder: LayerBuilder, size: int, top_k: int, ratio: int = 1) -> None:
        self.kernels = builder.kernels
        self.top_k = top_k
        self.keys = EntryCache(builder, size, ratio)
        self.caches: list[Cache] = [self.keys]

    def select(self, queries: Tensor, weights: Tensor | None, keys: Tensor, batch: Batch) -> None:
        entries = self.keys.write(keys, batch)
        batch.plans[_SELECTION] = self.kernels.sparse.select(queries, weights, batch, entries, self.top_k)


class LightningIndexer(Indexer, ABC):
    """DeepSeek-V3.2's, whose queries come from attention's own latent for queries."""

    def __init__(
        self, builder: LayerBuilder, name: str, heads: int, size: int, q_rank: int, top_k: int, ratio: int = 1
    ) -> None:
        super().__init__(builder, size, top_k, ratio)
        self.q_proj = replicated_linear(builder, Stored(f"{name}.wq_b"), heads * size, q_rank)
        self.k_proj = replicated_linear(builder, Stored(f"{name}.wk"), size, builder.hidden_size)
        self.k_norm = layer_norm(builder, f"{name}.k_norm", epsilon=1e-6, size=size)
        self.weights_proj = scoring_linear(builder, Stored(f"{name}.weights_proj"), heads)

    @abstractmethod
    def encode(self, x: Tensor, queries: Tensor, keys: Tensor, batch: Batch) -> Tensor:
        """The keys to cache. It may also change the queries, in place."""

    def __call__(self, x: Tensor, query_input: Tensor, batch: Batch) -> None:
        queries = self.q_proj(query_input)
        keys = self.encode(x, queries, self.k_norm(self.k_proj(x)), batch)
        self.select(queries, self.weights_proj(x), keys, batch)


class IndexedLatentAttention:
    def __init__(self, attention: LatentAttention, indexer: LightningIndexer) -> None:
        """The attention's core is `SelectedAttention`."""
        self.attention = attention
        self.indexer = indexer
        self.caches = attention.caches + indexer.caches

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        query_input = self.attention.query_input(x)
        self.indexer(x, query_input, batch)
        return self.attention.attend(x, query_input, batch)


class PooledSparseAttention(Indexer):
    """Qwen4's mixer. An index key is the mean of `ratio` tokens' keys, at the position of the first of them."""

    def __init__(
        self,
        builder: LayerBuilder,
        name: str,  # of the indexer
        attention: Attention,  # made with `core=SelectedAttention`
        *,
        heads: int,
        size: int,
        budget: int,  # in tokens
        ratio: int,
        epsilon: float,
    ) -> None:
        super().__init__(builder, size, top_k=budget // ratio, ratio=ratio)
        assert attention.spec.rotary is not None
        self.attention = attention
        self.rotary = attention.spec.rotary
        self.qk = replicated_linear(builder, Stored(f"{name}.index_qk_proj"), (heads + 1) * size, builder.hidden_size)
        norms = (rms_norm(builder, f"{name}.{part}_layernorm", epsilon, offset=1.0, size=size) for part in "qk")
        self.query_rotation, self.key_rotation = (Rotation(size, norm=norm.weights) for norm in norms)
        self.mean = Pooling(builder, PoolSpec(torch.full((ratio, size), 1 / ratio), ratio))
        # Among an image's tokens the angles do not follow from a position, so the first token's are kept.
        only_the_first = torch.eye(ratio, 1).expand(-1, self.rotary.shape[1])
        self.first_angles = Pooling(builder, PoolSpec(only_the_first, ratio), dtype=torch.float32)
        self.caches += attention.caches + self.mean.caches + self.first_angles.caches

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        queries, key = self.qk(x).tensor_split([-self.key_rotation.size], dim=1)
        angles = self.kernels.sparse.angles(batch, self.rotary)
        keys = self.mean(key, batch)
        self.kernels.sparse.rotate(queries, angles, self.query_rotation)
        self.kernels.sparse.rotate(keys, self.first_angles(angles, batch), self.key_rotation)
        self.select(queries, None, keys, batch)
        return self.attention(x, batch)
