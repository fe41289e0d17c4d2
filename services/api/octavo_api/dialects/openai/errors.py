"""Errors in OpenAI's shape."""

import re
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, NamedTuple

import msgspec
from fastapi import Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from octavo_api.errors import (
    ContextLengthError,
    EngineUnavailableError,
    InvalidRequestError,
    ModelError,
    OverloadedError,
    PoisonedRequestError,
)


class _Answer(NamedTuple):
    status: int
    headers: dict[str, str]


_FLEET_ERRORS: dict[type[Exception], _Answer] = {
    EngineUnavailableError: _Answer(503, {"retry-after": "1"}),
    ModelError: _Answer(500, {"x-should-retry": "false"}),
    OverloadedError: _Answer(429, {"retry-after": "1"}),
    PoisonedRequestError: _Answer(500, {"x-should-retry": "false"}),  # the OpenAI clients obey this
}
# The errors that are no bug of ours, and whose messages a client may see.
EXPECTED: tuple[type[Exception], ...] = (*_FLEET_ERRORS, HTTPException, InvalidRequestError, RequestValidationError)

_MAX_MESSAGE_CHARACTERS = 1000  # since a message may quote the request
_MAX_PARAM_CHARACTERS = 100
_QUOTATION = re.compile(r"""(?<!\w)(['"`])(?:\\.|(?!\1).)*\1?""", re.DOTALL)


def status_of(error: Exception) -> int:
    if isinstance(error, RequestValidationError):
        error = _from_validation(error)
    if isinstance(error, InvalidRequestError):
        return error.status
    if isinstance(error, HTTPException):
        return error.status_code
    return _FLEET_ERRORS[type(error)].status if type(error) in _FLEET_ERRORS else 500


def describe(error: Exception) -> dict[str, Any]:
    param = None
    if isinstance(error, RequestValidationError):
        error = _from_validation(error)
    if isinstance(error, InvalidRequestError):
        message = str(error)
        param = error.param and _clipped(error.param, _MAX_PARAM_CHARACTERS)
    elif isinstance(error, HTTPException):
        message = error.detail
    elif type(error) in _FLEET_ERRORS:
        message = str(error)
    else:
        message = "internal error; the gateway's log has the cause"
    status = status_of(error)
    kind = HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error") + "Error"  # such as BadRequestError
    code = "context_length_exceeded" if isinstance(error, ContextLengthError) else status
    message = _clipped(message, _MAX_MESSAGE_CHARACTERS)
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def cause_to_log(error: Exception) -> str:
    """Without what may be a user's text: quotations, keys, and a template's or parser's words after a colon."""
    if isinstance(error, RequestValidationError):
        error = _from_validation(error)
    described = describe(error)["error"]
    if not isinstance(error, InvalidRequestError):
        return str(described["message"])
    unquoted = _QUOTATION.sub("...", error.problem[:_MAX_MESSAGE_CHARACTERS])
    problem = re.split(r": | \(at ", unquoted, maxsplit=1)[0]
    return f"{described['param']}: {problem}" if error.param else problem


def _clipped(text: str, most: int) -> str:
    return text if len(text) <= most else text[:most] + "..."


def _from_validation(error: RequestValidationError) -> InvalidRequestError:
    problem = error.errors()[0]
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, InvalidRequestError):  # raised by a validator of ours
        return cause
    path = problem["loc"][1:]  # after "body"
    if not path:
        return InvalidRequestError(None, "the body must be a JSON object")
    field, *inner = path
    if field == "prompt" and inner:  # one complaint for each form that it could have had
        return InvalidRequestError(field, "expected a string, a list of token ids, or a list of either")
    if field == "tool_choice" and problem["type"] == "literal_error" and "'required'" in problem["msg"]:
        return InvalidRequestError(field, 'expected "none", "auto", "required" or {"function": {"name": ...}}')
    message = problem["msg"].removeprefix("Value error, ")
    if inner:
        message += f" (at {'.'.join(map(str, inner))})"
    return InvalidRequestError(field, message)


def stream_ending(error: Exception | None) -> bytes:
    last = b"data: %b\n\n" % msgspec.json.encode(describe(error)) if error else b""
    return last + b"data: [DONE]\n\n"


def error_response(error: Exception, describe_as: Callable[[Exception], object] = describe) -> Response:
    headers = None
    if isinstance(error, HTTPException):
        headers = error.headers
    elif type(error) in _FLEET_ERRORS:
        headers = _FLEET_ERRORS[type(error)].headers
    return Response(
        msgspec.json.encode(describe_as(error)),
        status_code=status_of(error),
        headers=headers,
        media_type="application/json",
    )
