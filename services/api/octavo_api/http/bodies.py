"""Reading bodies as clients really send them."""

import asyncio
import codecs
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import pydantic_core
from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect

from octavo_api.errors import InvalidRequestError
from octavo_api.http.gate import VISIT
from octavo_api.json_size import MAX_VALUES, count_values, too_many_values
from octavo_api.loop_budget import yield_if_busy
from octavo_api.tenants import Claim

MAX_BODY_BYTES = 32 << 20
BODY_SECONDS = 300
MAX_KEYS = 16384
_QUICK_BYTES = 64 << 10  # a longer body is worth asking whether its client is still there
_BYTES_A_VALUE = 48  # once parsed and validated


def parse_json(data: bytes, name: str) -> Any:
    """NaN and Infinity get through, so that validation can name their field. Nesting past 200 levels does not."""
    try:
        return pydantic_core.from_json(data.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise InvalidRequestError(None, f"{name} is not valid JSON in UTF-8: {error}") from None


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise InvalidRequestError(None, f"the body is larger than {MAX_BODY_BYTES} bytes", status=413)


def _check_keys(fields: object) -> None:
    """pydantic words an error for every wrong key of an object, which takes far longer than parsing it."""
    if not isinstance(fields, dict):
        return
    if len(fields) > MAX_KEYS:
        raise InvalidRequestError(None, f"the body has {len(fields)} fields, and the most is {MAX_KEYS}")
    for name, value in fields.items():
        if isinstance(value, dict) and len(value) > MAX_KEYS:
            raise InvalidRequestError(name, f"it has {len(value)} keys, and no field may have more than {MAX_KEYS}")


class _ParsedRequest(Request):
    """Parsed as JSON whatever its content type, since `curl -d` calls it a form."""

    async def parse(self, claim: Claim, may_be_empty: bool) -> None:
        try:
            async with asyncio.timeout(BODY_SECONDS):
                body = await self._read(claim)
        except TimeoutError:
            raise InvalidRequestError(None, f"the body did not come within {BODY_SECONDS} s", status=408) from None
        num_values = await count_values(body)
        if num_values > MAX_VALUES:
            raise InvalidRequestError(None, too_many_values("the body has"), status=413)
        claim.reserve(len(body) + num_values * _BYTES_A_VALUE)
        async with self._watching_for_hang_up(size=len(body)) as yield_or_give_up:
            await yield_or_give_up()
            # Starlette's own caches, from which FastAPI then reads.
            self._body = body
            self._json = None if may_be_empty and not body else parse_json(body, "the body")
            _check_keys(self._json)
            await yield_or_give_up()  # for the validation

    @asynccontextmanager
    async def _watching_for_hang_up(self, size: int) -> AsyncIterator[Callable[[], Awaitable[None]]]:
        """A task watches, since asking would yield to the loop, and so let several bodies be parsed in one pass."""
        if size <= _QUICK_BYTES:
            yield partial(yield_if_busy, size=size)
            return
        hang_up = asyncio.ensure_future(self.receive())  # after the body, no other message can come

        async def yield_or_give_up() -> None:
            await yield_if_busy(size=size)
            if hang_up.done():
                raise ClientDisconnect

        try:
            await asyncio.sleep(0)  # its client may have gone already
            yield yield_or_give_up
        finally:
            hang_up.cancel()

    async def _read(self, claim: Claim) -> bytes:
        declared_size = self.headers.get("content-length", "")
        if declared_size.isdecimal():
            _check_size(int(declared_size))
        body = bytearray()
        async for chunk in self.stream():
            _check_size(len(body) + len(chunk))
            claim.reserve(len(chunk))
            body += chunk
        await yield_if_busy(size=len(body))
        return bytes(body)


class LenientRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        may_be_empty = not (self.body_field and self.body_field.field_info.is_required())

        async def parse_and_handle(request: Request) -> Response:
            headers = [(name, value) for name, value in request.scope["headers"] if name != b"content-type"]
            request.scope["headers"] = [*headers, (b"content-type", b"application/json")]
            parsed = _ParsedRequest(request.scope, request.receive)
            await parsed.parse(request.scope[VISIT].claim, may_be_empty)
            return await handle(parsed)

        return parse_and_handle
