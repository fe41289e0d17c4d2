"""Responses that take a while, and stop their work when the client hangs up."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, aclosing, suppress
from typing import Any
from urllib.parse import quote

from fastapi import Response
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from octavo_api.dialects.openai.errors import EXPECTED
from octavo_api.http.json_pieces import encode, encode_in_turns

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


def json_response(content: object, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode(content), headers=headers, media_type="application/json")


async def long_json_response(content: object, headers: Mapping[str, str] | None = None) -> Response:
    """For content of any size. A large reply is encoded as its client reads it, and so has no Content-Length."""
    pieces = encode_in_turns(content)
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


def typed_event(content: Mapping[str, Any]) -> bytes:
    return b"event: %b\n%b" % (content["type"].encode(), event(content))


def id_header(request_id: str) -> dict[str, str]:
    return {"x-request-id": quote(request_id, safe="/:=;,+@")}


async def long_event(content: object) -> AsyncGenerator[bytes, None]:
    """`event` in pieces, for content of any size."""
    last = b"data: "
    async for piece in encode_in_turns(content):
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
    """Until the first of `chunks`, which may be empty, an error gets its own status."""

    def __init__(
        self,
        chunks: AsyncGenerator[bytes, None],
        headers: Mapping[str, str],
        ending: Callable[[Exception | None], bytes],
    ) -> None:
        """`ending` gives the last bytes, after an error or after none."""
        super().__init__()
        self._ending = ending
        all_headers = _STREAM_HEADERS | dict(headers)
        self.raw_headers = [(name.encode(), value.encode()) for name, value in all_headers.items()]
        self._chunks = chunks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_body = asyncio.Event()
        send_chunk = scope.get(DIRECT_SEND, send)  # middleware looks only at a reply's start and end

        async def send_headers() -> None:
            with suppress(TimeoutError):
                await asyncio.wait_for(has_body.wait(), timeout=_HEADER_SECONDS)
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})

        async def write(body: bytes, more: bool = True) -> None:
            has_body.set()
            await sending_headers
            await (send_chunk if more else send)({"type": "http.response.body", "body": body, "more_body": more})

        async with aclosing(self._chunks) as chunks, AsyncExitStack() as cleanup:
            first = await anext(chunks)
            sending_headers = asyncio.create_task(send_headers())
            cleanup.callback(sending_headers.cancel)
            if first:
                await write(first)
            ending = self._ending(None)
            try:
                async for chunk in chunks:
                    await write(chunk)
            except EXPECTED as error:  # too late for a status, so it becomes the last event
                ending = self._ending(error)
            await write(ending, more=False)
