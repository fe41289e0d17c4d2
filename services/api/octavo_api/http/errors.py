"""What a client and the log are told of an error. A dialect with no shape of its own for errors has OpenAI's."""

import re
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Any, NamedTuple

import msgspec
from fastapi import Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from octavo_api import errors
from octavo_api.errors import ContextLengthError, InvalidRequestError

_FLEET_ERRORS: dict[type[Exception], tuple[int, dict[str, str]]] = {
    errors.EngineUnavailableError: (503, {"retry-after": "1"}),
    errors.ModelError: (500, {"x-should-retry": "false"}),
    errors.OverloadedError: (429, {"retry-after": "1"}),
    errors.PoisonedRequestError: (500, {"x-should-retry": "false"}),  # the OpenAI clients obey this
}
# The errors that are no bug of ours, and whose messages a client may see.
EXPECTED: tuple[type[Exception], ...] = (*_FLEET_ERRORS, HTTPException, InvalidRequestError, RequestValidationError)

_MAX_MESSAGE_CHARACTERS = 1000  # since a message may quote the request
_MAX_PARAM_CHARACTERS = 100
_QUOTATION = re.compile(r"""(?<!\w)(['"`])(?:\\.|(?!\1).)*\1?""", re.DOTALL)


class Failure(NamedTuple):
    status: int
    message: str
    param: str | None = None
    headers: Mapping[str, str] | None = None


def failure_of(error: Exception) -> Failure:
    if isinstance(error, RequestValidationError):
        error = _from_validation(error)
    if isinstance(error, InvalidRequestError):
        return Failure(error.status, _clipped(str(error)), error.param and _clipped(error.param, _MAX_PARAM_CHARACTERS))
    if isinstance(error, HTTPException):
        return Failure(error.status_code, _clipped(error.detail), headers=error.headers)
    if type(error) in _FLEET_ERRORS:
        status, headers = _FLEET_ERRORS[type(error)]
        return Failure(status, _clipped(str(error)), headers=headers)
    return Failure(500, "internal error; the gateway's log has the cause")


def describe(error: Exception) -> dict[str, Any]:
    status, message, param, _ = failure_of(error)
    kind = HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error") + "Error"  # such as BadRequestError
    code = "context_length_exceeded" if isinstance(error, ContextLengthError) else status
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def error_response(error: Exception, describe_as: Callable[[Exception], object] = describe) -> Response:
    status, _, _, headers = failure_of(error)
    return Response(msgspec.json.encode(describe_as(error)), status, headers, media_type="application/json")


def cause_to_log(error: Exception) -> str:
    """Without what may be a user's text: quotations, keys, and a template's or parser's words after a colon."""
    if isinstance(error, RequestValidationError):
        error = _from_validation(error)
    failure = failure_of(error)
    if not isinstance(error, InvalidRequestError):
        return failure.message
    unquoted = _QUOTATION.sub("...", error.problem[:_MAX_MESSAGE_CHARACTERS])
    problem = re.split(r": | \(at ", unquoted, maxsplit=1)[0]
    return f"{failure.param}: {problem}" if failure.param else problem


def _clipped(text: str, most: int = _MAX_MESSAGE_CHARACTERS) -> str:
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
