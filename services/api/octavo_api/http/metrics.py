"""Counts of HTTP requests. No label's value is a client's to choose."""

from collections.abc import Iterable
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from octavo_api.tenants import Tenant
from octavo_runtime.metrics import HTTP_SECONDS

_METHODS = ("GET", "HEAD", "POST", "OPTIONS")


class HttpMetrics:
    def __init__(self, registry: CollectorRegistry, model_name: str, tenants: Iterable[Tenant]) -> None:
        self._model_name = model_name
        by_route = ["model_name", "method", "handler"]
        by_tenant = ["model_name", "tenant"]
        self._requests = Counter(
            "http_requests", "Requests, by the class of their status.", [*by_route, "status"], registry=registry
        )
        self._durations = Histogram(
            "http_request_duration_seconds",
            "From a request's head to the end of its reply.",
            by_route,
            buckets=HTTP_SECONDS,
            registry=registry,
        )
        self._responses = Counter(
            "octavo_http_responses", "Requests, by their exact status.", [*by_tenant, "status"], registry=registry
        )
        in_flight = Gauge(
            "octavo_tenant_requests_in_flight",
            "Requests that count towards the tenant's cap.",
            by_tenant,
            registry=registry,
        )
        for tenant in tenants:
            in_flight.labels(model_name, tenant.name).set_function(partial(getattr, tenant, "num_requests"))

    def note(self, method: str, handler: str | None, status: int, tenant: str, seconds: float) -> None:
        """`handler` is the route as it was declared, if the request got as far as one."""
        place = (self._model_name, method if method in _METHODS else "other", handler or "none")
        self._requests.labels(*place, f"{status // 100}xx").inc()
        self._durations.labels(*place).observe(seconds)
        self._responses.labels(self._model_name, tenant, status).inc()
