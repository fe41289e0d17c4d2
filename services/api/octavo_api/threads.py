"""Threads for work that would hold up the event loop, and with it every stream. Tenants share them fairly."""

import asyncio
import threading
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from functools import cache, partial
from typing import Any, Literal, NamedTuple, TypeVar

T = TypeVar("T")
Lane = Literal["texts", "long texts", "chats", "long chats", "long replies", "grammars", "large grammars", "images"]

# The name of the tenant whose request this task, or this work of `off_loop`, serves.
TENANT: ContextVar[str] = ContextVar("tenant", default="")
# On a lane's thread: set once nobody waits for the work that it runs.
_ABANDONED: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)


class _Size(NamedTuple):
    threads: int
    spare: int  # further threads, only for tenants that have nothing running


# The loop competes for the GIL with each thread that runs Python, so a tenant's long work of a kind has only one.
# Work that can take a gigabyte has no spare.
_SIZES = {
    "texts": _Size(threads=4, spare=4),
    "long texts": _Size(threads=1, spare=0),
    "chats": _Size(threads=1, spare=3),
    "long chats": _Size(threads=1, spare=2),
    "long replies": _Size(threads=1, spare=1),
    "grammars": _Size(threads=8, spare=4),
    "large grammars": _Size(threads=2, spare=1),
    "images": _Size(threads=1, spare=0),
}


class Abandoned(BaseException):
    """Ends work whose request has ended. It is no Exception, which that work would take for a fault of its input."""


class _Work(NamedTuple):
    function: Callable[[], Any]
    future: Future[Any]


class FairPool:
    """A free thread goes to the tenant with the fewest running, and among equals to the one that has waited longest."""

    def __init__(self, name: str, size: _Size) -> None:
        self._size = size
        self._executor = ThreadPoolExecutor(max_workers=size.threads + size.spare, thread_name_prefix=name)
        self._lock = threading.Lock()
        self._queues: dict[str, deque[_Work]] = {}  # by tenant, the next in turn first; none is empty
        self._running: Counter[str] = Counter()

    def submit(self, function: Callable[..., T], *arguments: object) -> Future[T]:
        """For the tenant of the current task."""
        future: Future[T] = Future()
        with self._lock:
            self._queues.setdefault(TENANT.get(), deque()).append(_Work(partial(function, *arguments), future))
            self._dispatch()
        return future

    def _dispatch(self) -> None:
        while self._queues:
            tenant = min(self._queues, key=self._running.__getitem__)
            spare = 0 if self._running[tenant] else self._size.spare
            if self._running.total() >= self._size.threads + spare:
                return
            work = self._queues[tenant].popleft()
            if not self._queues[tenant]:
                del self._queues[tenant]
            if work.future.set_running_or_notify_cancel():
                self._running[tenant] += 1
                self._executor.submit(self._run, tenant, work)

    def _run(self, tenant: str, work: _Work) -> None:
        try:
            work.future.set_result(work.function())
        except BaseException as error:
            work.future.set_exception(error)
        finally:
            del work  # an error's traceback holds this frame, and the future would hold both until a collection
            with self._lock:
                self._running[tenant] -= 1
                if tenant in self._queues:  # it has had its turn
                    self._queues[tenant] = self._queues.pop(tenant)
                self._dispatch()


@cache
def pool(lane: Lane) -> FairPool:
    return FairPool(lane, _SIZES[lane])


async def off_loop(lane: Lane, function: Callable[..., T], *arguments: object) -> T:
    """Each kind of slow work has its own threads, so that a flood of one kind delays no other.

    Cancelling this drops work that is queued, and ends work that is running at its next `check_wanted`.
    """
    abandoned = threading.Event()

    def run() -> T:
        _ABANDONED.set(abandoned)
        return function(*arguments)

    try:
        return await asyncio.wrap_future(pool(lane).submit(copy_context().run, run))
    finally:
        abandoned.set()


def check_wanted() -> None:
    """For long work to call between its pieces."""
    abandoned = _ABANDONED.get()
    if abandoned and abandoned.is_set():
        raise Abandoned
