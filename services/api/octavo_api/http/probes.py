"""The routes for kubelets, load balancers and Prometheus. They need no key."""

import asyncio
import time
from typing import Any

from fastapi import APIRouter, Response
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from octavo_api.fleet.fleet import Fleet
from octavo_api.loop_budget import yield_if_busy
from octavo_runtime.metrics import labelled_page, process_page
from octavo_runtime.status import METRICS_TYPE

PATHS = ("/health", "/ping", "/livez", "/readyz", "/metrics")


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
            by_engine = enumerate(map(text_string_to_metric_families, pages))  # vLLM's label tells them apart
            page += labelled_page((each, {"engine": str(index)}) for index, families in by_engine for each in families)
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
    for path, answer in answers.items():
        unready: Any = {503: {"content": {"application/json": {}}}} if answer in (health, ready) else None
        router.get(path, responses=unready)(answer)
        router.head(path, include_in_schema=False)(answer)
    router.post("/ping", include_in_schema=False)(health)
    return router
