"""What the worker has loaded or is to load, and which requests use it. A resource's content is opaque here."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from octavo_engine.request import Request
from octavo_engine.scheduling.fair_queue import FairQueue
from octavo_proto.steps import Load, Loaded, Resource


class Key(NamedTuple):
    digest: bytes  # of the content, so that equal resources are loaded once
    size: int  # a grammar's characters, or an image's tokens


class Need(NamedTuple):
    key: Key
    source: Resource


@dataclass(eq=False)
class _Lane:
    """Requests take turns to have a resource loaded. Each lane has its own limits, so none waits for another."""

    queue: FairQueue = field(default_factory=FairQueue)  # those that had an unsent resource when last looked at
    num_loading: int = 0
    size: int = 0  # of its resources that are loading or in use


@dataclass(eq=False)
class _Entry:
    id: int
    key: Key
    unsent: Resource | None
    lane: _Lane  # of the request that had it sent, or took it from the spares
    is_loaded: bool = False
    users: dict[int, Request] = field(default_factory=dict)  # by request id, oldest first


class _Claim(NamedTuple):
    request: Request
    entries: list[_Entry]  # one for each of its needs
    lane: _Lane


@dataclass(kw_only=True)
class ResourceCache:
    """The resources of one kind. One that no request uses stays loaded as a spare, within the limits."""

    ids: Iterator[int]
    max_loading: float = math.inf  # in each lane
    max_lane_size: float = math.inf  # a lane that has reached it sends no more
    max_spares: float = math.inf
    max_spare_size: float = math.inf
    max_size: float = math.inf  # of the spares together with those in use

    def __post_init__(self) -> None:
        self.size_in_use = 0
        self.loading: dict[int, _Entry] = {}  # by id
        self._entries: dict[Key, _Entry] = {}
        self._spares: dict[Key, _Entry] = {}  # least recently used first
        self._lanes: defaultdict[Hashable, _Lane] = defaultdict(_Lane)
        self._changed_lanes: dict[_Lane, None] = {}
        # By request id
        self._claims: dict[int, _Claim] = {}
        self._ready: dict[int, Request] = {}

    def users(self, key: Key) -> Mapping[int, Request]:
        return self._entries[key].users if key in self._entries else {}

    def ids_for(self, request: Request) -> list[int]:
        """What the worker calls each of its needs."""
        return [entry.id for entry in self._claims[request.id].entries]

    def acquire(self, request: Request, needs: list[Need], lane_name: Hashable = None) -> None:
        lane = self._lanes[lane_name]
        entries = [self._use(request, need, lane) for need in needs]
        self._claims[request.id] = _Claim(request, entries, lane)
        if any(entry.unsent for entry in entries):
            lane.queue.wait(request)
            self._changed_lanes[lane] = None
        self._note_if_ready(request)

    def release(self, request_id: int) -> None:
        claim = self._claims.pop(request_id, None)
        if claim is None:
            return
        self._ready.pop(request_id, None)
        if request_id in claim.lane.queue.ids:
            claim.lane.queue.leave(claim.request)
        for entry in dict.fromkeys(claim.entries):
            del entry.users[request_id]
            if not entry.users:
                self.size_in_use -= entry.key.size
                self._retire_if_idle(entry)

    def loaded(self, answer: Loaded) -> list[int]:
        """The ids of the requests that this answer fails, which must be released."""
        entry = self.loading.pop(answer.id)
        entry.is_loaded = not answer.error
        if answer.error:
            del self._entries[entry.key]  # so that a later request tries again
        entry.lane.num_loading -= 1
        self._changed_lanes[entry.lane] = None
        self._retire_if_idle(entry)
        for request in entry.users.values():
            self._note_if_ready(request)
        return list(entry.users) if answer.error else []

    def take_ready(self) -> list[Request]:
        """The requests whose needs have all been met since the last call."""
        ready = list(self._ready.values())
        self._ready.clear()
        return ready

    def take_loads(self) -> Iterator[Load]:
        """What may be sent to the worker now."""
        for lane in self._changed_lanes:
            while lane.num_loading < self.max_loading and lane.size < self.max_lane_size:
                entry = self._next_unsent(lane)
                if not (entry and entry.unsent):
                    break
                yield Load(id=entry.id, resource=entry.unsent, forget=self._evict())
                entry.unsent = None
                entry.lane = lane
                lane.size += entry.key.size
                lane.num_loading += 1
                self.loading[entry.id] = entry
        self._changed_lanes.clear()

    def _use(self, request: Request, need: Need, lane: _Lane) -> _Entry:
        key = need.key
        if key not in self._entries:
            self._entries[key] = _Entry(id=next(self.ids), key=key, unsent=need.source, lane=lane)
        entry = self._entries[key]
        if self._spares.pop(key, None):
            entry.lane = lane
            lane.size += key.size
        if not entry.users:
            self.size_in_use += key.size
        entry.users[request.id] = request
        return entry

    def _note_if_ready(self, request: Request) -> None:
        if all(entry.is_loaded for entry in self._claims[request.id].entries):
            self._ready[request.id] = request

    def _next_unsent(self, lane: _Lane) -> _Entry | None:
        while request := lane.queue.first():
            for entry in self._claims[request.id].entries:
                if entry.unsent:
                    lane.queue.end_turn(request)
                    return entry
            lane.queue.leave(request)
        return None

    def _retire_if_idle(self, entry: _Entry) -> None:
        if entry.users or entry.id in self.loading:
            return
        if entry.unsent:
            del self._entries[entry.key]
            return
        entry.lane.size -= entry.key.size
        self._changed_lanes[entry.lane] = None
        if entry.is_loaded:
            self._spares[entry.key] = entry

    def _evict(self) -> list[int]:
        """Drop the oldest spares that there is no room for, and return their ids."""
        room = min(self.max_spare_size, self.max_size - self.size_in_use)
        size = sum(key.size for key in self._spares)
        evicted = []
        while self._spares and (size > room or len(self._spares) > self.max_spares):
            oldest = next(iter(self._spares))
            del self._spares[oldest]
            evicted.append(self._entries.pop(oldest).id)
            size -= oldest.size
        return evicted
