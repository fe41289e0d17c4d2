"""`octavo engine`: the gRPC server in front of EngineCore."""

import asyncio
import hmac
import logging
import signal
from collections.abc import AsyncIterator

import grpc
import uvloop

from octavo_engine.core import EngineCore, Gateway, WorkerLostError
from octavo_engine.settings import EngineSettings
from octavo_proto import SECRET_METADATA_KEY, engine_pb2_grpc
from octavo_proto import engine_pb2 as pb
from octavo_runtime.addresses import check_free, check_link

log = logging.getLogger(__name__)

_SERVER_OPTIONS = [
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", -1),
    ("grpc.http2.bdp_probe", 0),  # its pings would wake both processes a second time for each step
]


class EngineServicer:
    def __init__(self, core: EngineCore, secret: str | None) -> None:
        self._core, self._secret = core, secret

    async def Generate(
        self,
        messages: AsyncIterator[pb.GatewayMessage],
        context: "grpc.aio.ServicerContext[pb.GatewayMessage, pb.EngineMessage]",
    ) -> None:
        offered = next((value for key, value in context.invocation_metadata() or () if key == SECRET_METADATA_KEY), b"")
        if self._secret and not (isinstance(offered, bytes) and hmac.compare_digest(offered, self._secret.encode())):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the link secret is missing or wrong")
        gateway = await self._core.connect()
        reader = asyncio.create_task(self._read(gateway, messages))
        try:
            while not isinstance(item := await gateway.outbox.get(), Exception):
                await context.write(item)
        finally:
            reader.cancel()
            self._core.disconnect(gateway)
        lost = isinstance(item, WorkerLostError)
        await context.abort(grpc.StatusCode.UNAVAILABLE if lost else grpc.StatusCode.INVALID_ARGUMENT, str(item))

    async def _read(self, gateway: Gateway, messages: AsyncIterator[pb.GatewayMessage]) -> None:
        try:
            async for message in messages:
                self._core.receive(gateway, message)
        except Exception as error:
            log.warning("closing a gateway's stream: %s", error)
            gateway.outbox.put_nowait(error)


async def _serve(settings: EngineSettings) -> None:
    core = EngineCore(settings)
    server = grpc.aio.server(options=_SERVER_OPTIONS)
    engine_pb2_grpc.add_EngineServicer_to_server(EngineServicer(core, settings.link_secret), server)
    server.add_insecure_port(settings.engine_address)
    await server.start()
    running = asyncio.create_task(core.run())
    for signum in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signum, running.cancel)
    await asyncio.wait([running])
    await server.stop(grace=None)
    if not running.cancelled():
        running.result()


def run(settings: EngineSettings) -> None:
    for address in (settings.engine_address, settings.worker_address):
        check_link(address, settings.link_secret)
    check_free(settings.engine_address)
    uvloop.run(_serve(settings))
