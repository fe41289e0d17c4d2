"""Responses that take a while, and stop their work when the client hangs up."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, aclosing, suppress
from typing import Any
from urllib.parse import quote

from fastapi import Response
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from octavo_api.http.errors import EXPECTED
from octavo_api.http.json_pieces import encode, encode_in_pieces

log = logging.getLogger("octavo_api.requests")

DIRECT_SEND = "octavo.send"  # the scope's key for the server's own `send`, past the middleware that wraps it
_MAX_BUFFERED_BYTES = 1 << 20
_MAX_JOINED_BYTES = 1 << 16
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}
KEEP_ALIVE = b": keep-alive\n\n"
# A stream's headers wait this long for its first event. Go's reverse proxy, and so traefik, can drop a reply whose
# headers come before it has noticed the end of the request's body.
_HEADER_SECONDS = 0.25
_VERDICT_SECONDS = 2  # the longest wait for an error that deserves its own status, such as a worker's on a grammar
_QUIET_SECONDS = 2.5  # between checks for silence, so that none lasts over twice as long


def json_response(content: object) -> Response:
    return Response(encode(content), media_type="application/json")


async def long_json_response(content: object, headers: Mapping[str, str] | None = None) -> Response:
    """For content of any size. A large reply is encoded as its client reads it, and so has no Content-Length."""
    pieces = encode_in_pieces(content)
    beginning = b""

    async def all_pieces() -> AsyncGenerator[bytes, None]:
        yield beginning
        async for piece in pieces:
            yield piece

    async for piece in pieces:
        beginning += piece
        if len(beginning) > _MAX_BUFFERED_BYTES:
            return _Pieces(all_pieces(), headers=headers, media_type="application/json")
    return Response(beginning, headers=headers, media_type="application/json")


class _Pieces(StreamingResponse):
    """Starlette would watch for a hang-up, which Abandonable does."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.stream_response(send)


def event(content: object) -> bytes:
    return b"data: %b\n\n" % encode(content)


def typed_events(contents: list[dict[str, Any]]) -> bytes:
    return b"".join([b"event: %b\ndata: %b\n\n" % (each["type"].encode(), encode(each)) for each in contents])


def id_header(request_id: str) -> dict[str, str]:
    return {"x-request-id": quote(request_id, safe="/:=;,+@")}


async def long_event(content: object) -> AsyncGenerator[bytes, None]:
    """`event` in pieces, for content of any size."""
    last = b"data: "
    async for piece in encode_in_pieces(content):
        if len(last) > _MAX_JOINED_BYTES:
            yield last
            last = b""
        last += piece
    yield last + b"\n\n"


class Abandonable(Response):
    """Makes and sends another response, unless the client hangs up: a failed write would show that late or never."""

    def __init__(self, make: Callable[[], Awaitable[Response]]) -> None:
        super().__init__()
        self._make = make

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def respond() -> None:
            response = await self._make()
            await response(scope, receive, send)

        async def wait_for_hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        working = asyncio.create_task(respond())
        watching = asyncio.create_task(wait_for_hang_up())
        watching.add_done_callback(lambda _: working.cancel())
        try:
            await asyncio.wait([working])
        finally:
            watching.cancel()
        if not working.cancelled():
            working.result()


class EventStream(Response):
    """A stream that is never silent for long. Until it is committed to a 200, an error gets its own status.

    The first of `chunks`, which may be empty, commits it, and so does too long a wait for that.
    """

    def __init__(
        self,
        chunks: AsyncGenerator[bytes, None],
        headers: Mapping[str, str],
        ending: Callable[[Exception | None], bytes],
        opening: Callable[[], bytes] = bytes,
    ) -> None:
        """`ending` gives the last bytes, after an error or after none. `opening` precedes slow `chunks`."""
        super().__init__()
        self._ending = ending
        self._opening = opening
        all_headers = _STREAM_HEADERS | dict(headers)
        self.raw_headers = [(name.encode(), value.encode()) for name, value in all_headers.items()]
        self._chunks = chunks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        wire = _Wire(scope, send, headers=self.raw_headers)
        async with aclosing(self._chunks) as chunks, AsyncExitStack() as cleanup:
            cleanup.callback(asyncio.create_task(self._fill_silences(wire)).cancel)
            ending = self._ending(None)
            try:
                async for chunk in chunks:
                    wire.committed.set()
                    if chunk:
                        await wire.write(chunk)
            except Exception as error:
                if not wire.committed.is_set():
                    raise
                if not isinstance(error, EXPECTED):
                    log.exception("a stream failed")
                ending = self._ending(error)  # too late for a status, so it becomes the last event
                if not wire.is_between_events:
                    ending = b"\n\n" + ending
            await wire.write(ending, more=False)

    async def _fill_silences(self, wire: "_Wire") -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_VERDICT_SECONDS):
                await wire.committed.wait()
        wire.committed.set()
        await asyncio.sleep(_HEADER_SECONDS)
        if not wire.num_writes:
            await wire.write(self._opening())
        while True:
            num_writes = wire.num_writes
            await asyncio.sleep(_QUIET_SECONDS)
            if wire.num_writes == num_writes and wire.is_between_events:
                await wire.write(KEEP_ALIVE)


class _Wire:
    """Sends a stream's headers before its first bytes, and the writes of two tasks in their order."""

    def __init__(self, scope: Scope, send: Send, headers: list[tuple[bytes, bytes]]) -> None:
        self.committed = asyncio.Event()
        self.num_writes = 0
        self.is_between_events = True  # a long event is written in pieces
        self._send = send
        self._send_chunk: Send = scope.get(DIRECT_SEND, send)  # middleware looks only at a reply's start and end
        self._headers = headers
        self._lock = asyncio.Lock()

    async def write(self, body: bytes, more: bool = True) -> None:
        is_first = not self.num_writes
        self.num_writes += 1
        self.is_between_events = more and (not body or body.endswith(b"\n\n"))
        async with self._lock:
            if is_first:
                await self._send({"type": "http.response.start", "status": 200, "headers": self._headers})
            if body or not more:
                send = self._send_chunk if more else self._send
                await send({"type": "http.response.body", "body": body, "more_body": more})
