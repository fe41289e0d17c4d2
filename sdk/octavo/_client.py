"""A small client of any OpenAI-compatible server, for the commands that talk to one."""

import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from octavo_runtime.errors import StartupError, first_line

_SILENCE_SECONDS = 600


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


@asynccontextmanager
async def connect(url: str, api_key: str | None) -> AsyncIterator[Client]:
    key = api_key or os.environ.get("OPENAI_API_KEY")
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"authorization": f"Bearer {key}"} if key else {},
        timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=_SILENCE_SECONDS),
        read_bufsize=1 << 20,
    ) as session:
        yield Client(session, url)
