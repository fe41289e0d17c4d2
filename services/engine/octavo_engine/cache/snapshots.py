"""Snapshots: what the prefix cache keeps of a window or a recurrent state. A request can resume only at one.

A state is as large as the KV of thousands of tokens, so it is copied only at a request's snapshot positions.
The kernels write a copy in passing, and read one in place of a request's own state, so no step is cut for them.
"""

import sys
from collections.abc import Container

from octavo_engine.cache.block_pool import BlockPool
from octavo_engine.cache.groups import CacheGroup
from octavo_engine.request import BlockTable, Request, SnapshotPositions
from octavo_proto.steps import Capacity, Snapshot, Step

# A later prompt may part from this one a little before its end, since chat templates rewrite the last turn.
_REWRITTEN_TOKENS = 8
# Along the way, snapshots are so far apart that they take half the memory that the keys and values between them do.
_SPACING = 2


def snapshot_positions(capacity: Capacity, prompt_length: int, cached: int, shared: int) -> SnapshotPositions:
    """For a request that began after `cached` blocks. Some earlier request began with the same `shared` ones."""
    ends = [prompt_length - _REWRITTEN_TOKENS]
    if not capacity.state_blocks:  # a window serves both ends at little cost, and a state only one
        ends.append(prompt_length)
    likeliest = {cached, shared, *(end // capacity.block_size for end in ends)}
    return SnapshotPositions(start=cached, likeliest=sorted(likeliest), interval=_interval(capacity))


def _interval(capacity: Capacity) -> int:
    windows = [group for group in capacity.groups if group.window]
    num_full = len(capacity.groups) - len(windows)
    if not num_full:  # nothing else shows a prefix to the gateways, or where two prompts part, so all of it is kept
        return max(min(group.window for group in windows) // capacity.block_size, 1)
    size = capacity.state_blocks + sum(
        each.most_blocks(capacity.max_model_len, capacity.block_size) for each in windows
    )
    return max(_SPACING * size // num_full, 1) if size else capacity.max_model_len


class StateGroup(CacheGroup):
    """A recurrent state: as many blocks at any length, all private. Only its snapshots are shared.

    With no state in the model there are none, and each call does nothing.
    """

    least_gain = 32  # tokens since the place where the request began

    def __init__(self, pool: BlockPool, capacity: Capacity) -> None:
        self._pool = pool
        self._block_size = capacity.block_size
        self._most_in_a_step = capacity.max_num_seqs
        self._parts = [index.to_bytes(4) for index in range(capacity.state_blocks)]  # each follows a hash in a key
        self.tag = bytes(4)  # the first part, which is evicted first
        # Of the step that is being planned:
        self._restores: list[Snapshot] = []
        self._taken: dict[bytes, Snapshot] = {}

    def resumable(self, hashes: list[bytes], limit: int, cached: Container[bytes]) -> int:
        return next((count for count in range(limit, 0, -1) if self._is_in(cached, hashes[count - 1])), 0)

    def keys(self, hashes: list[bytes], count: int) -> list[bytes]:
        return [hashes[count - 1] + part for part in self._parts] if count else []

    def cached(self, hashes: list[bytes], count: int) -> BlockTable:
        return BlockTable()

    def peak(self, table: BlockTable, length: int) -> int:
        return len(self._parts)

    def secured(self, computed: int, length: int) -> int:
        return len(self._parts)

    def room(self, table: BlockTable) -> int:
        return sys.maxsize

    def refresh(self, hashes: list[bytes], count: int) -> None:
        for key in self.keys(hashes, count):
            self._pool.refresh(key)

    def is_being_taken(self, block_hash: bytes) -> bool:
        """In this step, so it can be read only in the next."""
        return block_hash in self._taken

    def restore(self, request: Request, position: int, blocks: list[int]) -> None:
        for block in blocks:
            self._pool.share(block)
        if blocks:
            self._restores.append(Snapshot(request_id=request.id, position=position, blocks=blocks))

    def take(self, request: Request, start: int, end: int) -> None:
        """The snapshots that are due among the tokens from `start` to `end`, if the pool has room."""
        if not self._parts or end - start == 1:  # a stream's tokens may yet be taken back
            return
        positions = request.snapshot_positions
        for count in positions.within(start // self._block_size, end // self._block_size):
            has_room = self._pool.num_free >= len(self._parts) and len(self._taken) < self._most_in_a_step
            is_a_gain = (count - positions.start) * self._block_size >= self.least_gain
            if has_room and is_a_gain and count <= len(request.block_hashes):
                self._take(request, count)

    def seal(self, step: Step) -> None:
        """Steps run in order, so their blocks need holding only while this one is planned."""
        if not (self._restores or self._taken):
            return
        step.restores = self._restores
        step.snapshots = list(self._taken.values())
        for snapshot in step.restores + step.snapshots:
            for block in snapshot.blocks:
                self._pool.release(block)
        self._restores = []
        self._taken = {}

    def _is_in(self, cached: Container[bytes], block_hash: bytes) -> bool:
        return all(block_hash + part in cached for part in self._parts)

    def _take(self, request: Request, count: int) -> None:
        """The state after `count` blocks of tokens."""
        block_hash = request.block_hashes[count - 1]
        if self._is_in(self._pool, block_hash):
            return
        for part in self._parts:  # what is left of one that was partly evicted
            self._pool.forget(block_hash + part)
        blocks = [self._pool.allocate() for _ in self._parts]
        for block, part in zip(blocks, self._parts, strict=True):
            self._pool.publish(block, block_hash + part)
        self._taken[block_hash] = Snapshot(request_id=request.id, position=count * self._block_size, blocks=blocks)
