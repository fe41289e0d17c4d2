"""LoRA slots: the worker has room for only so many adapters among its running requests."""

from octavo_engine.request import Request
from octavo_engine.scheduling.fair_queue import FairQueue


class LoraSlots:
    """A request that finds no slot is set aside, so that it holds up no other.

    Meanwhile the adapter with the least work left takes no new request, so its slot comes free however busy it is.
    Requests often end long before their limit, so a slot also closes once only latecomers keep it.
    """

    def __init__(self, count: int, waiting: FairQueue) -> None:
        self._count = count
        self._waiting = waiting
        self._running: dict[int, set[Request]] = {}  # by adapter, in the order that they got their slots
        self._aside: set[Request] = set()
        self._latecomers: set[Request] = set()  # those of the running that passed those set aside

    def first(self) -> Request | None:
        """The next waiting request that could run."""
        closed: set[int] = set()
        while (request := self._waiting.first()) and request.adapter:
            if request.adapter in self._running:
                closed = closed or self._closed()
                is_open = request.adapter not in closed
            else:
                is_open = len(self._running) < self._count
            if is_open:
                break
            self._waiting.set_aside(request)
            self._aside.add(request)
        return request

    def take(self, request: Request) -> None:
        if adapter := request.adapter:
            self._running.setdefault(adapter, set()).add(request)
            if self._aside:
                self._latecomers.add(request)

    def leave(self, request: Request) -> None:
        if adapter := request.adapter:
            self._running[adapter].remove(request)
            self._latecomers.discard(request)
            if not self._running[adapter]:
                del self._running[adapter]
                self._recall_all()

    def abandon(self, request: Request) -> None:
        if request in self._aside:  # others may have been making way for it
            self._recall_all()

    def _recall_all(self) -> None:
        self._latecomers.clear()
        while self._aside:
            self._waiting.recall(self._aside.pop())

    def _closed(self) -> set[int]:
        """The adapters that have a slot and take no new request."""
        if not self._aside:
            return set()
        overdue = {adapter for adapter, running in self._running.items() if running <= self._latecomers}
        return overdue | {min(self._running, key=self._steps_left)}

    def _steps_left(self, adapter: int) -> int:
        return max(request.max_length - len(request.tokens) for request in self._running[adapter])
