"""A small client of any OpenAI-compatible server, for the commands that talk to one."""

import io
import json
import os
import socket
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from itertools import pairwise, product
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import msgspec
import pydantic_core
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from octavo._flags.dotted import json_or_text
from octavo_runtime.errors import StartupError, first_line

_CONNECT_SECONDS = 30
_SILENCE_SECONDS = 600
_METRICS_TIMEOUT = aiohttp.ClientTimeout(total=10)
_KEEP_ALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}  # a minute in all
_MALFORMED = (AttributeError, LookupError, TypeError, ValueError, msgspec.DecodeError)  # from reading a reply

COMPLETIONS, CHAT, EMBEDDINGS, RERANK = "/completions", "/chat/completions", "/embeddings", "/rerank"
STREAMED = (COMPLETIONS, CHAT)
_TASKS = {COMPLETIONS: "generate", CHAT: "generate", EMBEDDINGS: "embed", RERANK: "score"}
# The smallest request for each route.
_PROBES: dict[str, dict[str, Any]] = {
    COMPLETIONS: {"prompt": "a", "max_tokens": 1},
    CHAT: {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1},
    EMBEDDINGS: {"input": "a"},
    RERANK: {"query": "a", "documents": ["a"]},
}


class ServerError(StartupError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass
class Timing:
    """One request as its client saw it. Times are seconds, counted from `start`."""

    start: float
    latency: float = 0
    queue_time: float = 0  # before `start`, behind the client's own limit
    chunk_times: list[float] = field(default_factory=list)  # of the chunks that said something
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    texts: int = 0  # that were embedded or scored
    text: str = ""
    finish_reason: str | None = None
    error: str = ""

    @property
    def ttft(self) -> float:
        return self.chunk_times[0] if self.chunk_times else 0

    @property
    def tpot(self) -> float:
        """The mean time for a token after the first, or 0 if there is none."""
        return (self.latency - self.ttft) / (self.output_tokens - 1) if self.output_tokens > 1 else 0

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.chunk_times)]


class _Pooled(msgspec.Struct):
    """A reply of vectors or scores. They are left unparsed, or the client would be the bottleneck."""

    data: list[msgspec.Raw] = []
    usage: dict[str, Any] | None = None


class Client:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session = session
        self.url = url.rstrip("/") + ("" if urlsplit(url).path.strip("/") else "/v1")

    async def models(self) -> dict[str, object]:
        """Each with its task, which only Octavo gives."""
        async with self._call("GET", "/models") as reply:
            return {str(card["id"]): card.get("task") for card in (await reply.json())["data"]}

    async def metrics(self) -> list[Sample]:
        """Empty if the server does not publish Prometheus's page."""
        url = self.url.removesuffix("/v1") + "/metrics"
        with suppress(aiohttp.ClientError, TimeoutError, ValueError):
            async with self._session.get(url, raise_for_status=True, timeout=_METRICS_TIMEOUT) as reply:
                families = text_string_to_metric_families(await reply.text())
            return [sample for family in families for sample in family.samples]
        return []

    async def probe(self, model: str, route: str) -> None:
        """Raises unless the model serves the route."""
        async with self._call("POST", route, _PROBES[route] | {"model": model}) as reply:
            await reply.read()

    async def find_model(self, name: str | None, routes: Sequence[str]) -> tuple[str, str]:
        """The first model that serves the earliest of `routes`. A probe may wake a model, so few are sent."""
        tasks = {name: None} if name else await self.models()
        pairs = list(product(routes, sorted(tasks, key=lambda model: tasks[model] is None)))  # those may have failed
        # If no task suits, the server's refusal says why. An embedder can also rerank.
        candidates = [(route, model) for route, model in pairs if tasks[model] in (None, _TASKS[route])] or pairs
        refusals = []
        for route, model in candidates:
            try:
                if len(candidates) > 1:
                    await self.probe(model, route)
                return model, route
            except ServerError as error:
                if error.status in (None, 429):  # which says nothing of the model
                    raise
                refusals.append(error)
        raise refusals[0] if refusals else ServerError(f"{self.url}/models lists no model")

    async def timed(
        self, route: str, body: dict[str, Any], on_delta: Callable[[dict[str, Any]], None] = lambda delta: None
    ) -> Timing:
        timing = Timing(time.perf_counter())
        streaming = {"stream": True, "stream_options": {"include_usage": True}} if route in STREAMED else {}
        async with self._call("POST", route, body | streaming) as reply:
            if streaming:
                usage = await _read_stream(reply, timing, on_delta)
            else:
                pooled = msgspec.json.decode(await reply.read(), type=_Pooled)
                usage = pooled.usage or {}
                timing.texts = len(pooled.data or body["documents"])
            timing.latency = time.perf_counter() - timing.start
            timing.prompt_tokens = usage.get("prompt_tokens") or (0 if streaming else usage.get("total_tokens", 0))
            timing.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
            timing.output_tokens = usage.get("completion_tokens") or len(timing.chunk_times)
        return timing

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
                    cause = _message(await reply.text(errors="replace"))
                    raise ServerError(f"{reply.status} from {self.url}{path}: {cause}", reply.status)
                yield reply
        except (aiohttp.ClientError, TimeoutError, *_MALFORMED) as error:
            raise ServerError(f"no usable answer from {self.url}{path}: {first_line(error)}") from None


async def _read_stream(
    reply: aiohttp.ClientResponse, timing: Timing, on_delta: Callable[[dict[str, Any]], None]
) -> dict[str, Any]:
    """Notes the chunks in `timing`, and returns the usage."""
    usage: dict[str, Any] = {}
    async for line in reply.content:
        if not line.startswith(b"data:") or (data := line[5:].strip()) == b"[DONE]":
            continue
        if "error" in (event := json.loads(data)):
            raise ServerError(_message(data.decode()))
        usage = event.get("usage") or usage
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {"content": choice.get("text")}
            timing.finish_reason = choice.get("finish_reason") or timing.finish_reason
            says_something = any(value for name, value in delta.items() if name != "role")
            if says_something or (timing.finish_reason and not timing.chunk_times):
                timing.chunk_times.append(time.perf_counter() - timing.start)
            timing.text += delta.get("content") or ""
            on_delta(delta)
    if not timing.finish_reason:
        raise ServerError("the stream ended with no finish_reason")
    return usage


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
