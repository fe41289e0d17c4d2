"""Cache groups: layers that share a block table. A group's kind decides which blocks a request must hold."""

import math
from collections.abc import Container
from typing import Protocol

from octavo_engine.cache.block_pool import BlockPool
from octavo_engine.request import BlockTable
from octavo_proto.steps import CacheSpec


class CacheGroup(Protocol):
    tag: bytes  # follows a block's hash, in the key of what a start after that block cannot do without

    def resumable(self, hashes: list[bytes], limit: int, cached: Container[bytes]) -> int:
        """The most blocks of tokens, up to `limit`, after which a request could start from the `cached` keys."""

    def keys(self, hashes: list[bytes], count: int) -> list[bytes]:
        """Of the blocks that a start after `count` blocks of tokens needs."""

    def cached(self, hashes: list[bytes], count: int) -> BlockTable:
        """The table that a request shares if it starts after `count` blocks, which must be resumable."""

    def peak(self, table: BlockTable, length: int) -> int:
        """The most blocks that a request which starts with this table holds at once, on its way to `length`."""

    def secured(self, computed: int, length: int) -> int:
        """The entries that a table must have before a request of `length` tokens takes part in a step."""

    def room(self, table: BlockTable) -> int:
        """The tokens that a table reaches."""

    def first_block(self, position: int) -> int:
        """The first entry that a token at `position` reads."""
        return 0

    def publish(self, table: BlockTable, hashes: list[bytes], filled: range) -> None:
        """Offer some newly filled blocks to other requests."""
        return

    def refresh(self, hashes: list[bytes], count: int) -> None:
        """Count as just used what a start after `count` blocks needs, and the request itself no longer holds."""
        return


class FullGroup(CacheGroup):
    """Keeps every token. A prompt gets all its blocks at once, so that none is started which cannot be finished."""

    def __init__(self, pool: BlockPool, index: int, spec: CacheSpec, block_size: int) -> None:
        self._pool = pool
        self.tag = bytes([index]) if index else b""  # the first group's keys are plain hashes, which gateways route by
        self._spec = spec
        self._block_size = block_size

    def resumable(self, hashes: list[bytes], limit: int, cached: Container[bytes]) -> int:
        return next((index for index in range(limit) if hashes[index] + self.tag not in cached), limit)

    def keys(self, hashes: list[bytes], count: int) -> list[bytes]:
        return [block_hash + self.tag for block_hash in hashes[self.first_block(count * self._block_size) : count]]

    def cached(self, hashes: list[bytes], count: int) -> BlockTable:
        first = self.first_block(count * self._block_size)
        found = list(map(self._pool.find, self.keys(hashes, count)))
        return BlockTable(blocks=[0] * first + found, first=first)

    def peak(self, table: BlockTable, length: int) -> int:
        return min(self._spec.most_blocks(length, self._block_size), math.ceil(length / self._block_size) - table.first)

    def secured(self, computed: int, length: int) -> int:
        return math.ceil(length / self._block_size)

    def room(self, table: BlockTable) -> int:
        return len(table.blocks) * self._block_size

    def publish(self, table: BlockTable, hashes: list[bytes], filled: range) -> None:
        for index in range(max(filled.start, table.first), filled.stop):
            self._pool.publish(table.blocks[index], hashes[index] + self.tag)


class WindowGroup(FullGroup):
    """Keeps the spans that a window reaches. A prompt gets its blocks chunk by chunk."""

    def resumable(self, hashes: list[bytes], limit: int, cached: Container[bytes]) -> int:
        first = self.first_block(limit * self._block_size)
        index = limit
        while index > first:
            index -= 1
            if hashes[index] + self.tag not in cached:
                limit = index
                first = self.first_block(limit * self._block_size)
        return limit

    def secured(self, computed: int, length: int) -> int:
        return super().secured(computed, min(length, computed + self._spec.span))

    def first_block(self, position: int) -> int:
        oldest = max(position + 1 - self._spec.window, 0)
        return (oldest - oldest % self._spec.span) // self._block_size

    def refresh(self, hashes: list[bytes], count: int) -> None:
        for index in reversed(range(self.first_block(count * self._block_size), count)):
            self._pool.refresh(hashes[index] + self.tag)
