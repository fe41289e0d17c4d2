import torch
from torch import Tensor

from octavo_worker.config import Rope
from octavo_worker.kernels.interface import Batch, Heads, Kernels, KVCache


def rotary_table(rope: Rope, head_size: int, length: int) -> Tensor:
    """[position, cosines then sines], in float32 throughout, as the models were trained."""
    frequencies = 1.0 / rope.rope_theta ** (torch.arange(0, head_size, 2, dtype=torch.float32) / head_size)
    angles = torch.outer(torch.arange(length, dtype=torch.float32), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


class Attention:
    cache: KVCache  # given once the pool's size is known

    def __init__(self, kernels: Kernels, heads: Heads, rotary: Tensor | None) -> None:
        self.heads = heads
        self._kernels, self._rotary = kernels, rotary

    def __call__(self, qkv: Tensor, batch: Batch) -> Tensor:
        self._kernels.rotate_and_cache(qkv, batch, self.heads, self._rotary, self.cache)
        return self._kernels.attend(qkv, batch, self.heads, self.cache)
