"""HTTP's own concerns: reading bodies as clients really send them, errors in OpenAI's shape, streams and hang-ups."""

import asyncio
import hmac
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Sequence
from contextlib import aclosing
from http import HTTPStatus
from typing import Any

import msgspec
import pydantic_core
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from octavo_api.errors import EngineUnavailableError, InvalidRequestError

MAX_BODY_BYTES = 64 << 20

_encode = msgspec.json.Encoder().encode
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def json_response(content: object, status: int = 200) -> Response:
    return Response(_encode(content), status, media_type="application/json")


def _describe(error: Exception) -> dict[str, Any]:
    param = None
    if isinstance(error, RequestValidationError):
        error = _from_validation(error)
    if isinstance(error, InvalidRequestError):
        status, message, param = error.status, str(error), error.param
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, EngineUnavailableError):
        status, message = 503, str(error)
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
    return InvalidRequestError(field, problem["msg"] + (f" (at {'.'.join(map(str, inner))})" if inner else ""))


def error_response(error: Exception) -> Response:
    body = _describe(error)
    return json_response(body, body["error"]["code"])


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
            if request.method != "POST":
                return await handle(request)
            headers = [header for header in request.scope["headers"] if header[0] != b"content-type"]
            request.scope["headers"] = [*headers, (b"content-type", b"application/json")]
            parsed = _ParsedRequest(request.scope, request.receive)
            await parsed.parse()
            return await handle(parsed)

        return parse_and_handle


class RequireKey:
    """Middleware that denies every path but the open ones, so that a new route is guarded by default."""

    def __init__(self, app: ASGIApp, keys: Sequence[str], open_paths: Sequence[str]) -> None:
        self._app, self._keys, self._open_paths = app, [key.encode() for key in keys], open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] != "lifespan" and scope["path"] not in self._open_paths:
            scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
            matches = [hmac.compare_digest(token.encode("latin-1"), key) for key in self._keys]
            if scheme.lower() != "bearer" or not any(matches):
                app = error_response(HTTPException(401, "the API key is missing or wrong"))
        await app(scope, receive, send)


async def _unless_client_leaves(work: Awaitable[None], receive: Receive) -> None:
    """Cancel `work` on a hang-up, which a failed write would reveal too late or never."""

    async def hang_up() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.ensure_future(work), asyncio.create_task(hang_up())
    watching.add_done_callback(lambda _: working.cancel())
    try:
        await asyncio.wait([working])
    finally:
        watching.cancel()
    if not working.cancelled():
        working.result()


class LateResponse(Response):
    """A JSON body that takes a while to make."""

    def __init__(self, make: Callable[[], Awaitable[object]]) -> None:
        super().__init__()
        self._make = make

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def respond() -> None:
            await json_response(await self._make())(scope, receive, send)

        await _unless_client_leaves(respond(), receive)


class EventStream(Response):
    def __init__(self, events: AsyncGenerator[object, None]) -> None:
        super().__init__()
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _unless_client_leaves(self._respond(send), receive)

    async def _respond(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        ending = b"data: [DONE]\n\n"
        try:
            async with aclosing(self._events) as events:
                async for event in events:
                    await send(
                        {"type": "http.response.body", "body": b"data: %b\n\n" % _encode(event), "more_body": True}
                    )
        except (EngineUnavailableError, InvalidRequestError) as error:
            ending = b"data: %b\n\n" % _encode(_describe(error)) + ending
        await send({"type": "http.response.body", "body": ending})
