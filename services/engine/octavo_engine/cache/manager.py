import math
from collections.abc import Container, Iterable
from typing import NamedTuple

from octavo_engine.cache.block_pool import BlockPool
from octavo_engine.cache.groups import CacheGroup, FullGroup, WindowGroup
from octavo_engine.cache.snapshots import StateGroup, snapshot_positions
from octavo_engine.cache.tiers import Tiers
from octavo_engine.request import BlockTable, Request
from octavo_proto.block_hashes import HASH_BYTES, extend_hashes, snapshot_hash
from octavo_proto.steps import Capacity, Step

# For each group, the blocks that were appended to a request's table.
Added = list[list[int]]

# What one chunk of a prompt may borrow from the pool. More would flush what other conversations left there.
_MOST_BORROWED = 0.25
# For one admission. What was fetched may be evicted again before its request has its turn.
_MOST_FETCHES = 3


class _Hit(NamedTuple):
    num_blocks: int  # that the request can skip
    num_shared: int  # that the first group alone could skip, and so that some earlier request began with
    tables: list[BlockTable]
    snapshot: list[int]  # the blocks of the state there
    needed: int = 0  # free blocks, to admit its request


class KVCacheManager:
    """Gives each request a table of blocks for each group, from one pool, sharing the blocks of a common prefix."""

    def __init__(self, capacity: Capacity, prefix_caching: bool, on_disk: Iterable[bytes] = ()) -> None:
        self.pool = BlockPool(capacity.num_blocks * len(capacity.groups))
        self.block_size = capacity.block_size
        self._capacity = capacity
        self._state = StateGroup(self.pool, capacity)
        self._groups: list[CacheGroup] = [
            (WindowGroup if spec.window else FullGroup)(self.pool, index, spec, self.block_size)
            for index, spec in enumerate(capacity.groups)
        ]
        if capacity.state_blocks:
            self._groups.append(self._state)
        self._prefix_caching = prefix_caching
        self._offloads = prefix_caching and capacity.host_blocks > 0
        self.tiers = Tiers(self.pool, capacity, on_disk if self._offloads else ())
        if self._offloads:
            self.pool.on_eviction = self.tiers.save
        # The last request that did not fit is offered again in every step. Looking up its prefix costs in proportion
        # to its length, so that is put off until more blocks are free than when it was refused.
        self._refused: Request | None = None
        self._free_at_refusal = 0

    def watch(self) -> dict[bytes, bool]:
        return self._for_routing([*self.pool.watch(), *self.tiers.keys()])

    def take_changes(self) -> dict[bytes, bool]:
        return self._for_routing(self.pool.take_changes())

    def fits(self, request: Request) -> bool:
        return self._hit_if_it_fits(request) is not None

    def must_wait_for_tiers(self, request: Request) -> bool:
        """Fetch what lower tiers have of a request that is about to be admitted. If so, they will hand it back."""
        if not self._offloads or request.num_fetches >= _MOST_FETCHES:
            return False
        if (hit := self._hit_if_it_fits(request)) is None:
            return False
        request.num_fetches += 1
        count, _ = self._resumable(request, cached=self.tiers)
        keys = [key for group in self._groups for key in group.keys(request.block_hashes, count)]
        return not self.tiers.fetch(request, keys, room=hit.needed)

    def admit(self, request: Request) -> int | None:
        """Give a request its first blocks, and return how many of its tokens are cached; None if it does not fit."""
        hit = self._hit_if_it_fits(request)
        if hit is None:
            return None
        cached = hit.num_blocks * self.block_size
        for table in hit.tables:
            for block in table.held:
                self.pool.share(block)
        self._state.restore(request, position=cached, blocks=hit.snapshot)
        request.tables = hit.tables
        request.num_fetches = 0
        request.published_blocks = hit.num_blocks
        request.snapshot_positions = snapshot_positions(
            self._capacity, request.prompt_length, cached=hit.num_blocks, shared=hit.num_shared
        )
        self._append(request, self._missing(request, computed=cached, length=len(request.tokens)))
        return cached

    def grow(self, request: Request, length: int) -> Added | None:
        """Secure the blocks that a request of `length` tokens needs to go on; None if too few are free."""
        self._trim(request)
        missing = self._missing(request, computed=request.computed, length=length)
        return self._append(request, missing) if sum(missing) <= self.pool.num_free else None

    def stretch(self, request: Request, length: int) -> Added:
        """Bring `request.room` as near to `length` as the free blocks allow."""
        rooms = [group.room(table) for group, table in zip(self._groups, request.tables, strict=True)]
        spare = min(self.pool.num_free, int(self.pool.size * _MOST_BORROWED))
        reach = min(length, request.room + spare // sum(room < length for room in rooms) * self.block_size)
        return self._append(request, [max(math.ceil((reach - room) / self.block_size), 0) for room in rooms])

    def schedule(self, request: Request, count: int) -> None:
        """The step that is being planned computes the last `count` of the request's computed tokens."""
        self.publish(request)
        if self._prefix_caching:
            self._state.take(request, start=request.computed - count, end=request.computed)

    def seal(self, step: Step, requests: list[Request]) -> None:
        """The step is planned, so what only it reads is free for the next. `requests` may have moved by a chunk."""
        self._state.seal(step)
        for request in requests:
            if request.is_running:
                self._trim(request)

    def publish(self, request: Request) -> None:
        """Offer the request's newly filled blocks to others.

        A block is offered as soon as it is scheduled: steps run in order, and a step writes all its keys before it
        reads any. A block that waits for a token still being sampled has no hash yet.
        """
        if not self._prefix_caching:
            request.publish_at = request.max_length + 1  # never
            return
        # The last token of an output is sampled but never computed, so it has no keys.
        num_filled = min(request.computed, len(request.tokens), max(request.max_length - 1, request.prompt_length))
        num_full_blocks = num_filled // self.block_size
        if request.published_blocks < num_full_blocks:
            hashes = self._hashes(request)
            for group, table in zip(self._groups, request.tables, strict=True):
                group.publish(table, hashes, filled=range(request.published_blocks, num_full_blocks))
            request.published_blocks = num_full_blocks
        request.publish_at = (num_full_blocks + 1) * self.block_size

    def free(self, request: Request) -> None:
        """Tail first, and what each snapshot needs along with the blocks there. So a prefix is evicted by degrees."""
        for count in sorted([0, *request.snapshot_positions.within(0, request.published_blocks)], reverse=True):
            for table in reversed(request.tables):
                while len(table.blocks) > max(count, table.first):
                    self.pool.release(table.blocks.pop())
            for group in self._groups if count else ():
                group.refresh(request.block_hashes, count)
        request.tables = []
        request.room = 0

    def _trim(self, request: Request) -> None:
        """Free the blocks that no later step will read. The step that is being planned must not read them either."""
        # A token in flight may be postponed, and then the last known one is computed again.
        position = min(request.computed, len(request.tokens) - 1)
        for group, table in zip(self._groups, request.tables, strict=True):
            first = group.first_block(position)
            if first <= table.first:
                continue
            snapshots = request.snapshot_positions.within(table.first, position // self.block_size)
            likely = [range(group.first_block(count * self.block_size), count) for count in snapshots]
            for index in range(table.first, first):
                self.pool.release(table.blocks[index], is_likely_reused=any(index in each for each in likely))
            table.first = first

    def _for_routing(self, keys: Iterable[bytes]) -> dict[bytes, bool]:
        """The first group's keys show a prefix, and the last group's where it can be resumed."""
        routed = {}
        for key in keys:
            is_held = key in self.tiers
            if len(key) == HASH_BYTES:
                routed[key] = is_held
            elif key[HASH_BYTES:] == self._groups[-1].tag:
                routed[snapshot_hash(key[:HASH_BYTES])] = is_held
        return routed

    def _missing(self, request: Request, computed: int, length: int) -> list[int]:
        return [
            max(group.secured(computed, length) - len(table.blocks), 0)
            for group, table in zip(self._groups, request.tables, strict=True)
        ]

    def _append(self, request: Request, counts: list[int]) -> Added:
        added = [[self.pool.allocate() for _ in range(count)] for count in counts]
        for table, blocks in zip(request.tables, added, strict=True):
            table.blocks += blocks
        request.room = min(group.room(table) for group, table in zip(self._groups, request.tables, strict=True))
        return added

    def _hit_if_it_fits(self, request: Request) -> _Hit | None:
        """It fits if there are blocks for the most that it holds at once before its next token."""
        num_free = self.pool.num_free - self.tiers.promised_blocks
        if request is self._refused and num_free <= self._free_at_refusal:
            return None
        hit = self._cached_prefix(request)
        if hit.snapshot and self._state.is_being_taken(request.block_hashes[hit.num_blocks - 1]):
            return None  # waiting one step costs less than computing the same tokens again
        needed = sum(not self.pool.references(block) for block in hit.snapshot)
        for group, table in zip(self._groups, hit.tables, strict=True):
            needed += group.peak(table, length=len(request.tokens))
            needed -= sum(self.pool.references(block) > 0 for block in table.held)  # sharing a free one uses it up
        if needed > num_free:
            self._refused = request
            self._free_at_refusal = num_free
            return None
        self._refused = None
        return hit._replace(needed=needed)

    def _cached_prefix(self, request: Request) -> _Hit:
        if not self._prefix_caching:
            return _Hit(num_blocks=0, num_shared=0, tables=[BlockTable() for _ in self._groups], snapshot=[])
        count, num_shared = self._resumable(request, cached=self.pool)
        hashes = request.block_hashes
        return _Hit(
            num_blocks=count,
            num_shared=num_shared,
            tables=[group.cached(hashes, count) for group in self._groups],
            snapshot=list(map(self.pool.find, self._state.keys(hashes, count))),
        )

    def _resumable(self, request: Request, cached: Container[bytes]) -> tuple[int, int]:
        """The blocks that the request could skip with these keys, and those that the first group alone could."""
        hashes = self._hashes(request)
        num_shared = self._groups[0].resumable(hashes, request.num_skippable_tokens // self.block_size, cached)
        # Lower the limit until every group can resume there.
        limit = num_shared
        index = 0
        num_agreeing = 1
        while num_agreeing < len(self._groups):
            index = (index + 1) % len(self._groups)
            lowered = self._groups[index].resumable(hashes, limit, cached)
            num_agreeing = num_agreeing + 1 if lowered == limit else 1
            limit = lowered
        return limit, num_shared

    def _hashes(self, request: Request) -> list[bytes]:
        """One for each block whose tokens are all known."""
        hashes = request.block_hashes
        num_known = len(request.tokens) // self.block_size
        if num_known > len(hashes):
            extend_hashes(hashes, num_known, request.tokens, self.block_size, request.cache_salt, request.marks)
        return hashes
