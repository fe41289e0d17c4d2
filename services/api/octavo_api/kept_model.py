"""One model of a gateway: its files are loaded and its fleet is kept connected, with retries."""

import asyncio
import gc
import logging
import threading
from collections.abc import AsyncIterator, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NoReturn

from octavo_api.catalog import WrongEntry
from octavo_api.fleet.connection import LinkTls
from octavo_api.fleet.fleet import Fleet, fixed
from octavo_api.generation.async_llm import AsyncLLM
from octavo_api.generation.processor import Processor
from octavo_api.generation.router import ServedModel
from octavo_api.settings import ModelSettings
from octavo_runtime import tls
from octavo_runtime.addresses import check_link
from octavo_runtime.errors import StartupError, first_line, innermost
from octavo_runtime.model_files import ModelFiles

if TYPE_CHECKING:
    from octavo_api.tracing import Tracer

log = logging.getLogger(__name__)

_TASKS_END_SECONDS = 0.5
_FIRST_RETRY_SECONDS = 1
_LONGEST_RETRY_SECONDS = 60
_LOADERS = ThreadPoolExecutor(max_workers=64, thread_name_prefix="load")  # most of them only wait for the Hub
_BUILDING = threading.Lock()  # transformers imports its parts lazily, which is not safe on several threads


def _engines(settings: ModelSettings) -> AsyncIterator[Collection[str]]:
    if settings.engine_service is None:
        return fixed(settings.engine_address)
    from octavo_api.fleet import endpoint_slices  # only now, since the Kubernetes client is slow to import

    port_name = endpoint_slices.TLS_PORT if settings.link_ca_certs else endpoint_slices.PLAIN_PORT
    return endpoint_slices.watch(settings.engine_service, port_name)


def _check_links(settings: ModelSettings) -> None:
    if settings.engine_service and not settings.link_secret:
        raise StartupError("--engine-service finds engines over TCP: give every service the same OCTAVO_LINK_SECRET")
    for address in () if settings.engine_service else settings.engine_address:
        check_link(address, settings.link_secret)


def _read_files(settings: ModelSettings) -> tuple[Processor, LinkTls | None]:
    _check_links(settings)
    link_tls = None
    if settings.link_ca_certs:
        authorities = tls.read_certificates(settings.link_ca_certs, "--link-ca-certs")
        link_tls = LinkTls(authorities=authorities, server_name=settings.link_server_name)
    files = ModelFiles.of_model(settings)
    with _BUILDING:
        return Processor(settings, files), link_tls


class KeptModel(ServedModel):
    """With the task that loads its files and keeps its fleet connected, and that tries again if either fails."""

    settings: ModelSettings

    def __init__(self, settings: ModelSettings, tracer: "Tracer | None") -> None:
        super().__init__(settings)
        self.has_served = False
        self.engines = settings.engine_service or frozenset(settings.engine_address)
        self._tracer = tracer
        self._is_draining = False
        self._task = asyncio.create_task(self._keep())
        if isinstance(settings, WrongEntry):
            self.close(settings.mistake)

    def drain(self) -> None:
        self._is_draining = True
        if self.llm:
            self.llm.fleet.draining = True

    def close(self, reason: str) -> None:
        """For good. Its open streams end with an error event."""
        self._fail(reason)
        self._task.cancel()

    def _fail(self, reason: str) -> None:
        self.failure = reason
        self.settled.set()
        if self.llm:
            self.llm.fleet.close(reason)

    async def _keep(self) -> NoReturn:
        pause = _FIRST_RETRY_SECONDS
        while True:
            try:
                await self._serve()
            except Exception as errors:
                self._fail(cause_of(errors))
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_RETRY_SECONDS)

    async def _serve(self) -> None:
        settings = self.settings
        processor, link_tls = await asyncio.wrap_future(_LOADERS.submit(_read_files, settings))
        is_on_kubernetes = bool(settings.engine_service)
        fleet = Fleet(settings, processor.identity, link_tls, settings.scale_to_zero, is_on_kubernetes)
        fleet.draining = self._is_draining
        if self.llm:  # of an earlier try
            free_memory_soon()
        self.llm = AsyncLLM(processor, fleet)
        self.llm.tracer = self._tracer
        self.failure = None
        self.settled.set()
        await fleet.run(_engines(settings))


def cause_of(errors: Exception) -> str:
    error = innermost(errors)
    if isinstance(error, StartupError):
        return str(error)
    log.error("an unexpected error", exc_info=error)
    return first_line(error)


def free_memory_soon() -> None:
    """Circles of references hold a tokenizer, and the collector seldom runs. It waits for a model's tasks to end."""
    asyncio.get_running_loop().call_later(_TASKS_END_SECONDS, gc.collect)
