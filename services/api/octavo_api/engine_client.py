import asyncio
import itertools
import logging
from collections.abc import Iterable

import grpc

from octavo_api.choice import Choice
from octavo_api.errors import EngineUnavailableError
from octavo_proto import PROTOCOL_VERSION, SECRET_METADATA_KEY, engine_pb2_grpc
from octavo_proto import engine_pb2 as pb

log = logging.getLogger(__name__)

_FINISH_REASONS = {pb.FINISH_REASON_STOP: "stop", pb.FINISH_REASON_LENGTH: "length"}
_RETRY_SECONDS = 0.25
_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 250),
    ("grpc.http2.bdp_probe", 0),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
]

_Stream = grpc.aio.StreamStreamCall[pb.GatewayMessage, pb.EngineMessage]


class EngineClient:
    """The one stream to an engine, which carries all of this gateway's requests. It reconnects for ever."""

    def __init__(self, address: str, secret: str | None) -> None:
        self.replica: pb.Replica | None = None  # set while the engine can generate
        self._address = address
        self._metadata = [(SECRET_METADATA_KEY, secret.encode())] if secret else []
        self._ids = itertools.count()
        self._choices: dict[int, Choice] = {}
        self._unsent = pb.GatewayMessage()
        self._has_unsent = asyncio.Event()

    def submit(self, choices: Iterable[Choice]) -> None:
        for choice in choices:
            choice.request.id = next(self._ids) + 1
            self._choices[choice.request.id] = choice
            self._unsent.requests.append(choice.request)
        self._has_unsent.set()

    def abort(self, choice: Choice) -> None:
        if self._choices.pop(choice.request.id, None):
            self._unsent.aborted_ids.append(choice.request.id)
            self._has_unsent.set()

    async def run(self) -> None:
        last_reason = None
        async with grpc.aio.insecure_channel(self._address, _CHANNEL_OPTIONS) as channel:
            stub = engine_pb2_grpc.EngineStub(channel)
            while True:
                reason = "the gateway is shutting down"
                try:
                    reason = await self._converse(stub.Generate(metadata=self._metadata, wait_for_ready=True))
                finally:
                    was_ready = self._fail_all(reason)
                if was_ready or reason != last_reason:
                    log.warning("no engine at %s: %s", self._address, reason)
                last_reason = reason
                await asyncio.sleep(_RETRY_SECONDS)

    async def _converse(self, stream: _Stream) -> str:
        """Returns why the stream ended."""
        writer = asyncio.create_task(self._write(stream))
        try:
            async for message in stream:
                if self.replica is not None:
                    self._deliver(message)
                elif message.replica.protocol == PROTOCOL_VERSION:
                    self.replica = message.replica
                else:
                    return f"it speaks protocol {message.replica.protocol}, and this gateway {PROTOCOL_VERSION}"
        except grpc.aio.AioRpcError as error:
            return error.details() or error.code().name
        finally:
            writer.cancel()
            stream.cancel()
        return "it closed the stream"

    async def _write(self, stream: _Stream) -> None:
        try:
            while await self._has_unsent.wait():
                self._has_unsent.clear()
                message, self._unsent = self._unsent, pb.GatewayMessage()
                await stream.write(message)
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
            return  # the reader reports why

    def _deliver(self, message: pb.EngineMessage) -> None:
        logprobs, finished = dict(message.logprobs), dict(message.finished)
        for request_id, count in message.cached_tokens.items():
            if choice := self._choices.get(request_id):
                choice.cached_tokens = count
        last_index = {request_id: index for index, request_id in enumerate(message.ids)} if finished else {}
        for index, (request_id, token) in enumerate(zip(message.ids, message.tokens, strict=True)):
            if (choice := self._choices.get(request_id)) is None:
                continue
            is_last = request_id in finished and last_index[request_id] == index
            choice.add(token, logprobs.get(index), _FINISH_REASONS[finished[request_id]] if is_last else None)
            if is_last:
                del self._choices[request_id]
            elif choice.finish_reason:  # by a stop string, which the engine cannot see
                self.abort(choice)

    def _fail_all(self, reason: str) -> bool:
        was_ready, self.replica = self.replica is not None, None
        for choice in self._choices.values():
            choice.fail(EngineUnavailableError(f"the request was lost: {reason}"))
        self._choices.clear()
        self._unsent.Clear()
        self._has_unsent.clear()
        return was_ready
