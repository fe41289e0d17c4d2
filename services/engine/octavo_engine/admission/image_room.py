from octavo_engine.admission.resource_cache import Key, Need, ResourceCache
from octavo_engine.request import Request
from octavo_engine.scheduling.fair_queue import FairQueue


class ImageRoom:
    """Stands before the cache of images. Requests take turns here while the worker's room for them is taken.

    The worker keeps a request's images until it ends, since a preempted request computes them again.
    """

    def __init__(self, images: ResourceCache) -> None:
        self._images = images
        self._queue = FairQueue()
        self._keys: dict[int, frozenset[Key]] = {}  # of each waiting request, by its id
        self._alike: dict[frozenset[Key], dict[int, tuple[Request, list[Need]]]] = {}  # those requests, by their keys
        self._passers: set[int] = set()  # the ids of those that went ahead of the queue

    def acquire(self, request: Request, needs: list[Need]) -> None:
        keys = frozenset(need.key for need in needs)
        if request.moved:  # on trial it keeps all others from running, so it must not wait for their room
            self._images.acquire(request, needs)
        elif all(map(self._is_held, keys)):
            if self._queue:
                self._passers.add(request.id)
            self._images.acquire(request, needs)
        else:
            self._keys[request.id] = keys
            self._alike.setdefault(keys, {})[request.id] = request, needs
            self._queue.wait(request)
            self._advance()

    def release(self, request_id: int) -> None:
        if request_id in self._keys:
            self._stop_waiting(request_id)
        self._passers.discard(request_id)
        self._images.release(request_id)
        self._advance()

    def _is_held(self, key: Key) -> bool:
        """Whether it needs no room. Passers alone do not count, or a popular image could hold its room for ever."""
        users = self._images.users(key)
        return bool(users) and next(iter(users)) not in self._passers

    def _advance(self) -> None:
        while (first := self._queue.first()) and self._has_room_for(self._keys[first.id]):
            self._queue.end_turn(first)
            for request_id in list(self._alike[self._keys[first.id]]):  # such as its call's other choices
                self._images.acquire(*self._stop_waiting(request_id))

    def _has_room_for(self, keys: frozenset[Key]) -> bool:
        in_use = self._images.size_in_use
        more = sum(key.size for key in keys if not self._images.users(key))
        return not in_use or in_use + more <= self._images.max_size

    def _stop_waiting(self, request_id: int) -> tuple[Request, list[Need]]:
        keys = self._keys.pop(request_id)
        request, needs = self._alike[keys].pop(request_id)
        if not self._alike[keys]:
            del self._alike[keys]
        self._queue.leave(request)
        return request, needs
