"""The KV pool's layout: which layers form a cache group, and where each lies in a block.

All groups' blocks are of one size, so that any block can serve any group. The pool is a few tensors of equal width, the
slabs, and a page is the same row of each. A layer's keys, or its values, take some columns of one slab.
A recurrent state fills whole pages. Of the ways to size a page, the one in which a long request takes least is chosen.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from octavo_proto.steps import CacheSpec
from octavo_worker.kernels.backend import Kernels
from octavo_worker.kernels.interface import PAGE, SPAN, KVCache
from octavo_worker.kernels.recurrence import LINE, StateCache
from octavo_worker.layers.decoder import Cache, PagedCache, RecurrentState

_USUAL_MOST_GROUPS = 48
_LONG_REQUEST = 32768  # tokens
# The share of that request's memory which must be saved to justify:
_GROUP_COST = 0.003  # one more block table
_ONE_SLAB_COST = 0.05  # a single slab, in which a layer's pages lie far apart
_ALIGNMENT = 1024  # bytes, of that slab's width, so that no vector of a recurrent state straddles two pages


class _Place(NamedTuple):
    """The offsets count through all slabs, end to end."""

    cache: PagedCache
    keys: int
    values: int
    end: int


class _Plan(NamedTuple):
    num_slabs: int
    slab_width: int
    groups: list[list[_Place]]


class PoolLayout:
    def __init__(self, of_layers: Sequence[Cache], dtype: torch.dtype, longest_run: int = 0) -> None:
        # A request is sure of blocks for one span ahead, so an image that cannot be cut must fit in one.
        self._span = SPAN * max(math.ceil(longest_run / SPAN), 1)
        caches = [cache for cache in of_layers if isinstance(cache, PagedCache)]
        self._states = [cache for cache in of_layers if isinstance(cache, RecurrentState)]
        self._dtype = dtype
        by_window = defaultdict(list)
        # The first group has no window, if it can. The wide caches go first, so that narrow ones share a slab.
        for cache in sorted(caches, key=lambda cache: (cache.window, -self._size(cache))):
            by_window[cache.window].append(cache)
        self._num_slabs, self._slab_width, self._groups = min(self._plans(list(by_window.values())), key=self._cost)

    @property
    def specs(self) -> tuple[CacheSpec, ...]:
        return tuple(map(self._spec, self._groups))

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

    def _plans(self, kinds: list[list[PagedCache]]) -> Iterator[_Plan]:
        """A page holds one kind of caches, or an even part of it, in slabs as wide as the widest cache or in one."""
        caches = [cache for alike in kinds for cache in alike]
        widest = max(map(self._size, caches))
        for width in (widest, sys.maxsize):
            sizes = [self._cut(alike, width, page_size=sys.maxsize)[0][-1].end for alike in kinds]
            least = max(sum(sizes) / _USUAL_MOST_GROUPS, *(self._place(cache, width, after=0).end for cache in caches))
            unit = widest if width == widest else _ALIGNMENT // self._dtype.itemsize
            parts = (size / count for size in sizes for count in range(1, _USUAL_MOST_GROUPS + 1))
            for page_size in sorted({unit * math.ceil(max(part, least) / unit) for part in parts}):
                slab_width = min(width, page_size)
                groups = [group for alike in kinds for group in self._cut(alike, slab_width, page_size)]
                yield _Plan(page_size // slab_width, slab_width, groups)

    def _cost(self, plan: _Plan) -> float:
        pages = sum(self._spec(group).most_blocks(_LONG_REQUEST, PAGE) for group in plan.groups)
        is_wide = plan.slab_width > max(self._size(group[0].cache) for group in plan.groups)
        surcharge = _GROUP_COST * len(plan.groups) + _ONE_SLAB_COST * is_wide
        return pages * plan.num_slabs * plan.slab_width * (1 + surcharge)

    def _spec(self, group: list[_Place]) -> CacheSpec:
        return CacheSpec(window=group[0].cache.window, span=self._span)

    def _cut(self, caches: Sequence[PagedCache], slab_width: int, page_size: int) -> list[list[_Place]]:
        """Each cache goes to the first group that has room for it."""
        groups: list[list[_Place]] = []
        for cache in caches:
            for group in groups:
                if (place := self._place(cache, slab_width, after=group[-1].end)).end <= page_size:
                    group.append(place)
                    break
            else:
                groups.append([self._place(cache, slab_width, after=0)])
        return groups

    def _size(self, cache: PagedCache) -> int:
        """Of its page, in numbers of the pool's type."""
        return cache.page_size * (cache.dtype or self._dtype).itemsize // self._dtype.itemsize

    def _place(self, cache: PagedCache, slab_width: int, after: int) -> _Place:
        size = self._size(cache)

        def within_a_slab(offset: int) -> int:
            left = -offset % slab_width
            return offset if size <= left else offset + left

        keys = within_a_slab(after)
        values = within_a_slab(keys + size) if cache.has_values else keys
        return _Place(cache, keys, values, end=values + size)
