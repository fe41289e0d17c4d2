from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from octavo_api.dialects.openai.generation import Generation
from octavo_api.dialects.openai.reply_schemas import replies
from octavo_api.dialects.responses.schemas import ResponsesBody
from octavo_api.dialects.responses.writer import ResponseWriter
from octavo_api.dialects.translation import respond, under_own_names
from octavo_api.http.bodies import LenientRoute
from octavo_api.http.gate import claim_of, request_id_of
from octavo_api.http.streaming import Abandonable, id_header
from octavo_api.threads import off_loop

_OWN_NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format"}


class ModelResponse(BaseModel):
    """Its main fields, for `/openapi.json`."""

    id: str
    object: Literal["response"]
    status: Literal["completed", "incomplete"]
    output: list[dict[str, Any]]
    usage: dict[str, Any]


class ResponsesRoutes:
    def __init__(self, generation: Generation) -> None:
        self._generation = generation

    def router(self) -> APIRouter:
        router = APIRouter(route_class=LenientRoute)
        router.post("/v1/responses", responses=replies(ModelResponse, streams=True))(self.responses)
        return router

    async def responses(self, body: ResponsesBody, http: Request) -> Response:
        async def make() -> Response:
            with under_own_names(_OWN_NAMES):
                chat, own_tools = await off_loop("texts", body.translated)
                request_id = request_id_of(http.scope, given=chat.request_id)
                answer = await self._generation.answer(chat, claim_of(http.scope), reply_id=f"resp_{request_id}")
                return await respond(
                    answer, ResponseWriter(answer, body, own_tools), body.stream, id_header(request_id)
                )

        return Abandonable(make)
