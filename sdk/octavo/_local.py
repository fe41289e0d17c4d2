"""A gateway inside the user's process, in front of an engine and a worker that it starts."""

import asyncio
import os
import threading
import time
import weakref
from collections.abc import Coroutine, Mapping
from concurrent.futures import Future
from functools import cache
from typing import Any, TypeVar

from octavo import _flags
from octavo._launcher import Launcher
from octavo._settings import LINK_FIELDS, LocalSettings
from octavo_api.errors import EngineUnavailableError
from octavo_api.fleet.fleet import Fleet, fixed
from octavo_api.generation.async_llm import AsyncLLM
from octavo_api.generation.processor import Processor
from octavo_runtime.errors import StartupError
from octavo_runtime.logs import log_requests

T = TypeVar("T")


@cache
def _loop() -> tuple[asyncio.AbstractEventLoop, int]:
    """Our own, because the caller may have none, one that is busy (a notebook), or a new one for each call."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="octavo", daemon=True).start()
    return loop, os.getpid()


def submit(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    loop, owner = _loop()
    if owner != os.getpid():  # neither the loop's thread nor gRPC survives a fork
        coroutine.close()
        raise EngineUnavailableError("Octavo cannot be used after a fork: start processes with 'spawn'")
    return asyncio.run_coroutine_threadsafe(coroutine, loop)


def settings_from(model: str | os.PathLike[str] | None, flags: Mapping[str, Any]) -> LocalSettings:
    values = {name: os.fspath(v) if isinstance(v, os.PathLike) else v for name, v in flags.items() if v is not None}
    models = [os.fspath(name) for name in (model, values.pop("model_path", None)) if name is not None]
    if len(models) != 1:
        raise TypeError("give the model once: as the first argument, as model= or as model_path=")
    if "dtype" in values:
        values["dtype"] = str(values["dtype"]).removeprefix("torch.")
    settings = _flags.from_keywords(LocalSettings, values | {"model": models[0]}, LINK_FIELDS)
    if settings.seed is None:  # as in vLLM, a script gives the same text each time that it runs
        settings = settings.model_copy(update={"seed": 0})
    return settings


async def _serve(fleet: Fleet, launcher: Launcher) -> None:
    running = asyncio.create_task(fleet.run(fixed(launcher.engine_addresses)))
    reason = "the model has been shut down"
    try:
        while not (failure := launcher.failure()):
            await asyncio.sleep(0.5)
        reason = failure
    finally:
        fleet.close(reason)
        running.cancel()


def _close(launcher: Launcher, links: list[Future[None]], owner: int) -> None:
    if os.getpid() == owner:  # else a fork of the user's program is exiting
        for link in links:
            link.cancel()
        launcher.stop()


class LocalServer:
    """Its processes end with `close`, with this object, or with this process, however that ends."""

    def __init__(self, settings: LocalSettings) -> None:
        log_requests(settings.enable_log_requests)
        self.settings = settings
        launcher = Launcher(settings)
        links: list[Future[None]] = []
        self.close = weakref.finalize(self, _close, launcher, links, os.getpid())
        try:
            processor = Processor(settings)
            self.llm = AsyncLLM(processor, Fleet(settings, processor.identity))
            links.append(submit(_serve(self.llm.fleet, launcher)))
            while self.llm.fleet.num_ready < settings.data_parallel_size:
                if failure := launcher.failure():
                    raise StartupError(failure)
                time.sleep(0.02)
        except BaseException as error:
            failure = launcher.failure()
            self.close()
            if failure and isinstance(error, StartupError):
                raise StartupError(failure) from None
            raise
