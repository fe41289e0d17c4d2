from torch import Tensor

from octavo_worker.kernels.interface import Batch, HeadNorms, Heads, Kernels, KVCache


class Attention:
    cache: KVCache  # given once the pool's size is known

    def __init__(self, kernels: Kernels, heads: Heads, rotary: Tensor | None, norms: HeadNorms | None) -> None:
        self.heads = heads
        self._kernels, self._rotary, self._norms = kernels, rotary, norms

    def __call__(self, qkv: Tensor, batch: Batch) -> Tensor:
        self._kernels.rotate_and_cache(qkv, batch, self.heads, self._rotary, self.cache, self._norms)
        return self._kernels.attend(qkv, batch, self.heads, self.cache)
