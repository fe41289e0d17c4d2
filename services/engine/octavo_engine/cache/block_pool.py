from collections import OrderedDict
from collections.abc import Callable


class BlockPool:
    """Reference-counted KV blocks. A free block keeps its content, and can be found by hash, until it is reused."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.on_eviction: Callable[[bytes, int], None] | None = None  # of content that may be asked for again
        self.now = 0.0  # the time, as the pool's owner last told it
        self.note_eviction: Callable[[float], None] | None = None  # of any content, with the time of its last use
        self._references: dict[int, int] = {}  # only for blocks that are in use
        self._blank: list[int] = []  # free, with nothing worth keeping
        self._evictable: OrderedDict[int, float] = OrderedDict()  # free and cached, with its last use, oldest first
        self._expendable: OrderedDict[int, float] = OrderedDict()  # free and cached, but unlikely to be asked for
        self._first_untouched = 0  # blocks from here up have never been used, so the worker has no memory behind them
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}
        self._changes: set[bytes] | None = None  # None until a gateway watches the cache

    @property
    def num_free(self) -> int:
        return self.size - len(self._references)

    @property
    def num_cached(self) -> int:
        """Of the free blocks, those that can still be found."""
        return len(self._evictable) + len(self._expendable)

    def references(self, block: int) -> int:
        return self._references.get(block, 0)

    def __contains__(self, content_hash: object) -> bool:
        return content_hash in self._block_by_hash

    def find(self, content_hash: bytes) -> int:
        return self._block_by_hash[content_hash]

    def watch(self) -> list[bytes]:
        """Start recording changes, and return every hash that can be found now."""
        if self._changes is None:
            self._changes = set()
        return list(self._block_by_hash)

    def note_change(self, content_hash: bytes) -> None:
        if self._changes is not None:
            self._changes.add(content_hash)

    def take_changes(self) -> set[bytes]:
        """The hashes that came or went since the last call."""
        if not self._changes:
            return set()
        changes = self._changes
        self._changes = set()
        return changes

    def allocate(self) -> int:
        """The free block that costs least to take. An untouched one costs memory, and a cached one its content."""
        if self._blank:
            block = self._blank.pop()
        elif self._first_untouched < self.size:
            block = self._first_untouched
            self._first_untouched += 1
        else:
            block = self._evict()
        self._references[block] = 1
        return block

    def share(self, block: int) -> None:
        """Take a reference to a block that `find` gave, whether it is free or in use."""
        self._evictable.pop(block, None)
        self._expendable.pop(block, None)
        self._references[block] = self.references(block) + 1

    def publish(self, block: int, content_hash: bytes) -> None:
        """Make a full block findable. If another with the same content already is, this one stays private."""
        if self._block_by_hash.setdefault(content_hash, block) == block:
            self._hash_by_block[block] = content_hash
            self.note_change(content_hash)

    def refresh(self, content_hash: bytes) -> None:
        """Count a cached block as just used, if it is there."""
        if content_hash in self:
            block = self.find(content_hash)
            self.share(block)
            self.release(block)

    def forget(self, content_hash: bytes) -> None:
        """Drop a block from the cache, if it is there. It must be free."""
        if content_hash in self:
            block = self.find(content_hash)
            self.share(block)
            self._unpublish(block)
            self.release(block)

    def release(self, block: int, is_likely_reused: bool = True) -> None:
        self._references[block] -= 1
        if self._references[block]:
            return
        del self._references[block]
        if block not in self._hash_by_block:
            self._blank.append(block)
        elif is_likely_reused:
            self._evictable[block] = self.now
        else:
            self._expendable[block] = self.now

    def _evict(self) -> int:
        is_worth_keeping = not self._expendable
        block, last_use = (self._expendable or self._evictable).popitem(last=False)
        if self.note_eviction:
            self.note_eviction(last_use)
        if is_worth_keeping and self.on_eviction:
            self.on_eviction(self._hash_by_block[block], block)
        self._unpublish(block)
        return block

    def _unpublish(self, block: int) -> None:
        content_hash = self._hash_by_block.pop(block)
        del self._block_by_hash[content_hash]
        self.note_change(content_hash)
