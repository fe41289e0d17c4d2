"""The life of a gateway's models. They are loaded, replaced and removed as its catalog changes."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from octavo_api.catalog import Catalog, WrongEntry
from octavo_api.generation.router import Router
from octavo_api.kept_model import KeptModel, cause_of, free_memory_soon
from octavo_api.settings import ApiSettings
from octavo_api.succession import Succession, overlap
from octavo_api.watched_files import WatchedFile
from octavo_runtime.errors import StartupError

if TYPE_CHECKING:
    from octavo_api.tracing import Tracer

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.5
_QUICK_TICK_SECONDS = 0.05  # while a model is about to serve


class Registry:
    """Keeps a router in step with the catalog. A model that leaves the router lasts until its requests have ended."""

    def __init__(self, settings: ApiSettings, catalog: Catalog, url: str, tracer: "Tracer | None") -> None:
        self.router = Router([], loads_adapters=settings.enable_trainer_routes or settings.allow_runtime_lora_updating)
        self.on_new_label: Callable[[str], None] = lambda label: None
        self._url = url
        self._tracer = tracer
        self._all: list[KeptModel] = []  # that have not been closed
        self._succession = Succession[KeptModel]()
        self._logged_failures: dict[str, str | None] = {}
        self._has_served = False
        self._is_draining = False
        self._adopt(catalog)

    @property
    def is_busy(self) -> bool:
        return any(model.num_requests for model in self._all)

    @property
    def _wanted(self) -> list[KeptModel]:
        return self._succession.wanted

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
                    log.error("keeping the models as they are: %s", cause_of(error))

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
        usable = self._succession.needed  # so that undoing a change that never took effect changes nothing
        wanted = []
        for settings in catalog.models:
            model = next((each for each in usable if each.settings.model_dump() == settings.model_dump()), None)
            if model is None:
                model = KeptModel(settings, self._tracer)
                self._all.append(model)
                if usable:
                    log.info("loading the model %r, which is new or has new settings", model.name)
            if model.name in catalog.failures:
                model.close(catalog.failures[model.name])
            wanted.append(model)
        self._succession.change(wanted)
        self._route()

    def _route(self) -> None:
        label = self.router.default_label
        self._succession.settle()
        aliases = self._succession.aliases(self._catalog.aliases, earlier=self.router.aliases)
        self.router.set(self._succession.routed(), aliases)
        if self.router.default_label != label:
            self.on_new_label(self.router.default_label)

    def _close_unused(self) -> None:
        needed = self._succession.needed
        leaving = [each for each in self._all if each not in needed]
        busy = [each for each in leaving if each.num_requests]
        fates = {}  # by name, since an edited entry is several models
        for model in [each for each in leaving if each not in busy]:
            if not self._succession.is_replaced(model):
                # "Removed" tells operators to stop its engines, where its earlier settings may still have streams.
                if any(overlap(model, each) for each in busy):
                    continue
                fates[model.name] = "removed"
            elif model.llm:  # mending an entry that never loaded is no news
                fates[model.name] = "replaced"
            model.close("it has been removed")
            self._all.remove(model)
            free_memory_soon()
        for name, fate in fates.items():
            log.info("the model %r has been %s", name, fate)

    def _check_for_hope(self) -> None:
        """The start fails if no model can load. Once one has served, the gateway stays up."""
        if not (self._has_served or self._is_draining) and all(model.failure for model in self._succession.needed):
            raise StartupError("; ".join(dict.fromkeys(str(model.failure) for model in self._wanted)))

    def _report(self) -> None:
        for model in self._wanted:
            if not model.has_served and model.is_ready:
                model.has_served = self._has_served = True
                names = f" as {model.name}" if len(self._wanted) > 1 and model.name != model.settings.model else ""
                log.info("serving %s%s at %s", model.settings.model, names, self._url)
            is_news = model.failure and model.failure != self._logged_failures.get(model.name)
            if is_news and not self._is_draining and model.name not in self._catalog.failures:
                outlook = "keeps its old settings" if model not in self.router.models else "cannot be served"
                retry = "" if isinstance(model.settings, WrongEntry) else " for now"
                log.error("the model %r %s%s: %s", model.name, outlook, retry, model.failure)
        self._logged_failures = {model.name: model.failure for model in self._wanted}
