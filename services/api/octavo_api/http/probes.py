"""The routes for kubelets, load balancers and Prometheus. They need no key."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from prometheus_client import REGISTRY
from prometheus_client.metrics_core import Metric
from prometheus_client.parser import text_string_to_metric_families

from octavo_api.errors import EngineUnavailableError
from octavo_api.fleet.fleet import Fleet
from octavo_api.generation.router import Router
from octavo_api.http.gate import HttpMetrics
from octavo_api.loop_budget import yield_if_busy
from octavo_runtime.metrics import labelled_page
from octavo_runtime.status import METRICS_TYPE

PATHS = ("/health", "/ping", "/livez", "/readyz", "/metrics")


def gateway_families(models: Router, http: HttpMetrics, names: Sequence[str] = ()) -> Iterator[Metric]:
    """Those with these names, or all."""
    for metrics in (*(model.metrics for model in models.models), http):
        yield from (metrics.registry.restricted_registry(names) if names else metrics.registry).collect()


class _MetricsPage:
    """Scrapes that wait together share one page, so a flood costs little. None gets a page older than itself."""

    def __init__(self, models: Router, http: HttpMetrics, with_engines: bool) -> None:
        self._models = models
        self._http = http
        self._with_engines = with_engines
        self._lock = asyncio.Lock()
        self._page = b""
        self._begun = 0  # when the making of that page began, in nanoseconds

    async def get(self) -> bytes:
        asked = time.monotonic_ns()
        async with self._lock:
            if self._begun <= asked:
                begun = time.monotonic_ns()
                self._page = await self._make()
                self._begun = begun
            return self._page

    async def _make(self) -> bytes:
        """In pieces, so that streams do not wait for the whole page."""
        families = [(family, {"model_name": self._models.default_label}) for family in REGISTRY.collect()]
        for family in gateway_families(self._models, self._http):
            await yield_if_busy()
            families.append((family, {}))
        fleets = [model.llm.fleet for model in self._models.models if model.llm and self._with_engines]
        engines = [each for fleet in fleets for each in enumerate(fleet.replicas.values())]
        pages = await asyncio.gather(*(replica.connection.metrics() for _, replica in engines))
        for (index, _), page in zip(engines, pages, strict=True):
            await yield_if_busy()
            # vLLM's label tells a model's engines apart.
            families += [(family, {"engine": str(index)}) for family in text_string_to_metric_families(page)]
        pieces = []
        for _, namesakes in groupby(sorted(families, key=_name), key=_name):
            await yield_if_busy()
            pieces.append(labelled_page(namesakes))
        return b"".join(pieces)


def _name(labelled: tuple[Metric, dict[str, str]]) -> str:
    return labelled[0].name


def probe_routes(models: Router, http: HttpMetrics, with_engines: bool, hides_models: bool) -> APIRouter:
    """`hides_models` says that some key may not learn of every model, so a caller with no key may not either."""
    page = _MetricsPage(models, http, with_engines=with_engines)
    router = APIRouter(tags=["probes"], default_response_class=Response)

    def check(condition: Callable[[Fleet], None]) -> None:
        try:
            models.check_any(condition)
        except EngineUnavailableError:
            if hides_models:
                raise EngineUnavailableError("no model is ready: each is loading, or the log says why not") from None
            raise

    async def health() -> Response:
        """200 while some model could answer a request. Its body has the stages of any replicas that are loading."""
        check(Fleet.check_health)
        stages = {each.name: each.llm.fleet.loading for each in models.models if each.llm and each.llm.fleet.loading}
        return JSONResponse({"loading": stages}) if stages and not hides_models else Response()

    async def alive() -> Response:
        return Response()

    async def ready() -> Response:
        """200 even with no engine up, unless the gateway drains or refuses every engine."""
        check(Fleet.check_accepting)
        return Response()

    async def metrics() -> Response:
        return Response(await page.get(), media_type=METRICS_TYPE)

    answers = {"/health": health, "/ping": health, "/livez": alive, "/readyz": ready, "/metrics": metrics}
    for path, answer in answers.items():
        unready: Any = {503: {"content": {"application/json": {}}}} if answer in (health, ready) else None
        router.get(path, responses=unready)(answer)
        router.head(path, include_in_schema=False)(answer)
    router.post("/ping", include_in_schema=False)(health)
    return router
