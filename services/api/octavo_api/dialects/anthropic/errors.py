"""Errors in Anthropic's shape."""

from typing import Any

from octavo_api.dialects.openai import errors as openai
from octavo_api.errors import ContextLengthError

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def describe(error: Exception) -> dict[str, Any]:
    message = openai.describe(error)["error"]["message"]
    if isinstance(error, ContextLengthError):  # its clients compact a conversation when they read these words
        message = f"prompt is too long: {message}"
    return {
        "type": "error",
        "error": {"type": _TYPES.get(openai.status_of(error), "invalid_request_error"), "message": message},
    }
