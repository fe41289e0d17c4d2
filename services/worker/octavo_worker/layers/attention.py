from dataclasses import dataclass

import torch
from torch import Tensor

from octavo_worker.kernels.interface import AttentionSpec, Batch, Heads, Kernels, KVCache
from octavo_worker.layers.linear import Linear


class PagedCache:
    """One layer's keys and values."""

    pages: KVCache  # allocated once the pool's size is known

    def __init__(self, kernels: Kernels, heads: Heads) -> None:
        self._kernels = kernels
        self._heads = heads
        self.tile_tokens = kernels.tile_tokens(heads)

    def page_bytes(self, dtype: torch.dtype) -> int:
        return self._kernels.page_bytes(self._heads, dtype)

    def allocate(self, num_pages: int, dtype: torch.dtype) -> None:
        self.pages = self._kernels.new_cache(num_pages, self._heads, dtype)


@dataclass
class Attention:
    kernels: Kernels
    spec: AttentionSpec
    qkv: Linear
    out: Linear
    cache: PagedCache

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        qkv = self.qkv(x)
        self.kernels.rotate_and_cache(qkv, batch, self.spec, self.cache.pages)
        return self.out(self.kernels.attend(qkv, batch, self.spec, self.cache.pages))
