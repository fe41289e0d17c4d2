"""What every request passes on its way to a route: the key, its tenant's cap, and the records of its end."""

import logging
import time
import uuid
from collections.abc import Awaitable, Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import partial
from urllib.parse import quote

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from octavo_api.errors import OverloadedError
from octavo_api.generation.call import Call
from octavo_api.generation.router import ServedModel
from octavo_api.http.streaming import DIRECT_SEND
from octavo_api.loop_budget import yield_if_busy
from octavo_api.tenants import Claim, Tenant, Tenants
from octavo_api.threads import TENANT
from octavo_runtime.metrics import HTTP_SECONDS, ModelMetrics

log = logging.getLogger("octavo_api.requests")

HUNG_UP = 499  # nginx's status for a client that left before its reply began
VISIT = "octavo.visit"  # the scope's key for a Visit, which a probe does not have
VERSION_HEADER = "x-weight-version"
_MAX_LOGGED_PATH = 100
_METHODS = ("GET", "HEAD", "POST", "OPTIONS")
_NOBODY = Tenant(name="", max_bytes=0, models=frozenset())  # until a request's key has been found


class HttpMetrics(ModelMetrics):
    """Counts of HTTP requests. No label's value is a client's to choose."""

    def __init__(self, registry: CollectorRegistry, model_name: str, tenants: Iterable[Tenant]) -> None:
        super().__init__(registry, model_name)
        route = "method", "handler"
        self._requests = self._add(
            Counter, "http_requests", "Requests, by the class of their status.", *route, "status"
        )
        span = "From a request's head to the end of its reply."
        self._durations = self._add(Histogram, "http_request_duration_seconds", span, *route, buckets=HTTP_SECONDS)
        self._responses = self._add(
            Counter, "octavo_http_responses", "Requests, by their exact status.", "tenant", "status"
        )
        self._in_flight = self._add(
            Gauge, "octavo_tenant_requests_in_flight", "Requests that count towards the tenant's cap.", "tenant"
        )
        self._tenants = list(tenants)
        self.set_default_label(model_name)

    def set_default_label(self, model_name: str) -> None:
        """For the tenants' requests in flight, and for requests that reach no model."""
        self.model_name = model_name
        self._in_flight.clear()
        for tenant in self._tenants:
            self._in_flight.labels(model_name, tenant.name).set_function(partial(getattr, tenant, "num_requests"))

    def note(self, method: str, handler: str | None, status: int, tenant: str, seconds: float, model: str = "") -> None:
        """`handler` is the route as it was declared, if the request got as far as one."""
        model = model or self.model_name
        place = (model, method if method in _METHODS else "other", handler or "none")
        self._requests.labels(*place, f"{status // 100}xx").inc()
        self._durations.labels(*place).observe(seconds)
        self._responses.labels(model, tenant, status).inc()


@dataclass
class Visit:
    """One request, from its head to the end of its reply."""

    path: str  # without the root path
    began: float = field(default_factory=time.monotonic)
    tenant: Tenant = _NOBODY
    is_admin: bool = False
    claim: Claim | None = None  # which only a POST has
    request_id: str = ""
    status: int = HUNG_UP
    cause: str = ""  # of its refusal
    has_ended: bool = False
    call: Call | None = None  # if a model is to make its reply
    model: ServedModel | None = None

    def hold(self, model: ServedModel) -> None:
        """Keep the model until the reply has ended, even if it is removed meanwhile."""
        self.model = model
        model.num_requests += 1


@dataclass
class Gate:
    """Middleware. Only `open_paths` need no key, so that a new route is guarded by default."""

    app: ASGIApp
    refuse: Callable[[Visit, Exception], ASGIApp]
    tenants: Tenants
    metrics: HttpMetrics
    root_path: str
    open_paths: Collection[str]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = self._locate(scope)
        if path in self.open_paths:
            await self.app(scope, receive, send)
            return
        visit = Visit(path=path)
        scope[VISIT] = visit
        scope[DIRECT_SEND] = send

        def note_and_send(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                visit.status = message["status"]
                if visit.status == 200 and visit.call and (version := visit.call.weight_version()):
                    message["headers"] = [*message["headers"], (VERSION_HEADER.encode(), quote(version).encode())]
            elif not message.get("more_body"):  # now, since the client may send its next request at once
                self._end(visit, scope)
            return send(message)

        try:
            await yield_if_busy()
            await self._admit(visit, scope)(scope, receive, note_and_send)
        except Exception:
            visit.status = 500
            raise
        finally:
            self._end(visit, scope)

    def _locate(self, scope: Scope) -> str:
        """The path of the route. A proxy may have stripped the root path or not, and the router sees it added."""
        path: str = scope["path"]
        if path.startswith(self.root_path + "/"):
            path = path.removeprefix(self.root_path)
        scope["root_path"] = self.root_path
        scope["path"] = self.root_path + path
        return path

    def _admit(self, visit: Visit, scope: Scope) -> ASGIApp:
        """What answers the request: the routes, or a refusal."""
        headers = Headers(scope=scope)
        visit.request_id = headers.get("x-request-id", "")[:256] or uuid.uuid4().hex
        try:
            tenant = self._find_tenant(headers)
            visit.tenant = tenant
            visit.is_admin = tenant is self.tenants.admin
            TENANT.set(tenant.name)
            if scope["method"] == "POST":
                visit.claim = Claim(tenant)
        except (HTTPException, OverloadedError) as error:
            return self.refuse(visit, error)
        return self.app

    def _find_tenant(self, headers: Headers) -> Tenant:
        given = [headers.get("authorization", "")]
        if "x-api-key" in headers:  # as Anthropic's clients send it
            given.append(f"Bearer {headers['x-api-key']}")
        found = list(filter(None, map(self.tenants.find, given)))
        if not found:
            raise HTTPException(401, "the API key is missing or wrong", headers={"www-authenticate": "Bearer"})
        return next((tenant for tenant in found if tenant is self.tenants.admin), found[0])

    def _end(self, visit: Visit, scope: Scope) -> None:
        if visit.has_ended:
            return
        visit.has_ended = True
        if visit.claim:
            visit.claim.release()
        if visit.model:
            visit.model.num_requests -= 1
        seconds = time.monotonic() - visit.began
        method = scope["method"]
        handler = getattr(scope.get("route"), "path", None)
        model = visit.model.name if visit.model else ""
        self.metrics.note(method, handler, visit.status, tenant=visit.tenant.name, seconds=seconds, model=model)
        if visit.status == HUNG_UP and not (visit.call and visit.call.siblings):  # one that has run logs its own end
            visit.cause = "the client left before the request was ready to run"
        if visit.cause:
            path = visit.path[:_MAX_LOGGED_PATH]
            fields = {
                "request_id": visit.request_id,
                "tenant": visit.tenant.name,
                "method": method,
                "path": path,
                "status": visit.status,
                "seconds": round(seconds, 4),
            }
            log.info("refused %s %s with %d: %s", method, path, visit.status, visit.cause, extra=fields)
