import heapq
from collections.abc import Iterator

from octavo_engine.scheduling.request import Request


class WaitingQueue:
    """Requests by precedence. Nothing here costs in proportion to the queue's length, bar the odd clean-up."""

    def __init__(self) -> None:
        self._requests: dict[int, Request] = {}
        self._heap: list[tuple[int, bool, int]] = []  # may still name requests that have left

    def __len__(self) -> int:
        return len(self._requests)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._requests.values())

    def add(self, request: Request) -> None:
        self._requests[request.id] = request
        heapq.heappush(self._heap, request.precedence())

    def first(self) -> Request:
        while (request := self._requests.get(self._heap[0][-1])) is None:
            heapq.heappop(self._heap)
        return request

    def remove(self, request: Request) -> None:
        del self._requests[request.id]
        if len(self._heap) > 2 * len(self._requests):
            self._heap = sorted(request.precedence() for request in self)
