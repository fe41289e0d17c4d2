"""gRPC's health protocol. A kubelet has no secret, so anyone may call it, and each call is small and counted."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

SERVICE = "grpc.health.v1.Health"
MAX_REQUEST_BYTES = 1024
MAX_CALLS = 32  # of each method, from one host; so another host's calls never crowd out a kubelet's
_READ_SECONDS = 0.25  # a probe's request arrives with its headers

Context = grpc.aio.ServicerContext[Any, Any]


class Health:
    """gRPC limits a message's size for a whole port, and gateways need a large limit. So requests are read singly."""

    def __init__(self) -> None:
        self._checks: Any = health.aio.HealthServicer()
        self._calls: Counter[tuple[str, str]] = Counter()  # by host and method
        self._reading = asyncio.Lock()
        self._next_of_host: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()  # so that hosts take turns

    def add_to(self, server: grpc.aio.Server) -> None:
        """As streams, since gRPC reads a unary call's whole message before its handler can count it."""
        serialize = HealthCheckResponse.SerializeToString
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Check": grpc.stream_unary_rpc_method_handler(self._check, response_serializer=serialize),
            "Watch": grpc.stream_stream_rpc_method_handler(self._watch, response_serializer=serialize),
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, methods)])

    async def set(self, name: str, is_serving: bool) -> None:
        await self._checks.set(name, HealthCheckResponse.SERVING if is_serving else HealthCheckResponse.NOT_SERVING)

    async def _check(self, _: object, context: Context) -> Any:
        async with self._request("Check", context) as request:
            return await self._checks.Check(request, context)

    async def _watch(self, _: object, context: Context) -> None:
        async with self._request("Watch", context) as request:
            await self._checks.Watch(request, context)

    @contextlib.asynccontextmanager
    async def _request(self, method: str, context: Context) -> AsyncIterator[HealthCheckRequest]:
        host = context.peer().rpartition(":")[0]
        if self._calls[host, method] >= MAX_CALLS:
            await _refuse(context, f"a host may have {MAX_CALLS} calls of {method} at once")
        self._calls[host, method] += 1
        try:
            async with self._next_of_host.setdefault(host, asyncio.Lock()), self._reading:
                request = await _read(context)
            yield request
        finally:
            self._calls -= Counter([(host, method)])


async def _read(context: Context) -> HealthCheckRequest:
    with contextlib.suppress(DecodeError, TimeoutError):
        async with asyncio.timeout(_READ_SECONDS):
            data = await context.read()
        if isinstance(data, bytes) and len(data) <= MAX_REQUEST_BYTES:
            return HealthCheckRequest.FromString(data)
        del data  # the exception's traceback would keep it
    await _refuse(context, f"expected a HealthCheckRequest of at most {MAX_REQUEST_BYTES} bytes with the headers")


async def _refuse(context: Context, reason: str) -> NoReturn:
    await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, reason)
