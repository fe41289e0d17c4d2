"""`octavo api`."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
from typing import TYPE_CHECKING

from octavo_api.settings import ApiSettings
from octavo_runtime.addresses import bind, check_link

if TYPE_CHECKING:
    from octavo_api.processor import Processor

log = logging.getLogger(__name__)

_SHUTDOWN_SECONDS = 2


async def _serve(settings: ApiSettings, processor: "Processor", listener: socket.socket) -> None:
    import uvicorn

    from octavo_api.async_llm import AsyncLLM
    from octavo_api.engine_client import EngineClient
    from octavo_api.http.app import create_app

    engine = EngineClient(settings.engine_address, settings.link_secret)
    llm = AsyncLLM(processor, engine)
    config = uvicorn.Config(
        create_app(llm, settings),
        log_config=None,
        access_log=False,
        lifespan="off",
        timeout_keep_alive=75,  # longer than a proxy keeps an idle connection, so that the proxy closes first
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    server = uvicorn.Server(config)

    async def announce_then_await_exit() -> None:
        while not llm.is_ready and not server.should_exit:
            await asyncio.sleep(0.02)
        if llm.is_ready:
            host = f"[{settings.host}]" if ":" in settings.host else settings.host
            log.info("serving %s at http://%s:%d", settings.model, host, listener.getsockname()[1])
        while not server.should_exit:
            await asyncio.sleep(0.1)
        link.cancel()  # which ends every open stream with an error event

    gc.freeze()
    async with asyncio.TaskGroup() as tasks:
        link = tasks.create_task(engine.run())
        tasks.create_task(announce_then_await_exit())
        await server.serve([listener])


def run(settings: ApiSettings) -> None:
    # Until uvicorn takes these over, and again when it hands them back, there is nothing to wind down.
    for signum in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signum, lambda *_: os._exit(0))
    check_link(settings.engine_address, settings.link_secret)
    listener = bind(settings.host, settings.port)

    # transformers imports torch whenever it can, which would cost this process seconds and 200 MB for nothing.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    import uvloop

    from octavo_api.processor import Processor

    uvloop.run(_serve(settings, Processor(settings), listener))
