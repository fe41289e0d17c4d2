"""The HTTP application: every dialect's routes behind the gate, and errors in the shape of their route's dialect."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from octavo_api.dialects.anthropic import routes as anthropic
from octavo_api.dialects.anthropic import writer as anthropic_writer
from octavo_api.dialects.openai import routes as openai
from octavo_api.dialects.responses import routes as responses
from octavo_api.dialects.retrieval import routes as retrieval
from octavo_api.dialects.trainer import routes as trainer
from octavo_api.generation.router import Router
from octavo_api.http import probes
from octavo_api.http.errors import EXPECTED, cause_to_log, describe, error_response
from octavo_api.http.gate import HUNG_UP, VERSION_HEADER, VISIT, Gate, HttpMetrics, Visit
from octavo_api.settings import ApiSettings
from octavo_api.tenants import Tenants
from octavo_runtime import __version__

_STATELESS = "gateways store nothing, so send the whole conversation to POST /v1/responses each time"
# Routes of OpenAI, Anthropic and vLLM, by how their paths begin, and what to do instead.
_LACKING = {
    "/v1/responses/": _STATELESS,
    "/v1/conversations": _STATELESS,
    "/v1/chat/completions/": "gateways store nothing",
    "/v1/batches": "use `octavo run-batch`",
    "/v1/messages/batches": "use `octavo run-batch`",
    "/invocations": "use /v1/chat/completions",
    "/generate": "use /v1/completions",
    "/inference/v1/abort_requests": "close the request's connection",
    **dict.fromkeys(["/v2/embed", "/pooling"], "use /v1/embeddings"),
    "/classify": "",
    **dict.fromkeys(["/v1/audio/", "/v1/images/", "/v1/realtime", "/v1/videos"], "it serves only text"),
    **dict.fromkeys(
        ["/v1/files", "/v1/uploads", "/v1/vector_stores", "/v1/assistants", "/v1/threads"], "gateways store nothing"
    ),
    **dict.fromkeys(["/v1/moderations", "/v1/fine_tuning"], ""),
    **dict.fromkeys(
        ["/init_weight_transfer_engine", "/get_world_size", "/start_weight_update", "/update_weights"],
        "save the weights, and use /update_weights_from_disk",
    ),
    "/abort_requests": "use /pause and /resume",
    "/release_kv_cache_memory": "use /sleep, and then /wake_up?tags=weights",
    **dict.fromkeys(["/load", "/tokenizer_info", "/collective_rpc"], ""),
}


def _refuse(shut: Mapping[str, str], visit: Visit, error: Exception) -> Response:
    """`shut` has the routes that are switched off, with how to open each."""
    visit.cause = cause_to_log(error)
    if isinstance(error, HTTPException) and error.status_code == 404:
        if visit.path in shut:
            error = HTTPException(404, f"the route {visit.path} is shut: {shut[visit.path]}")
        elif lacking := next(filter(visit.path.startswith, _LACKING), None):
            advice = _LACKING[lacking] and f": {_LACKING[lacking]}"
            error = HTTPException(404, f"Octavo does not have the route {lacking}{advice}")
    return error_response(error, anthropic_writer.describe if visit.path.startswith("/v1/messages") else describe)


async def _answer_error(shut: Mapping[str, str], request: Request, error: Exception) -> Response:
    if isinstance(error, (*EXPECTED, ClientDisconnect)):
        # Its frames hold the body and refer back to it, so they would stay until the collector's rare next run.
        error.__traceback__ = None
        error.__context__ = None
    if isinstance(error, ClientDisconnect):
        return Response(status_code=HUNG_UP)
    return _refuse(shut, request.scope[VISIT], error) if VISIT in request.scope else error_response(error)


def create_app(models: Router, settings: ApiSettings, tenants: Tenants, metrics: HttpMetrics) -> FastAPI:
    app = FastAPI(title="Octavo", version=__version__)
    for route in (*openai.ROUTES, *retrieval.ROUTES, *responses.ROUTES, *anthropic.ROUTES):
        route.add_to(app.router, models)
    app.include_router(openai.model_routes(models))
    hides_models = any(tenant.models is not None for tenant in tenants.all())
    app.include_router(probes.probe_routes(models, metrics, settings.engine_metrics, hides_models=hides_models))
    trainer.add_routes(app, models, settings)
    shut = trainer.shut_paths(settings)
    # A handler for Exception alone would answer the others too, but then log each as a crash.
    for kind in (*EXPECTED, ClientDisconnect, Exception):
        app.add_exception_handler(kind, partial(_answer_error, shut))
    app.add_middleware(
        Gate,
        refuse=partial(_refuse, shut),
        tenants=tenants,
        metrics=metrics,
        root_path=settings.root_path,
        open_paths=probes.PATHS,
    )
    if settings.allowed_origins:  # outermost, since a browser's preflight carries no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=settings.allowed_methods,
            allow_headers=settings.allowed_headers,
            allow_credentials=settings.allow_credentials,
            expose_headers=["retry-after", "x-request-id", VERSION_HEADER],
        )
    _amend_openapi(app, open_paths=probes.PATHS if tenants.requires_key else None)
    return app


def _allow_nulls(schema: dict[str, Any]) -> None:
    for name, field in schema["properties"].items():
        is_required = name in schema.get("required", ())
        is_nullable = {"type": "null"} in field.get("anyOf", ())
        if not is_required and not is_nullable:
            annotations = {key: field.pop(key) for key in ("title", "default") if key in field}
            schema["properties"][name] = {"anyOf": [field, {"type": "null"}], **annotations}


def _require_key(spec: dict[str, Any], open_paths: Collection[str]) -> None:
    spec["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    for path, operations in spec["paths"].items():
        if path not in open_paths:
            for operation in operations.values():
                operation["security"] = [{"key": []}]


def _amend_openapi(app: FastAPI, open_paths: Collection[str] | None) -> None:
    """Add what FastAPI cannot see: a null is an absent field and, given `open_paths`, the others need a key."""
    generate = app.openapi

    def amended() -> dict[str, Any]:
        if app.openapi_schema:  # FastAPI keeps what `generate` returned, which has been amended in place
            return app.openapi_schema
        spec = generate()
        for name, schema in spec["components"]["schemas"].items():
            if name.endswith("Body"):
                _allow_nulls(schema)
        if open_paths is not None:
            _require_key(spec, open_paths)
        return spec

    app.openapi = amended  # type: ignore[method-assign]
