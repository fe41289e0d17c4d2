"""A cache of entries, and the pooling of tokens that makes compressed ones."""

from typing import Literal

import torch
from torch import Tensor

from octavo_runtime.errors import StartupError
from octavo_worker.checkpoint.loader import cache_scale
from octavo_worker.kernels.interface import Batch
from octavo_worker.kernels.sparse import Entries, PoolSpec, entry_page_size
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.decoder import Cache, PagedCache

Ratio = Literal[1, 2, 4, 8, 16, 32, 64, 128, 256]  # the tokens of an entry; those of a block must be a multiple


def refuse_cache_scales(builder: LayerBuilder, attention: str, parts: str) -> None:
    """Entries in FP8 have a scale of 1, so numbers that need another could saturate. `parts` is "k" or "kv"."""
    for part in parts if builder.fp8_cache else "":
        if (scale := cache_scale(builder.weights, attention, part)) != 1:
            raise StartupError(
                f"{attention} has a {part}_scale of {scale:g}, and sparse attention's FP8 cache takes no scale: "
                "drop --kv-cache-dtype"
            )


class EntryCache(PagedCache):
    """It keeps a row of `width` numbers for each `ratio` tokens."""

    def __init__(
        self, builder: LayerBuilder, width: int, ratio: int = 1, window: int = 0, dtype: torch.dtype | None = None
    ) -> None:
        page_size = entry_page_size(width, ratio)
        super().__init__(page_size, window if window < builder.max_length else 0, has_values=False, dtype=dtype)
        self.kernels = builder.kernels
        self._layout = width, ratio, window

    @property
    def entries(self) -> Entries:
        return Entries(self.pages.keys, self.pages.group, *self._layout)

    def write(self, x: Tensor, batch: Batch) -> Entries:
        self.kernels.sparse.store(x, batch, self.entries)
        return self.entries


class Pooling:
    """A weighted sum over the last few tokens, which is a compressor or a short convolution.

    The earlier tokens' rows wait in a cache with a window. They are kept unrounded, whatever the KV cache's type.
    """

    def __init__(self, builder: LayerBuilder, spec: PoolSpec, dtype: torch.dtype | None = None) -> None:
        """The spec's weights are on the host. `dtype` is that of the rows, if they are not ordinary activations."""
        taps, size = spec.weights.shape
        self.kernels = builder.kernels
        self.spec = spec._replace(weights=self.kernels.place(spec.weights.contiguous()))
        width = size * spec.series * (2 if spec.is_gated else 1)
        window = (taps - 1) * spec.dilation + 1
        self.cache = EntryCache(builder, width, window=window, dtype=dtype or self.kernels.dtype)
        self.caches: list[Cache] = [self.cache]

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.kernels.sparse.pool(batch, self.cache.write(x, batch), self.spec)
