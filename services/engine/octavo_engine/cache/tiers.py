"""Tiers behind the pool: evicted blocks go to host memory and on to a disk, and come back by their keys.

The scheduler only plans the copies. Steps run in order, so a copy to or from host memory needs no answer. The disk
takes its time, so a host slot that it writes from, or a block that it reads into, is held until the worker says so.
What comes back is an ordinary cached block: no request holds it, and losing it means only computing it again.
"""

import itertools
from collections import OrderedDict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from octavo_engine.cache.block_pool import BlockPool
from octavo_engine.request import Request
from octavo_proto.steps import Capacity, Copy, Step


@dataclass
class _Fetch:
    keys: deque[bytes]  # yet to be asked for
    room: int  # the free blocks that its request will need
    awaited: set[bytes] = field(default_factory=set)  # from the disk


class Tiers:
    def __init__(self, pool: BlockPool, capacity: Capacity, on_disk: Iterable[bytes]) -> None:
        self._pool = pool
        self._capacity = capacity
        self._host_slots: OrderedDict[bytes, int] = OrderedDict()  # least recently used first
        self._on_disk = OrderedDict.fromkeys(on_disk)  # a mirror of the worker's, which drops the oldest
        self._ids = itertools.count(1)
        self._under_way: dict[int, Copy] = {}  # by id
        self._writing: set[bytes] = set()
        self._reading: set[bytes] = set()
        self._fetches: dict[Request, _Fetch] = {}
        # Of the step that is being planned:
        self._copies: list[Copy] = []
        self._quota = capacity.fetched_blocks

    def __contains__(self, key: object) -> bool:
        """In any tier, the pool included."""
        return key in self._pool or key in self._host_slots or key in self._on_disk

    @property
    def num_fetching(self) -> int:
        return len(self._fetches)

    @property
    def promised_blocks(self) -> int:
        """Admission leaves these free, or later requests would evict what earlier ones are fetching."""
        return sum(fetch.room for fetch in self._fetches.values())

    def keys(self) -> Iterable[bytes]:
        return itertools.chain(self._host_slots, self._on_disk)

    def save(self, key: bytes, block: int) -> None:
        """For a block that the pool has just evicted."""
        if key in self._host_slots:
            self._host_slots.move_to_end(key)
        else:
            self._host_slots[key] = self._free_host_slot()
            self._copies.append(Copy("save", block=block, slot=self._host_slots[key]))
        has_backlog = len(self._writing) >= self._capacity.host_blocks // 2  # a slow disk just misses some
        if self._capacity.disk_blocks and not has_backlog and key not in self._writing:
            self._writing.add(key)
            self._start(Copy("write", slot=self._host_slots[key], key=key))

    def fetch(self, request: Request, keys: list[bytes], room: int) -> bool:
        """Begin to bring these into the pool. True if they are there already for the step that is being planned."""
        for key in reversed(keys):  # so that making room for one does not cost another
            self._pool.refresh(key)
            if key in self._host_slots:
                self._host_slots.move_to_end(key)
        fetch = _Fetch(deque(key for key in keys if key not in self._pool), room=room)
        if self._advance(fetch):
            return True
        self._fetches[request] = fetch
        return False

    def take_fetched(self) -> list[Request]:
        """Go on with the fetches, and return the requests whose wait is over."""
        shortest_first = sorted(self._fetches.items(), key=lambda item: len(item[1].keys))
        ended = [request for request, fetch in shortest_first if self._advance(fetch)]
        for request in ended:
            del self._fetches[request]
        return ended

    def abandon(self, request: Request) -> None:
        self._fetches.pop(request, None)

    def seal(self, step: Step) -> bool:
        """Whether the step is needed even if it computes nothing."""
        step.copies = self._copies
        self._copies = []
        self._quota = self._capacity.fetched_blocks
        return bool(step.copies or self._under_way)

    def update(self, copied: Mapping[int, bool]) -> None:
        for copy_id, succeeded in copied.items():
            copy = self._under_way.pop(copy_id)
            if copy.kind == "write":
                self._end_write(copy.key, succeeded)
            else:
                self._end_read(copy.key, copy.block, succeeded)

    def _free_host_slot(self) -> int:
        if len(self._host_slots) < self._capacity.host_blocks:
            return len(self._host_slots)
        oldest = next(key for key in self._host_slots if key not in self._writing)
        self._pool.note_change(oldest)
        return self._host_slots.pop(oldest)

    def _start(self, copy: Copy) -> None:
        copy.id = next(self._ids)
        self._under_way[copy.id] = copy
        self._copies.append(copy)

    def _advance(self, fetch: _Fetch) -> bool:
        """Whether it has ended."""
        while fetch.keys and self._quota > 0:
            key = fetch.keys[0]
            if key not in self or not self._pool.num_free:  # what follows a gap is of no use
                fetch.keys.clear()
            elif self._bring(key):
                fetch.awaited.add(fetch.keys.popleft())
            else:
                break
        fetch.awaited &= self._reading
        return not (fetch.keys or fetch.awaited)

    def _bring(self, key: bytes) -> bool:
        """False if the disk has enough to do for now."""
        if key in self._pool or key in self._reading:
            return True
        if key in self._host_slots:
            self._host_slots.move_to_end(key)
        elif len(self._reading) >= self._capacity.fetched_blocks:
            return False
        self._quota -= 1
        block = self._pool.allocate()  # whose old content may take a host slot, even this key's
        if key in self._host_slots:
            self._copies.append(Copy("restore", block=block, slot=self._host_slots[key]))
            self._pool.publish(block, key)
            self._pool.release(block)
        elif key in self._on_disk:
            self._reading.add(key)
            self._start(Copy("read", block=block, key=key))
        else:
            self._pool.release(block)
        return True

    def _end_write(self, key: bytes, succeeded: bool) -> None:
        self._writing.remove(key)
        if not succeeded:
            return
        self._on_disk[key] = None
        self._on_disk.move_to_end(key)
        if len(self._on_disk) > self._capacity.disk_blocks:
            oldest, _ = self._on_disk.popitem(last=False)
            self._pool.note_change(oldest)

    def _end_read(self, key: bytes, block: int, succeeded: bool) -> None:
        self._reading.remove(key)
        if succeeded:
            self._pool.publish(block, key)
        else:
            self._on_disk.pop(key, None)
            self._pool.note_change(key)
        self._pool.release(block)
