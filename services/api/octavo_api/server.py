"""The gateway's event loop: HTTP in front, the fleet behind, and the drain."""

import asyncio
import contextlib
import logging
import signal
import socket
import time
from collections.abc import AsyncIterator, Collection, Generator

import uvicorn
from prometheus_client import generate_latest

from octavo_api.fleet.fleet import Fleet, fixed
from octavo_api.generation.async_llm import AsyncLLM
from octavo_api.generation.processor import Processor
from octavo_api.http.app import create_app
from octavo_api.settings import ApiSettings
from octavo_runtime.errors import StartupError
from octavo_runtime.process import settle_memory
from octavo_runtime.status import Pulse, serve_status

log = logging.getLogger(__name__)

_LAST_WORDS_SECONDS = 0.3


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        yield  # they are ours


def _engines(settings: ApiSettings) -> AsyncIterator[Collection[str]]:
    if settings.engine_service is None:
        return fixed(settings.engine_address)
    from octavo_api.fleet.endpoint_slices import watch

    return watch(settings.engine_service)


async def _announce(fleet: Fleet, settings: ApiSettings, port: int) -> None:
    while not fleet.num_ready:
        await asyncio.sleep(0.05)
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    log.info("serving %s at http://%s:%d", settings.model, host, port)


async def _drain(
    server: _Server, serving: asyncio.Task[None], llm: AsyncLLM, seconds: float, again: asyncio.Event
) -> None:
    """It goes on answering probes meanwhile. A second signal cuts it short."""
    log.info("draining")
    llm.fleet.draining, deadline = True, time.monotonic() + seconds
    while not (serving.done() or again.is_set()) and time.monotonic() < deadline:
        # uvicorn then stops listening, and waits for replies that are still being sent.
        server.should_exit |= not (llm.open_streams or llm.fleet.preparing)
        await asyncio.sleep(0.02)
    server.should_exit = True
    llm.fleet.close("the gateway is shutting down")  # which ends every open stream with an error event
    await asyncio.wait([serving], timeout=_LAST_WORDS_SECONDS)
    for connection in server.server_state.connections:
        connection.transport.abort()


async def serve(settings: ApiSettings, listener: socket.socket) -> None:
    processor = Processor(settings)
    fleet, pulse, stopping = Fleet(settings, processor.identity), Pulse(settings.stall_timeout), asyncio.Event()
    llm = AsyncLLM(processor, fleet)
    config = uvicorn.Config(
        create_app(llm, settings),
        log_config=None,
        access_log=False,
        lifespan="off",
        timeout_keep_alive=75,  # longer than a proxy keeps an idle connection, so that the proxy closes first
    )
    server, registry = _Server(config), fleet.metrics.registry
    serve_status(settings.status_address, pulse.is_live, lambda: not fleet.draining, lambda: generate_latest(registry))
    for signum in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signum, stopping.set)
    settle_memory()
    try:
        async with asyncio.TaskGroup() as group:
            port = listener.getsockname()[1]
            duties = (
                server.serve([listener]),
                fleet.run(_engines(settings)),
                pulse.run(),
                _announce(fleet, settings, port),
            )
            tasks = [group.create_task(duty) for duty in duties]
            await stopping.wait()
            stopping.clear()
            await _drain(server, tasks[0], llm, settings.drain_seconds, stopping)
            for task in tasks:
                task.cancel()
    except* StartupError as errors:
        error: BaseException = errors
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        raise error from None
