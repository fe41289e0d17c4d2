import heapq
from collections.abc import Iterator

from octavo_engine.scheduling.request import Precedence, Request


class WaitingQueue:
    """Requests by precedence. Nothing here costs in proportion to the queue's length, bar the odd clean-up."""

    def __init__(self) -> None:
        self._requests: dict[int, Request] = {}
        # A heap cannot drop an entry from its middle cheaply, so this may still name requests that have left.
        self._heap: list[Precedence] = []

    def __len__(self) -> int:
        return len(self._requests)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._requests.values())

    def add(self, request: Request) -> None:
        self._requests[request.id] = request
        heapq.heappush(self._heap, request.precedence())

    def first(self) -> Request:
        while True:
            _, _, request_id = self._heap[0]
            if request_id in self._requests:
                return self._requests[request_id]
            heapq.heappop(self._heap)

    def remove(self, request: Request) -> None:
        del self._requests[request.id]
        is_mostly_stale = len(self._heap) > 2 * len(self._requests)
        if is_mostly_stale:
            self._heap = sorted(waiting.precedence() for waiting in self)  # a sorted list is a heap
