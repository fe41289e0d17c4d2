"""A time budget for work on the event loop whose amount a client controls, so that streams move between its pieces.

Such work runs in rounds. Once a round has spent its budget, all other such work waits for a later one, and the loop
is first left to the streams. So it makes no difference whether the work is one request's or a thousand's.
"""

import asyncio
import heapq
import time
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter
from weakref import WeakKeyDictionary

_ROUND_SECONDS = 0.02
# A token needs several passes of the loop to get from its engine to its client, so one pass would not do as a rest.
_REST_SHARE = 0.25  # of the round before it
_CALLED_A_ROUND = 128


@dataclass(eq=False)
class _Waiter:
    size: int
    called: asyncio.Event = field(default_factory=asyncio.Event)


class _Rounds:
    def __init__(self) -> None:
        self._began: float | None = None  # None from the end of a rest until the next work
        self._waiting: dict[_Waiter, None] = {}  # oldest first
        self._favours_small = False

    def has_time(self) -> bool:
        now = time.monotonic()
        if self._began is None:
            self._began = now
            asyncio.get_running_loop().call_soon(self._end_round, now)
        return now - self._began < _ROUND_SECONDS

    async def wait(self, size: int) -> None:
        waiter = _Waiter(size)
        self._waiting[waiter] = None
        try:
            while not self.has_time():
                waiter.called.clear()
                await waiter.called.wait()
        except asyncio.CancelledError:
            self.has_time()  # it may have been called to begin a round, whose end calls the others
            raise
        finally:
            del self._waiting[waiter]

    def _end_round(self, began: float) -> None:
        seconds = time.monotonic() - began
        if seconds < _ROUND_SECONDS:
            self._call_waiters()
        else:
            asyncio.get_running_loop().call_later(seconds * _REST_SHARE, self._call_waiters)

    def _call_waiters(self) -> None:
        """The smallest and the oldest alternate, so that neither large work nor small can shut out the other."""
        self._began = None
        self._favours_small = not self._favours_small
        if self._favours_small:
            called = heapq.nsmallest(_CALLED_A_ROUND, self._waiting, key=attrgetter("size"))
        else:
            called = list(islice(self._waiting, _CALLED_A_ROUND))
        for waiter in called:
            waiter.called.set()


_ROUNDS: WeakKeyDictionary[asyncio.AbstractEventLoop, _Rounds] = WeakKeyDictionary()


def _rounds() -> _Rounds:
    loop = asyncio.get_running_loop()
    if loop not in _ROUNDS:
        _ROUNDS[loop] = _Rounds()
    return _ROUNDS[loop]


def has_budget() -> bool:
    """Whether a piece of work may run now. For callbacks, which cannot wait."""
    return _rounds().has_time()


async def yield_if_busy(size: int = 0) -> None:
    """Call it before each piece of work. `size` is that of the whole work, roughly in bytes."""
    rounds = _rounds()
    if not rounds.has_time():
        await rounds.wait(size)
