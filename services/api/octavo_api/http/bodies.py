"""Reading bodies as clients really send them."""

import codecs
from collections.abc import Callable, Coroutine
from typing import Any

import pydantic_core
from fastapi import Request, Response
from fastapi.routing import APIRoute

from octavo_api.errors import InvalidRequestError

MAX_BODY_BYTES = 32 << 20


def parse_json(data: bytes, name: str) -> Any:
    """NaN and Infinity get through, so that validation can name their field. Nesting past 200 levels does not."""
    try:
        return pydantic_core.from_json(data.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise InvalidRequestError(None, f"{name} is not valid JSON in UTF-8: {error}") from None


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise InvalidRequestError(None, f"the body is larger than {MAX_BODY_BYTES} bytes", status=413)


class _ParsedRequest(Request):
    """Parsed as JSON whatever its content type, since `curl -d` calls it a form."""

    async def parse(self) -> None:
        declared_size = self.headers.get("content-length", "")
        if declared_size.isdecimal():
            _check_size(int(declared_size))
        body = bytearray()
        async for chunk in self.stream():
            body += chunk
            _check_size(len(body))
        # Starlette's own caches, from which FastAPI then reads.
        self._body = bytes(body)
        self._json = parse_json(self._body, "the body")


class LenientRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def parse_and_handle(request: Request) -> Response:
            if self.body_field is None:
                return await handle(request)
            headers = [(name, value) for name, value in request.scope["headers"] if name != b"content-type"]
            request.scope["headers"] = [*headers, (b"content-type", b"application/json")]
            parsed = _ParsedRequest(request.scope, request.receive)
            await parsed.parse()
            return await handle(parsed)

        return parse_and_handle
