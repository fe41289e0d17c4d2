from collections import OrderedDict


class BlockPool:
    """Reference-counted KV blocks. A free block keeps its content, and can be found by hash, until it is reused."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._references: dict[int, int] = {}
        self._blank: list[int] = []  # free, with nothing worth keeping
        self._evictable: OrderedDict[int, None] = OrderedDict()  # free and cached, least recently used first
        self._touched = 0  # blocks from here up have never been used, so the worker has no memory behind them
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}
        self._changes: dict[bytes, bool] | None = None  # kept only once someone watches

    @property
    def num_free(self) -> int:
        return self.size - len(self._references)

    def references(self, block: int) -> int:
        return self._references.get(block, 0)

    def find(self, content_hash: bytes) -> int | None:
        return self._block_by_hash.get(content_hash)

    def watch(self) -> dict[bytes, bool]:
        """Every hash that can be found now. `take_changes` goes on from here."""
        self._changes = self._changes or {}
        return dict.fromkeys(self._block_by_hash, True)

    def take_changes(self) -> dict[bytes, bool]:
        """For each hash that came or went, whether it can be found."""
        if not self._changes:
            return {}
        changes, self._changes = self._changes, {}
        return changes

    def allocate(self) -> int:
        if self._blank:
            block = self._blank.pop()
        elif self._touched < self.size:
            block = self._touched
            self._touched += 1
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._block_by_hash[evicted := self._hash_by_block.pop(block)]
            if self._changes is not None:
                self._changes[evicted] = False
        self._references[block] = 1
        return block

    def share(self, block: int) -> None:
        self._evictable.pop(block, None)
        self._references[block] = self.references(block) + 1

    def publish(self, block: int, content_hash: bytes) -> None:
        """Make a full block findable. If a twin already is, this one stays private."""
        if self._block_by_hash.setdefault(content_hash, block) == block:
            self._hash_by_block[block] = content_hash
            if self._changes is not None:
                self._changes[content_hash] = True

    def release(self, block: int) -> None:
        self._references[block] -= 1
        if self._references[block]:
            return
        del self._references[block]
        if block in self._hash_by_block:
            self._evictable[block] = None
        else:
            self._blank.append(block)
