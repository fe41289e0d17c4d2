"""Cache groups: layers that share a block table. A group's kind decides which blocks a request must hold."""

from typing import Protocol

from octavo_engine.cache.block_pool import BlockPool
from octavo_proto.steps import CacheSpec


class CacheGroup(Protocol):
    def key(self, block_hash: bytes) -> bytes:
        """What the pool finds this group's block by."""

    def first_block(self, position: int) -> int:
        """The first that a token at `position` reads."""

    def secured(self, computed: int, length: int) -> int:
        """The tokens that must have blocks before a request of `length` takes part in a step."""

    def resumable(self, hashes: list[bytes], limit: int) -> int:
        """The most blocks, up to `limit`, after which a request could start from what is cached."""


class FullGroup:
    """Keeps every token. A prompt gets all its blocks at once, so that none is started which cannot be finished."""

    def __init__(self, pool: BlockPool, tag: bytes) -> None:
        self._pool = pool
        self._tag = tag

    def key(self, block_hash: bytes) -> bytes:
        return block_hash + self._tag

    def first_block(self, position: int) -> int:
        return 0

    def secured(self, computed: int, length: int) -> int:
        return length

    def resumable(self, hashes: list[bytes], limit: int) -> int:
        missing = (index for index in range(limit) if self.key(hashes[index]) not in self._pool)
        return next(missing, limit)


class WindowGroup:
    """Keeps the spans that a window reaches. A prompt gets its blocks chunk by chunk."""

    def __init__(self, pool: BlockPool, tag: bytes, spec: CacheSpec, block_size: int) -> None:
        self._pool = pool
        self._tag = tag
        self._spec = spec
        self._block_size = block_size

    def key(self, block_hash: bytes) -> bytes:
        return block_hash + self._tag

    def first_block(self, position: int) -> int:
        oldest = max(position + 1 - self._spec.window, 0)
        return (oldest - oldest % self._spec.span) // self._block_size

    def secured(self, computed: int, length: int) -> int:
        return min(length, computed + self._spec.span)

    def resumable(self, hashes: list[bytes], limit: int) -> int:
        first = self.first_block(limit * self._block_size)
        index = limit
        while index > first:
            index -= 1
            if self.key(hashes[index]) not in self._pool:
                limit = index
                first = self.first_block(limit * self._block_size)
        return limit


def make_group(pool: BlockPool, index: int, spec: CacheSpec, block_size: int) -> CacheGroup:
    """The first group's keys are plain hashes, which gateways route by."""
    tag = bytes([index]) if index else b""
    return WindowGroup(pool, tag, spec, block_size) if spec.window else FullGroup(pool, tag)
