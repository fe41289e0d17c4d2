"""`octavo engine`: the gRPC server in front of EngineCore."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from typing import NoReturn

import grpc
import uvloop

from octavo_engine.core import EngineCore, ReplicaGoneError
from octavo_engine.links import health
from octavo_engine.links.credentials import RequireSecret, renewed_credentials
from octavo_engine.links.gateways import Gateway
from octavo_engine.metrics import EngineMetrics
from octavo_engine.settings import EngineSettings
from octavo_engine.status_line import log_status
from octavo_proto import engine_pb2 as pb
from octavo_proto import engine_pb2_grpc
from octavo_runtime.addresses import check_free, check_link
from octavo_runtime.process import report_ready, settle_memory
from octavo_runtime.status import Pulse, running, serve_status, stop_event

log = logging.getLogger(__name__)

_FLUSH_SECONDS = 0.3  # for the last tokens to leave
_MAX_MESSAGE_BYTES = 64 << 20  # a larger one is refused by its header


def _server_options(stall_timeout: float, max_message_bytes: int) -> list[tuple[str, int]]:
    return [
        ("grpc.so_reuseport", 0),
        ("grpc.max_receive_message_length", max_message_bytes),
        ("grpc.compression_enabled_algorithms_bitset", 1),  # none, since a small message could unpack to the limit
        ("grpc.http2.bdp_probe", 0),  # its pings would wake both processes a second time for each step
        # A gateway that is stopped or cut off closes nothing, and only a ping reveals it.
        ("grpc.keepalive_time_ms", int(stall_timeout * 500)),
        ("grpc.keepalive_timeout_ms", int(stall_timeout * 1000)),
        ("grpc.http2.ping_timeout_ms", int(stall_timeout * 1000)),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.max_ping_strikes", 0),
    ]


class EngineServicer:
    def __init__(self, core: EngineCore, metrics: EngineMetrics) -> None:
        self._core = core
        self._metrics = metrics

    async def Generate(self, messages: AsyncIterator[pb.GatewayMessage], context: health.Context) -> None:
        gateway = self._core.connect()
        reader = asyncio.create_task(self._read(gateway, messages))
        try:
            while not isinstance(item := await gateway.outbox.get(), Exception):
                await context.write(item)
        except grpc.aio.BaseError:  # the gateway went in mid-write
            return
        finally:
            reader.cancel()
            self._core.disconnect(gateway)
        is_our_fault = isinstance(item, ReplicaGoneError)
        code = grpc.StatusCode.UNAVAILABLE if is_our_fault else grpc.StatusCode.INVALID_ARGUMENT
        await context.abort(code, str(item))

    async def Metrics(self, _: pb.MetricsRequest, context: health.Context) -> pb.MetricsReply:
        return pb.MetricsReply(text=self._metrics.text().decode())

    async def _read(self, gateway: Gateway, messages: AsyncIterator[pb.GatewayMessage]) -> None:
        try:
            async for message in messages:
                self._core.receive(gateway, message)
        except Exception as error:
            log.warning("closing a gateway's stream: %s", error)
            gateway.outbox.put(error)


async def _report_ready(core: EngineCore) -> None:
    await core.until(core.is_ready)
    report_ready()


async def _publish_health(core: EngineCore, checks: health.Health) -> NoReturn:
    """The event loop answers these, so a stuck one fails both."""
    await checks.set("liveness", is_serving=True)
    while True:
        is_ready = core.is_ready()
        for name in ("", "readiness"):  # the empty name stands for the whole server
            await checks.set(name, is_serving=is_ready)
        if is_ready:
            await core.until(lambda: not core.is_ready())
        else:
            await core.until(core.is_ready)


def _servers(settings: EngineSettings, engine: EngineServicer, checks: health.Health) -> list[grpc.aio.Server]:
    """TLS has a port of its own: a kubelet's probes cannot use it, and nor can a gateway that has no TLS yet."""

    def new_server(serves_gateways: bool) -> grpc.aio.Server:
        guards = [RequireSecret(settings.link_secret)] if settings.link_secret else []
        max_message_bytes = _MAX_MESSAGE_BYTES if serves_gateways else health.MAX_REQUEST_BYTES
        options = _server_options(settings.stall_timeout, max_message_bytes)
        server = grpc.aio.server(interceptors=guards, options=options)
        checks.add_to(server)
        if serves_gateways:
            engine_pb2_grpc.add_EngineServicer_to_server(engine, server)
        return server

    plain = new_server(serves_gateways=not settings.require_link_tls)
    plain.add_insecure_port(settings.listening(settings.engine_address))
    if not (settings.engine_tls_address and settings.link_certfile):
        return [plain]
    credentials = renewed_credentials(settings.link_certfile, settings.link_keyfile)
    secure = new_server(serves_gateways=True)
    secure.add_secure_port(settings.listening(settings.engine_tls_address), credentials)
    return [plain, secure]


async def _serve(settings: EngineSettings) -> None:
    stopping = stop_event()
    pulse = Pulse(settings.stall_timeout)
    metrics = EngineMetrics(model_name=next(iter(settings.served_model_name), ""))
    core = EngineCore(settings, metrics)
    serve_status(settings.status_listening, pulse.is_live, core.is_ready, metrics.text)

    checks = health.Health()
    servers = _servers(settings, EngineServicer(core, metrics), checks)
    for server in servers:
        await server.start()
    settle_memory()

    chores = [
        core.keep_worker(),
        core.send_heartbeats(),
        pulse.run(),
        _report_ready(core),
        _publish_health(core, checks),
    ]
    if not settings.disable_log_stats:
        chores.append(log_status(metrics, settings.log_stats_interval))
    async with running(*chores):
        await stopping.wait()
        log.info("draining")
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(core.drain(), timeout=settings.drain_seconds)
        core.dismiss_gateways("the engine has shut down")
    await asyncio.gather(*(server.stop(grace=_FLUSH_SECONDS) for server in servers))


def run(settings: EngineSettings) -> None:
    check_link(settings.worker_address, settings.link_secret)
    for address in filter(None, (settings.engine_address, settings.engine_tls_address)):
        check_link(address, settings.link_secret)
        check_free(settings.listening(address))
    uvloop.run(_serve(settings))
