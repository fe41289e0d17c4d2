"""The gateway's event loop: HTTP in front, the fleet behind, and the drain."""

import asyncio
import contextlib
import logging
import socket
import sys
import time
from collections.abc import AsyncIterator, Collection, Generator
from functools import partial

import uvicorn
from prometheus_client import generate_latest

from octavo_api.app import create_app
from octavo_api.fleet.connection import LinkTls
from octavo_api.fleet.fleet import Fleet, fixed
from octavo_api.generation.async_llm import AsyncLLM
from octavo_api.generation.processor import Processor
from octavo_api.http.connections import BoundedConnection
from octavo_api.http.gate import HttpMetrics
from octavo_api.http.tls import Https
from octavo_api.settings import ApiSettings
from octavo_api.tenants import Tenants
from octavo_runtime import tls
from octavo_runtime.errors import StartupError
from octavo_runtime.process import settle_memory
from octavo_runtime.status import Pulse, running, serve_status, stop_event

log = logging.getLogger(__name__)

_LAST_WORDS_SECONDS = 0.3  # for error events to reach their clients
# The loop gives up the GIL at each read, and waits this long to get it back from each thread that renders a chat.
_SWITCH_SECONDS = 0.001


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        yield  # `serve` handles them, since it must drain first


def _engines(settings: ApiSettings) -> AsyncIterator[Collection[str]]:
    if settings.engine_service is None:
        return fixed(settings.engine_address)
    from octavo_api.fleet import endpoint_slices  # only now, since the Kubernetes client is slow to import

    port_name = endpoint_slices.TLS_PORT if settings.link_ca_certs else endpoint_slices.PLAIN_PORT
    return endpoint_slices.watch(settings.engine_service, port_name)


def _link_tls(settings: ApiSettings) -> LinkTls | None:
    if not settings.link_ca_certs:
        return None
    authorities = tls.read_certificates(settings.link_ca_certs, "--link-ca-certs")
    return LinkTls(authorities=authorities, server_name=settings.link_server_name)


def _log_access(tenants: Tenants, settings: ApiSettings) -> None:
    if (settings.enable_trainer_routes or settings.allow_runtime_lora_updating) and not settings.admin_key:
        who = "nobody" if tenants.requires_key else "whoever can reach the port"
        log.warning("the trainers' routes are open, and with no --admin-key %s may use them", who)
    if tenants.requires_key:
        log.info("an API key is required; tenants: %s", ", ".join(tenant.name for tenant in tenants.all()))
    else:
        log.info("no API key is required: whoever can reach the port may use it")


async def _announce(fleet: Fleet, settings: ApiSettings, port: int) -> None:
    while not fleet.num_ready:
        await asyncio.sleep(0.05)
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    scheme = "https" if settings.ssl_certfile else "http"
    log.info("serving %s at %s://%s:%d%s", settings.model, scheme, host, port, settings.root_path)


async def _drain(
    server: _Server, serving: asyncio.Task[None], llm: AsyncLLM, seconds: float, second_signal: asyncio.Event
) -> None:
    """Let open requests finish, and go on answering probes meanwhile. A second signal cuts it short."""
    log.info("draining")
    llm.fleet.draining = True
    deadline = time.monotonic() + seconds
    while not serving.done() and not second_signal.is_set() and time.monotonic() < deadline:
        if not llm.open_streams and not llm.fleet.preparing:
            server.should_exit = True  # uvicorn stops listening, and waits for replies that are still being sent
        await asyncio.sleep(0.02)
    server.should_exit = True
    llm.fleet.close("the gateway is shutting down")  # which ends every open stream with an error event
    await asyncio.wait([serving], timeout=_LAST_WORDS_SECONDS)
    for connection in server.server_state.connections:
        connection.transport.abort()


async def serve(settings: ApiSettings, listener: socket.socket) -> None:
    https = Https(settings, settings.ssl_certfile) if settings.ssl_certfile else None
    link_tls = _link_tls(settings)
    processor = Processor(settings)
    is_on_kubernetes = bool(settings.engine_service)
    fleet = Fleet(settings, processor.identity, link_tls, settings.scale_to_zero, is_on_kubernetes)
    llm = AsyncLLM(processor, fleet)
    if settings.otlp_traces_endpoint:
        from octavo_api.tracing import Tracer  # only now, since OpenTelemetry is slow to import

        llm.tracer = Tracer(settings.otlp_traces_endpoint)
    tenants = Tenants(settings)
    _log_access(tenants, settings)
    http_metrics = HttpMetrics(fleet.metrics.registry, model_name=fleet.metrics.model_name, tenants=tenants.all())
    config = uvicorn.Config(
        create_app(llm, settings, tenants=tenants, metrics=http_metrics),
        http=partial(BoundedConnection, metrics=http_metrics),  # type: ignore[arg-type]
        ws="none",
        log_config=None,
        access_log=False,
        lifespan="off",
        timeout_keep_alive=settings.http_keep_alive_timeout,
    )
    config.load()
    config.ssl = https.context if https else None
    server = _Server(config)
    pulse = Pulse(settings.stall_timeout)
    serve_status(
        settings.status_listening,
        is_live=pulse.is_live,
        is_ready=lambda: fleet.is_accepting,
        metrics=lambda: generate_latest(fleet.metrics.registry),
    )
    stopping = stop_event()
    settle_memory()
    sys.setswitchinterval(_SWITCH_SECONDS)
    chores = [fleet.run(_engines(settings)), pulse.run(), _announce(fleet, settings, port=listener.getsockname()[1])]
    if https:
        chores.append(https.watch())
    try:
        async with running(server.serve([listener]), *chores) as (serving, *_):
            await stopping.wait()
            stopping.clear()
            await _drain(server, serving, llm, seconds=settings.drain_seconds, second_signal=stopping)
        if llm.tracer:
            llm.tracer.flush()
    except* StartupError as errors:
        # Task groups wrap it, and the command line prints only a bare one as a single line.
        error: BaseException = errors
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        raise error from None
