"""What a dialect gives the application: routes, each with a handler that takes a body and returns its reply."""

import secrets
import string
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable
from functools import partial
from typing import Any, Literal, NamedTuple

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict

from octavo_api.generation.aliases import conversation_key
from octavo_api.generation.call import Call
from octavo_api.generation.router import Router, Task
from octavo_api.generation.run import Run
from octavo_api.http.bodies import LenientRoute
from octavo_api.http.gate import VISIT
from octavo_api.http.streaming import Abandonable, EventStream, id_header, long_json_response

Json = dict[str, Any]  # in a reply, an iterator may stand for a list
Reply = Json | EventStream


def random_code(length: int = 9) -> str:
    """For the ids within a reply."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(length))


class Writer(ABC):
    """Writes a run in one dialect's shapes."""

    def __init__(self, run: Run) -> None:
        self.run = run

    async def reply(self) -> Reply:
        if not self.run.is_streamed:
            return await self.whole()
        return EventStream(self.chunks(), id_header(self.run.call.id), ending=self.ending, opening=self.opening)

    @abstractmethod
    async def whole(self) -> Json: ...

    @abstractmethod
    def chunks(self) -> AsyncGenerator[bytes, None]: ...

    @abstractmethod
    def opening(self) -> bytes:
        """What a stream can send while it waits for its first output. It is empty once that has been sent."""

    @abstractmethod
    def ending(self, error: Exception | None) -> bytes: ...


class ReplySchema(BaseModel):
    """A reply as `/openapi.json` describes it. For speed, replies are built as dicts; a test holds the two together."""

    model_config = ConfigDict(extra="forbid")


class Problem(ReplySchema):
    message: str
    type: str
    param: str | None
    code: int | Literal["context_length_exceeded"]


class Error(ReplySchema):
    error: Problem


def responses(
    reply: type[BaseModel], streams: bool = False, error: type[BaseModel] = Error
) -> dict[int | str, dict[str, Any]]:
    """A route's `responses`, as FastAPI takes them."""
    success: Json = {"model": reply}
    if streams:
        events = {"description": "With `stream`: the reply as server-sent events."}
        success["content"] = {"text/event-stream": {"schema": events}}
    return {
        200: success,
        "4XX": {"model": error, "description": "The request is wrong, or the queue is full (429)."},
        "5XX": {"model": error, "description": "No replica is ready (503), or the request crashes them (500)."},
    }


class Route(NamedTuple):
    """For POST. `run-batch` calls the same handlers, with no HTTP."""

    path: str
    handle: Callable[[Any, Call], Awaitable[Reply]]
    body: type[BaseModel]
    reply: type[BaseModel]
    streams: bool = False
    error: type[BaseModel] = Error
    is_alias: bool = False  # which `/openapi.json` leaves out
    in_batches: bool = True
    reports_aborts: bool = False  # its replies have the finish reason "abort"
    task: Task | None = "generate"  # what it needs of a model; None if any will do

    def add_to(self, router: APIRouter, models: Router) -> None:
        async def endpoint(body: self.body, http: Request) -> Response:  # type: ignore[name-defined]
            visit = http.scope[VISIT]
            fields = await http.json()
            key = partial(conversation_key, fields, await http.body())
            call_id = visit.request_id
            if isinstance(own_id := fields.get("request_id"), str) and own_id:  # a refusal is logged under it
                visit.request_id = own_id[:256]

            async def respond() -> Response:
                arrived = time.monotonic()
                model, name = await models.find(body.model, visit.tenant, self.task, key)
                visit.hold(model)
                call = Call.to(await model.until_loaded(), name, claim=visit.claim, id=call_id, headers=http.headers)
                call.arrived = arrived
                call.reports_aborts = self.reports_aborts
                visit.call = call
                reply = await self.handle(body, call)
                if isinstance(reply, EventStream):
                    return reply
                return await long_json_response(reply, headers=id_header(call.id) if "id" in reply else None)

            return Abandonable(respond)

        router.add_api_route(
            self.path,
            endpoint,
            methods=["POST"],
            name=self.handle.__name__,
            responses=responses(self.reply, streams=self.streams, error=self.error),
            include_in_schema=not self.is_alias,
            route_class_override=LenientRoute,
        )
