"""Reading bodies as clients really send them."""

from collections.abc import Callable, Coroutine
from typing import Any

import pydantic_core
from fastapi import Request, Response
from fastapi.routing import APIRoute

from octavo_api.errors import InvalidRequestError

MAX_BODY_BYTES = 64 << 20


class _ParsedRequest(Request):
    """Parsed as JSON whatever its content type, since `curl -d` calls it a form."""

    async def parse(self) -> None:
        body = bytearray()
        async for chunk in self.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise InvalidRequestError(None, f"the body is larger than {MAX_BODY_BYTES} bytes", 413)
        self._body = bytes(body)
        try:
            # NaN and Infinity get through, so that validation can name their field.
            self._json = pydantic_core.from_json(self._body.removeprefix(b"\xef\xbb\xbf"))
        except ValueError as error:
            raise InvalidRequestError(None, f"the body is not valid JSON in UTF-8: {error}") from None


class LenientRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def parse_and_handle(request: Request) -> Response:
            if self.body_field is None:
                return await handle(request)
            headers = [header for header in request.scope["headers"] if header[0] != b"content-type"]
            request.scope["headers"] = [*headers, (b"content-type", b"application/json")]
            parsed = _ParsedRequest(request.scope, request.receive)
            await parsed.parse()
            return await handle(parsed)

        return parse_and_handle
