"""Errors in Anthropic's shape."""

from typing import Any

from octavo_api.dialects.openai import errors as openai

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def describe(error: Exception) -> dict[str, Any]:
    problem = openai.describe(error)["error"]
    message = problem["message"]
    if "maximum context length" in message:  # its clients compact a conversation when they read these words
        message = f"prompt is too long: {message}"
    return {
        "type": "error",
        "error": {"type": _TYPES.get(problem["code"], "invalid_request_error"), "message": message},
    }
