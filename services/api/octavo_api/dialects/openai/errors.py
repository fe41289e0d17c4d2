"""Errors in OpenAI's shape."""

from http import HTTPStatus
from typing import Any

import msgspec
from fastapi import Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from octavo_api.errors import EngineUnavailableError, InvalidRequestError, OverloadedError, PoisonedRequestError

# Each with its status and headers. The OpenAI clients obey x-should-retry.
_FLEET_ERRORS: dict[type[Exception], tuple[int, dict[str, str]]] = {
    EngineUnavailableError: (503, {"retry-after": "1"}),
    OverloadedError: (429, {"retry-after": "1"}),
    PoisonedRequestError: (500, {"x-should-retry": "false"}),
}
EXPECTED: tuple[type[Exception], ...] = (*_FLEET_ERRORS, HTTPException, InvalidRequestError, RequestValidationError)


def describe(error: Exception) -> dict[str, Any]:
    param = None
    if isinstance(error, RequestValidationError):
        error = _from_validation(error)
    if isinstance(error, InvalidRequestError):
        status, message, param = error.status, str(error), error.param
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif type(error) in _FLEET_ERRORS:
        status, message = _FLEET_ERRORS[type(error)][0], str(error)
    else:
        status, message = 500, "internal error; the gateway's log has the cause"
    kind = HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error") + "Error"
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}


def _from_validation(error: RequestValidationError) -> InvalidRequestError:
    problem = error.errors()[0]
    if isinstance(cause := problem.get("ctx", {}).get("error"), InvalidRequestError):
        return cause
    if len(problem["loc"]) < 2:
        return InvalidRequestError(None, "the body must be a JSON object")
    field, *inner = problem["loc"][1:]
    if field == "prompt" and inner:  # one complaint for each form that it could have had
        return InvalidRequestError(field, "expected a string, a list of token ids, or a list of either")
    if field == "tool_choice":
        return InvalidRequestError(field, 'expected "none", "auto", "required" or {"function": {"name": ...}}')
    return InvalidRequestError(
        field, problem["msg"].removeprefix("Value error, ") + (f" (at {'.'.join(map(str, inner))})" if inner else "")
    )


def error_response(error: Exception) -> Response:
    body = describe(error)
    headers = error.headers if isinstance(error, HTTPException) else _FLEET_ERRORS.get(type(error), (0, None))[1]
    return Response(msgspec.json.encode(body), body["error"]["code"], headers, "application/json")
