"""The routes for kubelets, load balancers and Prometheus. They need no key."""

import asyncio
import time
from collections.abc import Iterator
from typing import Any

from fastapi import APIRouter, Response
from prometheus_client import generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from octavo_api.fleet.fleet import Fleet
from octavo_api.loop_budget import yield_if_busy
from octavo_runtime.metrics import process_page
from octavo_runtime.status import METRICS_TYPE

PATHS = ("/health", "/ping", "/livez", "/readyz", "/metrics")


class _Merged(Collector):
    """Several engines' metrics as one page, told apart by vLLM's label `engine`."""

    def __init__(self, pages: list[str]) -> None:
        self._pages = pages

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for index, page in enumerate(self._pages):
            for family in text_string_to_metric_families(page):
                merged = families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                for sample in family.samples:
                    merged.samples.append(sample._replace(labels=sample.labels | {"engine": str(index)}))
        yield from families.values()


class _MetricsPage:
    """Scrapes that wait together share one page, so a flood costs little. None gets a page older than itself."""

    def __init__(self, fleet: Fleet, with_engines: bool) -> None:
        self._fleet = fleet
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
        fleet = self._fleet
        await yield_if_busy()
        page = generate_latest(fleet.metrics.registry) + process_page(model_name=fleet.metrics.model_name)
        if self._with_engines:
            pages = await asyncio.gather(*(replica.connection.metrics() for replica in fleet.replicas.values()))
            await yield_if_busy()
            page += generate_latest(_Merged(pages))
        return page


def probe_routes(fleet: Fleet, with_engines: bool) -> APIRouter:
    page = _MetricsPage(fleet, with_engines=with_engines)
    router = APIRouter(tags=["probes"], default_response_class=Response)

    async def health() -> Response:
        """200 while a request could be generated."""
        fleet.check_health()
        return Response()

    async def alive() -> Response:
        return Response()

    async def ready() -> Response:
        """200 even with no engine up, unless the gateway drains or refuses every engine."""
        fleet.check_accepting()
        return Response()

    async def metrics() -> Response:
        return Response(await page.get(), media_type=METRICS_TYPE)

    answers = {"/health": health, "/ping": health, "/livez": alive, "/readyz": ready, "/metrics": metrics}
    for path in PATHS:
        answer = answers[path]
        unready: Any = {503: {"content": {"application/json": {}}}} if answer in (health, ready) else None
        router.get(path, responses=unready)(answer)
        router.head(path, include_in_schema=False)(answer)
    router.post("/ping", include_in_schema=False)(health)
    return router
