"""The threads that compute masks. A mask cannot be interrupted, so the slow ones are kept apart from the quick."""

import heapq
import itertools
import threading
from collections.abc import Collection
from typing import NoReturn

from octavo_worker.readouts.guides import Guide

_QUICK_THREADS = 8  # one does the work, and the next steps in when a mask turns out to be slow
_SLOW_THREADS = 2  # each works half of the time, so together they take at most one core from the model


class _Lane:
    """Guides that wait for a thread. Grammars take turns, and each has one thread at most, whatever its `n`.

    A grammar's oldest request goes first. So one choice runs into the budget early, which ends all its siblings.
    """

    def __init__(self, lock: threading.Lock) -> None:
        self._has_work = threading.Condition(lock)
        self._waiting: dict[int, list[tuple[int, int, Guide]]] = {}  # a heap for each grammar, in their turns' order
        self._busy: set[int] = set()  # grammars
        self._tickets = itertools.count()  # a preempted request may be here twice

    def put(self, guide: Guide) -> None:
        heapq.heappush(self._waiting.setdefault(guide.grammar, []), (guide.request_id, next(self._tickets), guide))

    def wake_a_thread(self) -> None:
        """Only one, since several would mostly pass the GIL around."""
        if self._next_grammar() is not None:
            self._has_work.notify()

    def take(self) -> Guide:
        while (grammar := self._next_grammar()) is None:
            self._has_work.wait()
        self._busy.add(grammar)
        *_, guide = heapq.heappop(self._waiting[grammar])
        return guide

    def end_turn(self, grammar: int) -> None:
        self._busy.remove(grammar)
        if others := self._waiting.pop(grammar):
            self._waiting[grammar] = others  # at the back

    def _next_grammar(self) -> int | None:
        return next((grammar for grammar in self._waiting if grammar not in self._busy), None)


class MaskThreads:
    """For one step thread to call."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._quick = _Lane(self._lock)
        self._slow = _Lane(self._lock)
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
            for lane in [self._quick] * _QUICK_THREADS + [self._slow] * _SLOW_THREADS:
                threading.Thread(target=self._serve, args=[lane], name="masks", daemon=True).start()
        with self._lock:
            for guide in guides:
                if not guide.is_started:
                    guide.is_started = True
                    self._lane_of(guide).put(guide)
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
        """As `wait`, when the model has nothing to do meanwhile, so that slow masks need not leave it room."""
        if sum(guide.is_settled for guide in guides) < count:
            self._is_model_idle.set()
            self.wait(guides, count=count, seconds=seconds)
            self._is_model_idle.clear()

    def _lane_of(self, guide: Guide) -> _Lane:
        return self._slow if guide.is_slow else self._quick

    def _wake_threads(self) -> None:
        self._quick.wake_a_thread()
        self._slow.wake_a_thread()

    def _serve(self, lane: _Lane) -> NoReturn:
        while True:
            with self._lock:
                guide = lane.take()
            seconds = guide.work()
            with self._lock:
                self._hand_back(guide, lane)
            if lane is self._slow:
                self._is_model_idle.wait(timeout=seconds)
            with self._lock:
                lane.end_turn(guide.grammar)

    def _hand_back(self, guide: Guide, lane: _Lane) -> None:
        if not guide.has_outcome:
            next_lane = self._lane_of(guide)
            next_lane.put(guide)
            if next_lane is not lane:
                next_lane.wake_a_thread()
            return
        guide.is_settled = True
        if guide in self._awaited:
            self._num_missing -= 1
            if not self._num_missing:
                self._has_enough.notify()
