"""What the worker must load before a request can run: its grammar, then its adapter, then its images.

The order is fixed, so that no two requests each hold the room that the other waits for.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from octavo_engine.admission.resource_cache import Key, Need, ResourceCache
from octavo_engine.request import Request
from octavo_engine.scheduling.fair_queue import FairQueue
from octavo_proto.steps import GrammarSource, Load, Loaded

# The worker cannot interrupt a compilation, and a compiled grammar takes up to 200 times the memory of its text. So
# each tenant has two lanes for grammars: one for those of over so many characters, and one for the rest.
_LARGE_GRAMMAR = 16 << 10


class _ImageRoom:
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


class Needs(NamedTuple):
    grammar: list[Need]  # at most one
    adapter: list[Need]  # at most one
    images: list[Need]  # one for each of the request's


class Resources:
    def __init__(self, image_tokens: int) -> None:
        ids = itertools.count(1)  # 0 means none
        self._grammars = ResourceCache(
            ids=ids, max_loading=2, max_lane_size=4 << 20, max_spares=32, max_spare_size=2 << 20
        )
        self._adapters = ResourceCache(ids=ids, max_spares=16)
        self._images = ResourceCache(ids=ids, max_loading=1, max_size=image_tokens)
        self._image_room = _ImageRoom(self._images)
        self._caches = self._grammars, self._adapters, self._images
        self._needs: dict[int, Needs] = {}  # by request id, until it asks for its images
        self._sent_vocabularies: set[bytes] = set()

    def acquire(self, request: Request, needs: Needs, is_on_trial: bool = False) -> None:
        """`take_ready` hands the request back once all is loaded. It holds its resources until `release`."""
        self._needs[request.id] = needs
        is_large = any(need.key.size > _LARGE_GRAMMAR for need in needs.grammar)
        # A trial keeps all other requests from starting, so it must not wait for the room that they hold.
        self._grammars.acquire(request, needs.grammar, lane_name=(request.tenant, is_large, is_on_trial))

    def release(self, request_id: int) -> None:
        self._needs.pop(request_id, None)
        self._grammars.release(request_id)
        self._adapters.release(request_id)
        self._image_room.release(request_id)

    def loaded(self, answer: Loaded) -> list[int]:
        """The ids of the requests that this answer fails, which must be released."""
        (cache,) = (cache for cache in self._caches if answer.id in cache.loading)
        return cache.loaded(answer)

    def take_ready(self) -> Iterator[Request]:
        """Move each request on as far as it can go, and tell those that are through the ids of their resources."""
        for request in self._grammars.take_ready():
            (request.grammar,) = self._grammars.ids_for(request) or [0]
            self._adapters.acquire(request, self._needs[request.id].adapter)
        for request in self._adapters.take_ready():
            (request.adapter,) = self._adapters.ids_for(request) or [0]
            self._image_room.acquire(request, self._needs.pop(request.id).images)
        for request in self._images.take_ready():
            for image, image_id in zip(request.images, self._images.ids_for(request), strict=True):
                image.id = image_id
            yield request

    def take_loads(self) -> Iterator[Load]:
        """What may be sent to the worker now."""
        for cache in self._caches:
            for load in cache.take_loads():
                if isinstance(source := load.resource, GrammarSource):
                    if source.vocabulary_key in self._sent_vocabularies:
                        load.resource = replace(source, tokenizer=b"", end_tokens=[])
                    self._sent_vocabularies.add(source.vocabulary_key)
                yield load
