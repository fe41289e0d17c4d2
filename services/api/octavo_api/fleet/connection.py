"""The gRPC stream to one engine. It knows when the engine is gone, and nothing of requests."""

import asyncio
import logging
from collections import deque
from typing import NamedTuple, NoReturn, Protocol

import grpc

from octavo_api.settings import FleetSettings
from octavo_proto import HEARTBEAT_SECONDS, SECRET_METADATA_KEY, engine_pb2_grpc
from octavo_proto import engine_pb2 as pb

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.1
_SLOW_RETRY_SECONDS = 1.0  # after the same refusal twice
_METRICS_SECONDS = 2
_MESSAGE_BYTES = 1 << 20  # an engine reads a message in one go, between two steps

_Stream = grpc.aio.StreamStreamCall[pb.GatewayMessage, pb.EngineMessage]


def _channel_options(stall_timeout: float) -> list[tuple[str, int]]:
    return [
        ("grpc.max_receive_message_length", -1),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 250),
        ("grpc.http2.bdp_probe", 0),
        # A small window: if we fall behind, the engine soon merges steps, which are cheaper to pass on together.
        ("grpc.http2.lookahead_bytes", 16384),
        ("grpc.enable_http_proxy", 0),
        ("grpc.enable_retries", 0),
        ("grpc.use_local_subchannel_pool", 1),  # so that a new channel is a new connection
        # For the wait before the greeting, when there are no heartbeats.
        ("grpc.keepalive_time_ms", int(stall_timeout * 1000)),
        ("grpc.keepalive_timeout_ms", int(stall_timeout * 1000)),
        ("grpc.http2.ping_timeout_ms", int(stall_timeout * 1000)),
        ("grpc.http2.max_pings_without_data", 0),
    ]


class LinkTls(NamedTuple):
    authorities: bytes  # PEM
    server_name: str | None


class Listener(Protocol):
    def greeted(self, replica: pb.Replica, control: pb.Control) -> str | None:
        """Why this replica will not do, if it will not."""

    def received(self, message: pb.EngineMessage) -> None: ...

    def stream_ended(self) -> None:
        """With or without a greeting."""

    def disconnected(self, reason: str) -> None:
        """After `stream_ended`, if there was a greeting."""


class Connection:
    def __init__(self, address: str, settings: FleetSettings, listener: Listener, tls: LinkTls | None) -> None:
        self._tls = tls
        self._address = address
        self._listener = listener
        self._stall_timeout = settings.stall_timeout
        self._metadata = [(SECRET_METADATA_KEY, settings.link_secret.encode())] if settings.link_secret else []
        self._unsent: deque[pb.GatewayMessage] = deque()
        self._last_message_bytes = 0
        self._has_unsent = asyncio.Event()
        self._stub: engine_pb2_grpc.EngineStub | None = None  # set once greeted
        self._silent_seconds = 0.0

    @property
    def _is_greeted(self) -> bool:
        return self._stub is not None

    def next_message(self, size: int = 0) -> pb.GatewayMessage:
        """What is added to it, of about `size` bytes, goes out when the event loop next turns."""
        if not self._unsent or self._last_message_bytes + size > _MESSAGE_BYTES:
            self._unsent.append(pb.GatewayMessage())
            self._last_message_bytes = 0
        self._last_message_bytes += size
        self._has_unsent.set()
        return self._unsent[-1]

    async def metrics(self) -> str:
        """The engine's page of metrics, or nothing if it is not there."""
        if self._stub is None:
            return ""
        try:
            reply = await self._stub.Metrics(pb.MetricsRequest(), metadata=self._metadata, timeout=_METRICS_SECONDS)
        except (grpc.aio.AioRpcError, grpc.aio.UsageError):
            return ""
        except asyncio.CancelledError:  # also how a call ends when its channel is closed
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            return ""
        return str(reply.text)

    async def run(self) -> NoReturn:
        """Connect, and connect again whenever the stream ends."""
        log.info("waiting for an engine at %s", self._address)
        last_reason = None
        while True:
            async with self._channel() as channel:
                try:
                    reason = await self._converse(engine_pb2_grpc.EngineStub(channel))
                finally:
                    was_greeted = self._is_greeted
                    self._stub = None
                    self._unsent.clear()
                    self._listener.stream_ended()
                is_news = was_greeted or reason != last_reason
                if is_news:
                    log.warning("no engine at %s: %s", self._address, reason)
                if was_greeted:
                    self._listener.disconnected(reason)
            await asyncio.sleep(_RETRY_SECONDS if is_news else _SLOW_RETRY_SECONDS)
            last_reason = reason

    def _channel(self) -> grpc.aio.Channel:
        options: list[tuple[str, object]] = [*_channel_options(self._stall_timeout)]
        if self._tls is None:
            return grpc.aio.insecure_channel(self._address, options)
        if self._tls.server_name:
            options.append(("grpc.ssl_target_name_override", self._tls.server_name))
        return grpc.aio.secure_channel(self._address, grpc.ssl_channel_credentials(self._tls.authorities), options)

    async def _converse(self, stub: engine_pb2_grpc.EngineStub) -> str:
        """Returns why the stream ended."""
        # Waiting would hide why a handshake fails.
        stream = stub.Generate(metadata=self._metadata, wait_for_ready=self._tls is None)
        reader = asyncio.create_task(self._read(stub, stream))
        watchdog = asyncio.create_task(self._await_silence())
        writer = asyncio.create_task(self._write(stream))
        try:
            first_to_end = next(iter(asyncio.as_completed([reader, watchdog])))
            return await first_to_end
        finally:
            for task in (reader, watchdog, writer):
                task.cancel()
            stream.cancel()

    async def _read(self, stub: engine_pb2_grpc.EngineStub, stream: _Stream) -> str:
        try:
            async for message in stream:
                self._silent_seconds = 0
                if self._is_greeted or not message.HasField("replica"):
                    self._listener.received(message)
                elif objection := self._listener.greeted(message.replica, message.control):
                    return f"refusing it, since {objection}"
                else:
                    self._stub = stub
                    log.info("using the engine at %s", self._address)
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.UNIMPLEMENTED:
                return "it requires TLS, or is no engine: give --link-ca-certs and its --engine-tls-address"
            return error.details() or error.code().name
        except Exception as error:  # it must cost this connection and no more
            log.exception("could not handle a message from %s", self._address)
            return f"its message could not be handled ({error})"
        return "it closed the stream"

    async def _await_silence(self) -> str:
        """Counted in ticks, so that a pause of our own is not blamed on the engine."""
        self._silent_seconds = 0
        while self._silent_seconds <= self._stall_timeout:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            if self._is_greeted:  # until then it sends no heartbeats
                self._silent_seconds += HEARTBEAT_SECONDS
        return f"it was silent for {self._stall_timeout:g} s"

    async def _write(self, stream: _Stream) -> None:
        self._has_unsent.clear()
        try:
            while True:
                await self._has_unsent.wait()
                self._has_unsent.clear()
                while self._unsent:
                    await stream.write(self._unsent.popleft())
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
            return  # the reader reports why
