"""The life of a gateway's models. They are loaded, replaced and removed as its catalog changes."""

import asyncio
import contextlib
import gc
import logging
import threading
from collections.abc import AsyncIterator, Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NoReturn

from octavo_api.catalog import Aliases, Catalog, WrongEntry
from octavo_api.fleet.connection import LinkTls
from octavo_api.fleet.fleet import Fleet, fixed
from octavo_api.generation.async_llm import AsyncLLM
from octavo_api.generation.processor import Processor
from octavo_api.generation.router import Router, ServedModel
from octavo_api.settings import ApiSettings, ModelSettings
from octavo_api.watched_files import WatchedFile
from octavo_runtime import tls
from octavo_runtime.addresses import check_link
from octavo_runtime.errors import StartupError, first_line, innermost
from octavo_runtime.model_files import ModelFiles

if TYPE_CHECKING:
    from octavo_api.tracing import Tracer

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.5
_QUICK_TICK_SECONDS = 0.05  # while a model is about to serve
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


class _Model(ServedModel):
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
                self._fail(_cause(errors))
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_RETRY_SECONDS)

    async def _serve(self) -> None:
        settings = self.settings
        processor, link_tls = await asyncio.wrap_future(_LOADERS.submit(_read_files, settings))
        is_on_kubernetes = bool(settings.engine_service)
        fleet = Fleet(settings, processor.identity, link_tls, settings.scale_to_zero, is_on_kubernetes)
        fleet.draining = self._is_draining
        if self.llm:  # of an earlier try
            _free_memory_soon()
        self.llm = AsyncLLM(processor, fleet)
        self.llm.tracer = self._tracer
        self.failure = None
        self.settled.set()
        await fleet.run(_engines(settings))


class Registry:
    """Keeps a router in step with the catalog. A model that leaves the router lasts until its requests have ended."""

    def __init__(self, settings: ApiSettings, catalog: Catalog, url: str, tracer: "Tracer | None") -> None:
        self.router = Router([], loads_adapters=settings.enable_trainer_routes or settings.allow_runtime_lora_updating)
        self.on_change: Callable[[], None] = lambda: None
        self._url = url
        self._tracer = tracer
        self._all: list[_Model] = []  # that have not been closed
        self._wanted: list[_Model] = []  # in the catalog
        self._routed: list[_Model] = []  # the same, but for those whose predecessor still stands in
        self._logged_failures: dict[str, str | None] = {}
        self._has_served = False
        self._is_draining = False
        self._adopt(catalog)

    @property
    def is_busy(self) -> bool:
        return any(model.num_requests for model in self._all)

    async def until_one_has_loaded(self) -> None:
        while not any(model.llm for model in self._wanted):
            self._check_for_hope()
            await asyncio.sleep(_QUICK_TICK_SECONDS / 5)

    async def run(self) -> NoReturn:
        while True:
            self._check_for_hope()
            self._report()
            if len(self._all) > len(self._wanted):
                self._route()
                self._close_unused()
            is_starting = any(not (each.has_served or each.can_serve or each.failure) for each in self._wanted)
            await asyncio.sleep(_QUICK_TICK_SECONDS if is_starting else _TICK_SECONDS)

    async def follow(self, file: WatchedFile, reread: Callable[[], Catalog]) -> None:
        async with contextlib.aclosing(file.changes()) as changes:
            async for _ in changes:
                try:
                    self._adopt(await asyncio.to_thread(reread))
                except Exception as error:  # whatever the file holds, the streams go on
                    log.error("keeping the models as they are: %s", _cause(error))

    def drain(self) -> None:
        self._is_draining = True
        for model in self._all:
            model.drain()

    def close(self, reason: str) -> None:
        for model in self._all:
            model.close(reason)

    def _adopt(self, catalog: Catalog) -> None:
        if self._is_draining:
            return
        self._catalog = catalog
        usable = [*self._wanted, *self._routed]  # so that undoing a change that never took effect changes nothing
        self._wanted = []
        for settings in catalog.models:
            model = next((each for each in usable if each.settings.model_dump() == settings.model_dump()), None)
            if model is None:
                model = _Model(settings, self._tracer)
                self._all.append(model)
                if usable:
                    log.info("loading the model %r, which is new or has new settings", model.name)
            if model.name in catalog.failures:
                model.close(catalog.failures[model.name])
            self._wanted.append(model)
        self._route()

    def _route(self) -> None:
        """A model that works is not replaced until its successor does, which may have to wait for new engines."""
        self._routed = [max(each, self._predecessor(each), key=_fitness) for each in self._wanted]
        self.router.set(self._routed, self._usable_aliases())
        self.on_change()

    def _usable_aliases(self) -> Aliases:
        """While a renamed model waits for its engines, an alias that needs either name keeps its old weights."""
        names = {name for model in self._routed for name in model.names}
        old_names = names.difference(*(model.names for model in self._wanted))
        wanted = {
            alias: {name: weight for name, weight in weights.items() if weight}
            for alias, weights in self._catalog.aliases.items()
        }
        earlier = [
            (alias, each) for alias, each in self.router.aliases.items() if alias in wanted or old_names & each.keys()
        ]
        choices = [*earlier, *wanted.items()]  # the later one wins
        return {alias: weights for alias, weights in choices if weights.keys() <= names and alias not in names}

    def _predecessor(self, model: _Model) -> _Model:
        """The routed model with the same names, or else the one that had its engines. If there is none, itself."""
        if namesake := next((each for each in self._routed if each.names == model.names), None):
            return namesake
        others = [each for each in self._wanted if each is not model]
        for old in (each for each in self._routed if each.engines == model.engines):
            if not any(each.engines == old.engines or set(each.names) & set(old.names) for each in others):
                return old
        return model

    def _close_unused(self) -> None:
        needed = {*self._wanted, *self._routed}
        for model in [each for each in self._all if each not in needed and not each.num_requests]:
            # Whoever reads "removed" may stop the engines.
            is_replaced = any(each.name == model.name or each.engines == model.engines for each in self._wanted)
            log.info("the model %r has been %s", model.name, "replaced" if is_replaced else "removed")
            model.close("it has been removed")
            self._all.remove(model)
            _free_memory_soon()

    def _check_for_hope(self) -> None:
        """The start fails if no model can load. Once one has served, the gateway stays up."""
        if not (self._has_served or self._is_draining) and all(model.failure for model in self._wanted):
            raise StartupError("; ".join(dict.fromkeys(str(model.failure) for model in self._wanted)))

    def _report(self) -> None:
        for model in self._wanted:
            if not model.has_served and model.is_ready:
                model.has_served = self._has_served = True
                names = f" as {model.name}" if len(self._wanted) > 1 and model.name != model.settings.model else ""
                log.info("serving %s%s at %s", model.settings.model, names, self._url)
            is_news = model.failure and model.failure != self._logged_failures.get(model.name)
            if is_news and not self._is_draining and model.name not in self._catalog.failures:
                outlook = "keeps its old settings" if model not in self._routed else "cannot be served"
                retry = "" if isinstance(model.settings, WrongEntry) else " for now"
                log.error("the model %r %s%s: %s", model.name, outlook, retry, model.failure)
        self._logged_failures = {model.name: model.failure for model in self._wanted}


def _cause(errors: Exception) -> str:
    error = innermost(errors)
    if isinstance(error, StartupError):
        return str(error)
    log.error("an unexpected error", exc_info=error)
    return first_line(error)


def _fitness(model: _Model) -> tuple[bool, ...]:
    return model.is_ready, model.can_serve, not model.failure


def _free_memory_soon() -> None:
    """Circles of references hold a tokenizer, and the collector seldom runs. It waits for a model's tasks to end."""
    asyncio.get_running_loop().call_later(_TICK_SECONDS, gc.collect)
