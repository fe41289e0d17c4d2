"""The gateway's event loop: HTTP in front, the fleet behind, and the drain."""

import asyncio
import contextlib
import logging
import socket
import sys
import time
from collections.abc import Callable, Collection, Generator, Sequence
from functools import partial

import uvicorn
from prometheus_client import CollectorRegistry

from octavo_api.app import create_app
from octavo_api.catalog import Catalog
from octavo_api.early_health import EarlyHealth
from octavo_api.generation.router import Router
from octavo_api.http.connections import BoundedConnection
from octavo_api.http.gate import HttpMetrics
from octavo_api.http.probes import gateway_families
from octavo_api.http.tls import Https
from octavo_api.registry import Registry
from octavo_api.settings import ApiSettings
from octavo_api.tenants import Tenants
from octavo_api.watched_files import WatchedFile
from octavo_runtime.errors import StartupError, innermost
from octavo_runtime.metrics import labelled_page
from octavo_runtime.process import report_ready, settle_memory
from octavo_runtime.status import Pulse, running, serve_status, stop_event

log = logging.getLogger(__name__)

_LAST_WORDS_SECONDS = 0.3  # for error events to reach their clients
# The loop gives up the GIL at each read, and waits this long to get it back from each thread that renders a chat.
_SWITCH_SECONDS = 0.001


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        yield  # `serve` handles them, since it must drain first

    async def adopt(self, clients: Collection[socket.socket]) -> None:
        """Serve connections that were accepted before it ran."""
        options = {"config": self.config, "server_state": self.server_state, "app_state": {}}
        new_protocol = partial(self.config.http_protocol_class, **options)
        connect = partial(asyncio.get_running_loop().connect_accepted_socket, new_protocol, ssl=self.config.ssl)
        await asyncio.gather(*map(connect, clients), return_exceptions=True)  # a client may have hung up


def _log_access(tenants: Tenants, settings: ApiSettings, router: Router) -> None:
    for tenant in tenants.all():
        if unknown := sorted((tenant.models or set()) - router.listing(tenant).keys()):
            log.warning("tenant %s may use %s, which the gateway does not have now", tenant.name, ", ".join(unknown))
    who = "nobody" if tenants.requires_key else "whoever can reach the port"
    if (settings.enable_trainer_routes or settings.allow_runtime_lora_updating) and not settings.admin_key:
        log.warning("the trainers' routes are open, and with no --admin-key %s may use them", who)
    if settings.profiler_config.profiler and not settings.admin_key:
        log.warning("the profiler's routes are open, and with no --admin-key %s may use them", who)
    if tenants.requires_key:
        log.info("an API key is required; tenants: %s", ", ".join(tenant.name for tenant in tenants.all()))
    else:
        log.info("no API key is required: whoever can reach the port may use it")


def _url(settings: ApiSettings, port: int) -> str:
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    return f"{'https' if settings.ssl_certfile else 'http'}://{host}:{port}{settings.root_path}"


def _is_accepting(router: Router) -> bool:
    return any(model.llm and not model.failure and model.llm.fleet.is_accepting for model in router.models)


async def _drain(
    server: _Server, serving: asyncio.Task[None], registry: Registry, seconds: float, second_signal: asyncio.Event
) -> None:
    """Let open requests finish, and go on answering probes meanwhile. A second signal cuts it short."""
    log.info("draining")
    registry.drain()
    deadline = time.monotonic() + seconds
    while not serving.done() and not second_signal.is_set() and time.monotonic() < deadline:
        if not registry.is_busy:
            server.should_exit = True  # uvicorn stops listening, and waits for replies that are still being sent
        await asyncio.sleep(0.02)
    server.should_exit = True
    registry.close("the gateway is shutting down")  # which ends every open stream with an error event
    await asyncio.wait([serving], timeout=_LAST_WORDS_SECONDS)
    for connection in server.server_state.connections:
        connection.transport.abort()


async def serve(
    settings: ApiSettings,
    listener: socket.socket,
    catalog: Catalog,
    reread: Callable[[], Catalog],
    file: WatchedFile | None,
    early_health: EarlyHealth,
) -> None:
    https = Https(settings, settings.ssl_certfile) if settings.ssl_certfile else None
    tracer = None
    if settings.otlp_traces_endpoint:
        from octavo_api.tracing import Tracer  # only now, since OpenTelemetry is slow to import

        tracer = Tracer(settings.otlp_traces_endpoint)
    settle_memory()  # before any model loads, since what it freezes is never freed
    registry = Registry(settings, catalog, url=_url(settings, listener.getsockname()[1]), tracer=tracer)
    router = registry.router
    await registry.until_one_has_loaded()
    tenants = Tenants(settings)
    _log_access(tenants, settings, router)
    http_metrics = HttpMetrics(CollectorRegistry(), model_name=router.default_label, tenants=tenants.all())
    registry.on_new_label = http_metrics.set_default_label
    config = uvicorn.Config(
        create_app(router, settings, tenants=tenants, metrics=http_metrics),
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

    def metrics(names: Sequence[str] = ()) -> bytes:
        return labelled_page((family, {}) for family in gateway_families(router, http_metrics, names))

    is_ready = partial(_is_accepting, router)
    serve_status(settings.status_listening, pulse.is_live, is_ready, metrics=metrics, named_metrics=metrics)
    report_ready()
    stopping = stop_event()
    sys.setswitchinterval(_SWITCH_SECONDS)
    chores = [registry.run(), pulse.run(), server.adopt(early_health.stop())]
    if file:
        chores.append(registry.follow(file, reread))
    if https:
        chores.append(https.watch())
    try:
        async with running(server.serve([listener]), *chores) as (serving, *_):
            await stopping.wait()
            stopping.clear()
            await _drain(server, serving, registry, seconds=settings.drain_seconds, second_signal=stopping)
        if tracer:
            tracer.flush()
    except* StartupError as errors:
        raise innermost(errors) from None  # the command line prints only a bare one as a single line
