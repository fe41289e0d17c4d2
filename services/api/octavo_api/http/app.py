from fastapi import FastAPI, Request, Response
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from octavo_api.dialects.anthropic.routes import MessagesRoutes
from octavo_api.dialects.errors import error_response
from octavo_api.dialects.openai.errors import EXPECTED, cause_to_log
from octavo_api.dialects.openai.generation import Generation
from octavo_api.dialects.openai.routes import Routes
from octavo_api.dialects.responses.routes import ResponsesRoutes
from octavo_api.dialects.retrieval.replies import Retrieval
from octavo_api.dialects.retrieval.routes import RetrievalRoutes
from octavo_api.generation.async_llm import AsyncLLM
from octavo_api.http import probes
from octavo_api.http.gate import HUNG_UP, Gate, visit_of
from octavo_api.http.metrics import HttpMetrics
from octavo_api.http.openapi import amend_openapi
from octavo_api.settings import ApiSettings
from octavo_api.tenants import Tenants
from octavo_runtime import __version__


async def _answer_error(request: Request, error: Exception) -> Response:
    if isinstance(error, (*EXPECTED, ClientDisconnect)):
        # Its frames hold the body and refer back to it, so they would stay until the collector's rare next run.
        error.__traceback__ = None
        error.__context__ = None
    if isinstance(error, ClientDisconnect):
        return Response(status_code=HUNG_UP)
    if visit := visit_of(request.scope):
        visit.cause = cause_to_log(error)
    return error_response(error, visit.path if visit else "")


def create_app(llm: AsyncLLM, settings: ApiSettings, tenants: Tenants, metrics: HttpMetrics) -> FastAPI:
    app = FastAPI(title="Octavo", version=__version__)
    app.include_router(Routes(llm, model=settings.model, names=settings.served_model_name).router())
    names = settings.served_model_name or [settings.model]
    app.include_router(RetrievalRoutes(Retrieval(llm, names)).router())
    generation = Generation(llm, names)
    app.include_router(ResponsesRoutes(generation).router())
    app.include_router(MessagesRoutes(llm, generation).router())
    app.include_router(probes.probe_routes(llm.fleet, with_engines=settings.engine_metrics))
    # A handler for Exception alone would answer the others too, but then log each as a crash.
    for kind in (*EXPECTED, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _answer_error)
    app.add_middleware(Gate, tenants=tenants, metrics=metrics, root_path=settings.root_path, open_paths=probes.PATHS)
    if settings.allowed_origins:  # outermost, since a browser's preflight carries no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=settings.allowed_methods,
            allow_headers=settings.allowed_headers,
            allow_credentials=settings.allow_credentials,
            expose_headers=["retry-after", "x-request-id"],
        )
    amend_openapi(app, open_paths=probes.PATHS if tenants.requires_key else None)
    return app
