from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from octavo_api.async_llm import AsyncLLM
from octavo_api.errors import EngineUnavailableError, InvalidRequestError
from octavo_api.http.routes import PROBES, Routes
from octavo_api.http.transport import RequireKey, error_response
from octavo_api.settings import ApiSettings
from octavo_runtime import __version__

# A handler for Exception alone would answer these too, but then log each as a crash.
_EXPECTED = (ClientDisconnect, EngineUnavailableError, HTTPException, InvalidRequestError, RequestValidationError)


async def _answer_error(request: Request, error: Exception) -> Response:
    return error_response(error)


def create_app(llm: AsyncLLM, settings: ApiSettings) -> FastAPI:
    app = FastAPI(title="Octavo", version=__version__)
    app.include_router(Routes(llm, settings.model, settings.served_model_name or [settings.model]).router())
    for kind in (*_EXPECTED, Exception):
        app.add_exception_handler(kind, _answer_error)
    if settings.api_key:
        app.add_middleware(RequireKey, keys=settings.api_key, open_paths=PROBES)
    return app
