"""The threads that compute masks. A mask cannot be interrupted, so the slow ones are kept apart from the quick."""

import heapq
import itertools
import threading
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NoReturn

from octavo_worker.readouts.guides import Guide

_QUICK_THREADS = 8  # one does the work, and the next steps in when a mask turns out to be slow
# These work only half of the time, to leave the model its cores.
_SLOW_THREADS = 3
_SLOWEST_THREADS = 1
_SLOWEST_SECONDS = 0.01  # for a mask. Sound grammars stay below it, and so do not wait behind those that do not.


@dataclass
class _Tenant:
    """Fair queuing: a call is due once the clock has moved on by the cost of its next mask."""

    calls: dict[int, list[tuple[int, int, Guide]]] = field(default_factory=dict)  # each one's guides, as a heap
    due: list[tuple[float, int, int]] = field(default_factory=list)  # a heap of the calls that have no thread
    clock: float = 0.0

    @property
    def num_threads(self) -> int:
        return len(self.calls) - len(self.due)


class MaskQueue:
    """Who gets the next mask. Tenants take turns, and within a tenant, calls get equal shares of CPU time.

    A call has one thread at most, whatever its `n`, and a tenant has `max_threads`.
    A call's oldest request goes first. So one choice runs into the budget early, which ends all its siblings.
    """

    def __init__(self, max_threads: int) -> None:
        self._max_threads = max_threads
        self._tenants: dict[str, _Tenant] = {}  # in their turns' order
        self._tickets = itertools.count()  # a preempted request may be here twice

    def put(self, guide: Guide) -> None:
        tenant = self._tenants.setdefault(guide.tenant, _Tenant())
        is_new = guide.call not in tenant.calls
        heapq.heappush(tenant.calls.setdefault(guide.call, []), (guide.request_id, next(self._tickets), guide))
        if is_new:
            self._line_up(tenant, guide.call)

    def has_work(self) -> bool:
        return any(map(self._may_go, self._tenants.values()))

    def take(self) -> Guide:
        """Only if it has work. `end_turn` must follow."""
        name = next(name for name, tenant in self._tenants.items() if self._may_go(tenant))
        tenant = self._tenants.pop(name)
        self._tenants[name] = tenant  # at the back
        tenant.clock, _, call = heapq.heappop(tenant.due)
        *_, guide = heapq.heappop(tenant.calls[call])
        return guide

    def end_turn(self, guide: Guide) -> None:
        tenant = self._tenants[guide.tenant]
        if tenant.calls[guide.call]:
            self._line_up(tenant, guide.call)
            return
        del tenant.calls[guide.call]
        if not tenant.calls:
            del self._tenants[guide.tenant]

    def _may_go(self, tenant: _Tenant) -> bool:
        return bool(tenant.due) and tenant.num_threads < self._max_threads

    def _line_up(self, tenant: _Tenant, call: int) -> None:
        *_, guide = tenant.calls[call][0]
        heapq.heappush(tenant.due, (tenant.clock + guide.usual_seconds, next(self._tickets), call))


class _Lane:
    """Some threads, and the guides that wait for one. No tenant gets them all, unless there is only one."""

    def __init__(self, lock: threading.Lock, num_threads: int) -> None:
        self.num_threads = num_threads
        self.queue = MaskQueue(max_threads=max(num_threads - 1, 1))
        self._has_work = threading.Condition(lock)

    def wake_a_thread(self) -> None:
        """Only one, since several would mostly pass the GIL around."""
        if self.queue.has_work():
            self._has_work.notify()

    def take(self) -> Guide:
        self._has_work.wait_for(self.queue.has_work)
        return self.queue.take()


class MaskThreads:
    """For one step thread to call."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._quick = _Lane(self._lock, num_threads=_QUICK_THREADS)
        self._slow = _Lane(self._lock, num_threads=_SLOW_THREADS)
        self._slowest = _Lane(self._lock, num_threads=_SLOWEST_THREADS)
        self._lanes = (self._quick, self._slow, self._slowest)
        self._has_threads = False
        self._is_model_idle = threading.Event()
        # What the step thread is waiting for. It is woken once, and not for every mask.
        self._awaited: set[Guide] = set()
        self._num_missing = 0
        self._has_enough = threading.Condition(self._lock)

    def start(self, guides: Collection[Guide]) -> None:
        """Have each guide's next mask computed, unless that has been asked for."""
        if not guides:
            return
        if not self._has_threads:
            self._has_threads = True
            for lane in self._lanes:
                for _ in range(lane.num_threads):
                    threading.Thread(target=self._serve, args=[lane], name="masks", daemon=True).start()
        with self._lock:
            for guide in guides:
                if not guide.is_started:
                    guide.is_started = True
                    self._lane_of(guide).queue.put(guide)
            self._wake_threads()

    def wait(self, guides: Collection[Guide], count: int, seconds: float) -> None:
        """Until `count` of the guides are settled, or the time is up."""
        with self._lock:
            self._awaited = {guide for guide in guides if not guide.is_settled}
            self._num_missing = count - (len(guides) - len(self._awaited))
            if not self._has_enough.wait_for(lambda: self._num_missing <= 0, timeout=seconds):
                self._wake_threads()  # those that are at work may be stuck
            self._awaited = set()

    def wait_idle(self, guides: Collection[Guide], count: int, seconds: float) -> None:
        """Wait when the model has nothing to do meanwhile, so that slow masks need not leave it room."""
        if sum(guide.is_settled for guide in guides) < count:
            self._is_model_idle.set()
            self.wait(guides, count=count, seconds=seconds)
            self._is_model_idle.clear()

    def _lane_of(self, guide: Guide) -> _Lane:
        if guide.usual_seconds > _SLOWEST_SECONDS:
            return self._slowest
        return self._slow if guide.is_slow else self._quick

    def _wake_threads(self) -> None:
        for lane in self._lanes:
            lane.wake_a_thread()

    def _serve(self, lane: _Lane) -> NoReturn:
        while True:
            self._take_turn(lane)  # a call of its own, so that an idle thread keeps no guide alive

    def _take_turn(self, lane: _Lane) -> None:
        with self._lock:
            guide = lane.take()
        seconds = guide.work()
        with self._lock:
            self._hand_back(guide, lane)
        if lane is not self._quick:
            self._is_model_idle.wait(timeout=seconds)
        with self._lock:
            lane.queue.end_turn(guide)

    def _hand_back(self, guide: Guide, lane: _Lane) -> None:
        if not guide.has_outcome:
            next_lane = self._lane_of(guide)
            next_lane.queue.put(guide)
            if next_lane is not lane:
                next_lane.wake_a_thread()
            return
        guide.is_settled = True
        if guide in self._awaited:
            self._num_missing -= 1
            if not self._num_missing:
                self._has_enough.notify()
