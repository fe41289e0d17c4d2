"""A small client of any OpenAI-compatible server, for the commands that talk to one."""

import io
import json
import os
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import pydantic_core

from octavo._flags.dotted import json_or_text
from octavo_runtime.errors import StartupError, first_line

_CONNECT_SECONDS = 30
_SILENCE_SECONDS = 600
_KEEP_ALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}  # a minute in all


class ServerError(StartupError):
    pass


class Client:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session = session
        self.url = url.rstrip("/") + ("" if urlsplit(url).path.strip("/") else "/v1")

    async def first_model(self) -> str:
        async with self._call("GET", "/models") as reply:
            return str((await reply.json())["data"][0]["id"])

    async def stream(self, path: str, body: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
        async with self._call("POST", path, body | {"stream": True}) as reply:
            async for line in reply.content:
                if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                    if "error" in (event := json.loads(data)):
                        raise ServerError(_message(data.decode()))
                    yield event

    async def post(self, route: str, body: object) -> tuple[int, dict[str, Any]]:
        """The status and the whole reply, however long it takes. A proxy's error is put in OpenAI's shape."""
        url = self.url.removesuffix("/v1") + route
        patient = aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS)
        # Not `json=`, whose escapes can triple the size of a body that just fits.
        data = aiohttp.BytesIOPayload(io.BytesIO(pydantic_core.to_json(body)), content_type="application/json")
        try:
            async with self._session.post(url, data=data, timeout=patient) as reply:
                text = await reply.text(errors="replace")
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ServerError(f"no answer from {self.url}: {first_line(error)}") from None
        match reply.status, json_or_text(text):
            case (200, dict(parsed)) | (_, {"error": {"message": str(), "type": str()}} as parsed):
                return reply.status, dict(parsed)
            case 200, _:
                raise ServerError(f"no usable answer from {self.url}: it is not a JSON object")
        return reply.status, {"error": {"message": f"{reply.status}: {_message(text)}", "type": "HTTPError"}}

    @asynccontextmanager
    async def _call(self, method: str, path: str, body: object = None) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.request(method, self.url + path, json=body) as reply:
                if reply.status != 200:
                    raise ServerError(f"{reply.status} from {self.url}{path}: {_message(await reply.text())}")
                yield reply
        except (aiohttp.ClientError, LookupError, TimeoutError, ValueError) as error:
            raise ServerError(f"no usable answer from {self.url}{path}: {first_line(error)}") from None


def _message(text: str) -> str:
    try:
        return str(json.loads(text)["error"]["message"])
    except (LookupError, TypeError, ValueError):
        return " ".join(text.split())[:200]


def _probing_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """A machine that loses its power closes no connection, so only TCP's probes find that it has gone."""
    connection = socket.socket(*address[:3])
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name in _KEEP_ALIVE.keys() & vars(socket):
        connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEP_ALIVE[name])
    return connection


@asynccontextmanager
async def connect(url: str, api_key: str | None) -> AsyncIterator[Client]:
    key = api_key or os.environ.get("OPENAI_API_KEY")
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, socket_factory=_probing_socket),
        headers={"authorization": f"Bearer {key}"} if key else {},
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=_SILENCE_SECONDS),
        read_bufsize=1 << 20,
    ) as session:
        yield Client(session, url)
