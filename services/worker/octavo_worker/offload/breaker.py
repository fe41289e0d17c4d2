"""A circuit breaker for a disk that hangs, so that only the first request waits for it."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)

_HUNG_SECONDS = 30  # of one call, which a busy disk's writes stay under
_PAUSE_SECONDS = 30


class Breaker:
    def __init__(self) -> None:
        self._calls: dict[int, float] = {}  # by thread: when its call began, by time.monotonic
        self._tripped_at: float | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around each call to the disk."""
        self._calls[threading.get_ident()] = time.monotonic()
        try:
            yield
        finally:
            del self._calls[threading.get_ident()]

    def trip(self) -> None:
        if self._tripped_at is None:
            self._tripped_at = time.monotonic()
            log.warning("KV offload: the disk does not answer in time, so it is set aside and tried again later")

    def allows_calls(self) -> bool:
        """After a trip, not until the pause is over and the calls that hung have returned."""
        now = time.monotonic()
        starts = self._calls.copy().values()
        if any(now - start > _HUNG_SECONDS for start in starts):
            self.trip()
        elif self._tripped_at is not None and now - self._tripped_at >= _PAUSE_SECONDS and not starts:
            self._tripped_at = None
            log.info("KV offload: trying the disk again")
        return self._tripped_at is None
