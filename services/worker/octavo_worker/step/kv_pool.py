"""The KV pool's layout: which layers form a cache group, and where each lies in a block.

All groups' blocks are of one size, so that any block can serve any group. The pool is a few tensors of equal width, the
slabs, and a page is the same row of each. A layer's keys, or its values, take some columns of one slab.
A recurrent state fills whole pages.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from octavo_proto.steps import CacheSpec
from octavo_worker.kernels.backend import Kernels
from octavo_worker.kernels.interface import SPAN, KVCache
from octavo_worker.kernels.recurrence import LINE, StateCache
from octavo_worker.layers.decoder import Cache, PagedCache, RecurrentState

_USUAL_MOST_GROUPS = 16  # each costs a block table


class _Place(NamedTuple):
    """The offsets count through all slabs, end to end."""

    cache: PagedCache
    keys: int
    values: int
    end: int


class PoolLayout:
    def __init__(self, of_layers: Sequence[Cache], dtype: torch.dtype, longest_run: int = 0) -> None:
        # A request is sure of blocks for one span ahead, so an image that cannot be cut must fit in one.
        self._span = SPAN * max(math.ceil(longest_run / SPAN), 1)
        caches = [cache for cache in of_layers if isinstance(cache, PagedCache)]
        self._states = [cache for cache in of_layers if isinstance(cache, RecurrentState)]
        self._dtype = dtype
        self._slab_width = max(map(self._size, caches))
        by_window = defaultdict(list)
        # The first group has no window, if it can. The wide caches go first, so that narrow ones share a slab.
        for cache in sorted(caches, key=lambda cache: (cache.window, -self._size(cache))):
            by_window[cache.window].append(cache)
        # The smallest kind of layers makes one group, and the others are cut to its size.
        sizes = [self._cut(alike, page_size=math.inf)[0][-1].end for alike in by_window.values()]
        slabs = math.ceil(max(min(sizes), sum(sizes) / _USUAL_MOST_GROUPS) / self._slab_width)
        self._num_slabs = max(slabs, *(1 + cache.has_values for cache in caches))
        page_size = self._num_slabs * self._slab_width
        self._groups = [group for alike in by_window.values() for group in self._cut(alike, page_size)]

    @property
    def specs(self) -> tuple[CacheSpec, ...]:
        windows = [group[0].cache.window for group in self._groups]
        return tuple(CacheSpec(window=window, span=self._span) for window in windows)

    @property
    def page_bytes(self) -> int:
        """Of a page in every group."""
        return len(self._groups) * self._num_slabs * self._slab_width * self._dtype.itemsize

    @property
    def state_pages(self) -> int:
        """Of one request's recurrent state."""
        state_bytes = sum(state.lines for state in self._states) * LINE * torch.float32.itemsize
        return math.ceil(state_bytes / (self.page_bytes // len(self._groups)))

    def allocate(self, kernels: Kernels, blocks_for_each_group: int, pages_per_block: int) -> None:
        count = blocks_for_each_group * pages_per_block * len(self._groups)
        slabs: torch.Tensor = kernels.new_pages(self._num_slabs * count, self._slab_width, self._dtype).unflatten(
            0, (-1, count)
        )
        bytes_in_a_slab = pages_per_block * self._slab_width * self._dtype.itemsize
        # The same memory as [blocks, slabs, bytes]
        self.blocks = slabs.view(torch.uint8).view(self._num_slabs, -1, bytes_in_a_slab).transpose(0, 1)
        first_line = 0
        for state in self._states:
            state.place = StateCache(pool=slabs.view(torch.float32), first_line=first_line)
            first_line += state.lines

        def columns(offset: int, cache: PagedCache) -> torch.Tensor:
            slab, start = divmod(offset, self._slab_width)
            return slabs[slab][:, start : start + self._size(cache)].view(cache.dtype or slabs.dtype)

        for index, group in enumerate(self._groups):
            for cache, keys, values, _ in group:
                cache.pages = KVCache(
                    keys=columns(keys, cache),
                    values=columns(values, cache),
                    group=index,
                    pages_per_block=pages_per_block,
                    key_scale=cache.key_scale,
                    value_scale=cache.value_scale,
                )

    def _cut(self, caches: Sequence[PagedCache], page_size: float) -> list[list[_Place]]:
        groups: list[list[_Place]] = []
        for cache in caches:
            if groups and (place := self._place(cache, after=groups[-1][-1].end)).end <= page_size:
                groups[-1].append(place)
            else:
                groups.append([self._place(cache, after=0)])
        return groups

    def _size(self, cache: PagedCache) -> int:
        """Of its page, in numbers of the pool's type."""
        return cache.page_size * (cache.dtype or self._dtype).itemsize // self._dtype.itemsize

    def _place(self, cache: PagedCache, after: int) -> _Place:
        size = self._size(cache)

        def within_a_slab(offset: int) -> int:
            left = -offset % self._slab_width
            return offset if size <= left else offset + left

        keys = within_a_slab(after)
        values = within_a_slab(keys + size) if cache.has_values else keys
        return _Place(cache, keys, values, end=values + size)
