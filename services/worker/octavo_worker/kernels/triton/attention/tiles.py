"""Attention's tiles. A token's bits follow the keys in a tile, so those are the same in a step of any size."""

from typing import NamedTuple

from octavo_worker.kernels.interface import PAGE, Heads, KVCache
from octavo_worker.kernels.triton.chips import Chip
from octavo_worker.kernels.triton.launch import next_power_of_2


class Tile(NamedTuple):
    queries: int  # a row for each of its tokens' heads, padded
    keys: int  # it divides `interface.SPAN`, so that no key is read from a block that a window has freed
    warps: int
    stages: int  # A key's address is itself loaded, from the page table. With under 5, no key is fetched ahead.
    uses_tma: bool = False

    def tokens(self, heads: Heads) -> int:
        return self.queries // (heads.query // heads.key_value)


class Shape(NamedTuple):
    """A tile's sizes on a layer's heads. Kernels take it as a constant."""

    heads: int  # of queries
    groups: int  # of those heads, each with programs of its own
    group: int  # the heads in one
    size: int  # of a value
    lead: int  # the dimensions that a latent's key has before its value
    queries: int
    keys: int
    padded: int
    padded_lead: int


class TilePair(NamedTuple):
    small: Tile  # for a small step
    large: Tile


# Measured on an H100, by the padded size of a value. Smaller heads are best served by one tile in all steps.
_WIDE_HEADS = {
    256: TilePair(small=Tile(16, 32, warps=4, stages=5), large=Tile(128, 32, warps=8, stages=5)),
    512: TilePair(small=Tile(16, 32, warps=4, stages=5), large=Tile(64, 32, warps=8, stages=3)),
}
_TMA_HEAD_SIZE = 128  # at other sizes it gains little


def padded_size(size: int) -> int:
    return max(next_power_of_2(size), 16)


def shape_of(tile: Tile, heads: Heads, groups: int) -> Shape:
    size = heads.value_size
    lead = heads.size - size
    group = heads.query // groups
    return Shape(heads.query, groups, group, size, lead, tile.queries, tile.keys, padded_size(size), padded_size(lead))


def tiles_for(heads: Heads, itemsize: int, chip: Chip) -> TilePair:
    group = heads.query // heads.key_value
    size = padded_size(heads.value_size)
    if chip.is_hopper and itemsize == 2 and (measured := _WIDE_HEADS.get(size)) and group <= measured.large.queries:
        return measured if group <= measured.small.queries else measured._replace(small=measured.large)
    key_bytes = size * itemsize
    # Without asynchronous MMA the warps share a tile's queries, and more keys would spill their registers.
    tile_bytes = 16384 if chip.has_async_mma else 8192
    keys = min(max(tile_bytes // key_bytes, 16), 64)
    tile = Tile(
        queries=max(next_power_of_2(group), 64 if key_bytes <= 256 else 32 if key_bytes <= 1024 else 16),
        keys=keys,
        warps=4 if size <= 256 else 8,  # or the sums would not fit their registers
        stages=5 if keys * key_bytes <= 16384 else 3,
    )
    return TilePair(small=tile, large=tile)


def for_cache(large: Tile, heads: Heads, cache: KVCache, chip: Chip) -> Tile:
    """The same arithmetic, with the loads that suit the cache."""
    if not chip.is_hopper:
        return large
    if cache.keys.itemsize == 1:  # converting takes a stage, and each needs half the room
        return large._replace(stages=5)
    has_adjacent_keys = cache.pages_per_block * PAGE % large.keys == 0
    is_suited = heads.size == _TMA_HEAD_SIZE and not heads.latent and cache.keys.itemsize == 2
    return large._replace(uses_tma=is_suited and has_adjacent_keys)
