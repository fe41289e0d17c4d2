"""Bounds on what a connection does before its bytes are a request. uvicorn's parser has none."""

import asyncio
import logging
import select
from http import HTTPStatus
from typing import Any

from starlette.exceptions import HTTPException
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from octavo_api.http.errors import error_response
from octavo_api.http.gate import HttpMetrics
from octavo_api.loop_budget import has_budget, yield_if_busy

log = logging.getLogger("octavo_api.requests")

MAX_HEAD_BYTES = 64 << 10
HEAD_SECONDS = 30.0
MAX_PIPELINED = 128
_SLICE_BYTES = 8 << 10  # parsed at once; as tiny requests or chunks, these take some milliseconds
_WATCH_SECONDS = 0.25
_PEER_CLOSED = getattr(select, "POLLRDHUP", select.POLLHUP)  # the first is only on Linux


class BoundedConnection(HttpToolsProtocol):
    def __init__(self, metrics: HttpMetrics, head_seconds: float = HEAD_SECONDS, **options: Any) -> None:
        super().__init__(**options)
        self._metrics = metrics
        self._head_seconds = head_seconds
        self._unparsed = bytearray()
        self._deferred_parse: asyncio.Task[None] | None = None
        self._head_bytes = 0  # since the parser last gave anything, so a body's trailers count too
        self._is_in_head = False
        self._deadline: asyncio.TimerHandle | None = None
        self._unanswered: list[RequestResponseCycle] = []
        self._is_watching = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # uvicorn would close an idle connection only after its first request.
        self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.timeout_keep_alive_handler)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for cycle in self._unanswered:  # uvicorn tells only the last of pipelined requests, and the first one runs
            cycle.disconnected = not cycle.response_complete
            cycle.message_event.set()
        self._unanswered = []
        self._note_progress()
        if self._deferred_parse:
            self._deferred_parse.cancel()

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._unparsed += data
        if self._deferred_parse:
            self.flow.pause_reading()
        else:
            self._parse()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._is_in_head = True

    def on_headers_complete(self) -> None:
        self._is_in_head = False
        self._note_progress()
        super().on_headers_complete()
        self._unanswered = [cycle for cycle in (*self._unanswered, self.cycle) if cycle and not cycle.response_complete]
        if self.pipeline and not self._is_watching:
            self._is_watching = True
            self.loop.call_later(_WATCH_SECONDS, self._watch_for_hang_up)

    def on_body(self, body: bytes) -> None:
        self._note_progress()
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._note_progress()
        super().on_message_complete()

    def _watch_for_hang_up(self) -> None:
        """While requests are pipelined, nothing is read, and so the end of the input would go unnoticed."""
        self._is_watching = bool(self.pipeline) and not self.transport.is_closing()
        if not self._is_watching:
            return
        poller = select.poll()
        poller.register(self.transport.get_extra_info("socket").fileno(), _PEER_CLOSED)
        if poller.poll(0):
            self.transport.close()
        else:
            self.loop.call_later(_WATCH_SECONDS, self._watch_for_hang_up)

    def _note_progress(self) -> None:
        self._head_bytes = 0
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None

    def _parse(self) -> None:
        while self._unparsed and not self.transport.is_closing():
            if not has_budget():
                self.flow.pause_reading()
                self._deferred_parse = self.loop.create_task(self._parse_later())
                return
            data = bytes(self._unparsed[:_SLICE_BYTES])
            del self._unparsed[:_SLICE_BYTES]
            self._head_bytes += len(data)
            super().data_received(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                self._refuse(431, f"the request line and headers take more than {MAX_HEAD_BYTES} bytes")
            elif len(self.pipeline) > MAX_PIPELINED:
                self._refuse(429, f"more than {MAX_PIPELINED} requests are pipelined on one connection")
            elif (self._is_in_head or self._head_bytes) and not self._deadline:
                self._deadline = self.loop.call_later(self._head_seconds, self._time_out)

    async def _parse_later(self) -> None:
        await yield_if_busy(size=len(self._unparsed))
        self._deferred_parse = None
        if not self.transport.is_closing():
            self.flow.resume_reading()
            self._parse()

    @property
    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _time_out(self) -> None:
        if self._is_answering:  # a stray line end after a body must not cut its reply
            self._deadline = self.loop.call_later(self._head_seconds, self._time_out)
        elif not self.transport.is_closing():
            self._refuse(408, f"the request line and headers did not come within {self._head_seconds:g} s")

    def _refuse(self, status: int, cause: str) -> None:
        self._metrics.note(method="", handler=None, status=status, tenant="", seconds=0)
        log.info("closed a connection with %d: %s", status, cause, extra={"status": status})
        if not self._is_answering:
            body = bytes(error_response(HTTPException(status, cause)).body)
            lines = [
                f"HTTP/1.1 {status} {HTTPStatus(status).phrase}",
                "content-type: application/json",
                f"content-length: {len(body)}",
                "connection: close",
            ]
            self.transport.write("\r\n".join(lines).encode() + b"\r\n\r\n" + body)
        self.transport.close()
