from dataclasses import dataclass, field

from torch import Tensor

from octavo_worker.kernels.interface import AttentionSpec, Batch, Kernels, KVCache
from octavo_worker.layers.linear import Linear


@dataclass(eq=False)
class PagedCache:
    """One layer's keys and values, as the KV pool needs to know them."""

    page_size: int
    window: int
    tile_tokens: int
    key_scale: float
    value_scale: float
    has_values: bool = True  # or else they are within the keys
    pages: KVCache = field(init=False)  # given once the pool's size is known


@dataclass
class Attention:
    kernels: Kernels
    spec: AttentionSpec
    qkv: Linear
    out: Linear
    cache: PagedCache

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.out(self.attend(x, batch))

    def attend(self, x: Tensor, batch: Batch) -> Tensor:
        qkv = self.qkv(x)
        self.kernels.rotate_and_cache(qkv, batch, self.spec, self.cache.pages)
        return self.kernels.attend(qkv, batch, self.spec, self.cache.pages)
