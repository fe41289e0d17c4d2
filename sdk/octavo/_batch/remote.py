"""Answers a batch's lines with a running server, at the rate that it accepts."""

import asyncio
import logging
import random
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from octavo._batch.lines import Line, Reply
from octavo._client import Client, ServerError
from octavo._settings import RemoteBatchSettings

log = logging.getLogger(__name__)

_FIRST_WINDOW = 16
_PAUSE_SECONDS = 1.0  # on average, before a request is sent again; it is a gateway's Retry-After
_BAD_KEY = 401
_FULL = 429
_UNAVAILABLE = (502, 503)


class Window:
    """How many requests may be in flight. As in TCP, it doubles until the first refusal, and then grows by ones."""

    def __init__(self) -> None:
        self.size: float = _FIRST_WINDOW
        self._in_flight = 0
        self._halvings = 0
        self._has_room = asyncio.Condition()

    @asynccontextmanager
    async def place(self) -> AsyncIterator[int]:
        """Gives a mark for `halve`."""
        async with self._has_room:
            await self._has_room.wait_for(lambda: self._in_flight < int(self.size))
            self._in_flight += 1
        try:
            yield self._halvings
        finally:
            async with self._has_room:
                self._in_flight -= 1
                self._has_room.notify(max(int(self.size) - self._in_flight, 0))

    def grow(self) -> None:
        if self.size < 2 * self._in_flight + 1:  # a size that is far from being used has not been tried
            self.size += 1 / self.size if self._halvings else 1

    def halve(self, mark: int) -> None:
        """Requests that were sent together are refused together, and count once."""
        if mark == self._halvings:
            self._halvings += 1
            self.size = max(min(self.size, self._in_flight) / 2, 1)


class Feeder:
    def __init__(self, client: Client, settings: RemoteBatchSettings) -> None:
        self._client = client
        self._settings = settings
        self._window = Window()
        self._down_since: float | None = None

    async def answer(self, line: Line) -> Reply:
        body = line.body
        if self._settings.model_name and isinstance(body, dict):
            body = body | {"model": self._settings.model_name}
        while True:
            async with self._window.place() as mark:
                if reply := await self._try(line.route.path, body):
                    self._window.grow()
                    return reply
                self._window.halve(mark)
                await asyncio.sleep(_PAUSE_SECONDS * random.uniform(0.5, 1.5))  # in its place, or another would take it

    async def _try(self, path: str, body: object) -> Reply | None:
        """None if the request must be sent again."""
        try:
            status, reply = await self._client.post(path, body)
        except ServerError as error:
            self._note_outage(str(error))
            return None
        if status in _UNAVAILABLE:
            self._note_outage(f"{status} from {self._client.url}: {reply['error']['message']}")
            return None
        if status == _BAD_KEY:
            raise ServerError(f"{self._client.url} refuses the key of --api-key or OPENAI_API_KEY")
        self._down_since = None
        return None if status == _FULL else (status, reply)

    def _note_outage(self, cause: str) -> None:
        patience = self._settings.retry_timeout
        if self._down_since is None:
            self._down_since = time.monotonic()
            log.warning("%s; trying again for up to %g s", cause, patience)
        if time.monotonic() - self._down_since >= patience:
            raise ServerError(cause)
