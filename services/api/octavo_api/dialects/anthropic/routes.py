from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from octavo_api.dialects.anthropic.schemas import CountBody, MessagesBody
from octavo_api.dialects.anthropic.writer import MessageWriter
from octavo_api.dialects.openai.generation import Generation
from octavo_api.dialects.openai.reply_schemas import replies
from octavo_api.dialects.translation import respond, under_own_names
from octavo_api.generation.async_llm import AsyncLLM
from octavo_api.http.bodies import LenientRoute
from octavo_api.http.gate import claim_of, request_id_of
from octavo_api.http.streaming import Abandonable, id_header, json_response
from octavo_api.threads import off_loop

_OWN_NAMES = {"stop": "stop_sequences", "response_format": "output_config.format"}


# The replies' main fields, for `/openapi.json`.
class AssistantMessage(BaseModel):
    id: str
    type: Literal["message"]
    content: list[dict[str, Any]]
    stop_reason: Literal["end_turn", "max_tokens", "model_context_window_exceeded", "stop_sequence", "tool_use"]
    usage: dict[str, int]


class TokenCount(BaseModel):
    input_tokens: int


class MessagesError(BaseModel):
    type: Literal["error"]
    error: dict[str, str]


class MessagesRoutes:
    def __init__(self, llm: AsyncLLM, generation: Generation) -> None:
        self._llm = llm
        self._generation = generation

    def router(self) -> APIRouter:
        router = APIRouter(route_class=LenientRoute)
        router.post("/v1/messages", responses=replies(AssistantMessage, streams=True, error=MessagesError))(
            self.messages
        )
        router.post("/v1/messages/count_tokens", responses=replies(TokenCount, error=MessagesError))(self.count_tokens)
        return router

    async def messages(self, body: MessagesBody, http: Request) -> Response:
        async def make() -> Response:
            with under_own_names(_OWN_NAMES):
                chat = await off_loop("texts", body.for_generation, self._llm.processor.can_limit_thinking)
                request_id = request_id_of(http.scope, given=chat.request_id)
                answer = await self._generation.answer(chat, claim_of(http.scope), f"msg_{request_id}")
                writer = MessageWriter(answer, keeps_events=not body.stream, omits_thoughts=body.omits_thoughts)
                return await respond(answer, writer, body.stream, id_header(request_id))

        return Abandonable(make)

    async def count_tokens(self, body: CountBody, http: Request) -> Response:
        async def make() -> Response:
            with under_own_names(_OWN_NAMES):
                chat = await off_loop("texts", body.translated)
                self._generation.check_model(chat)
                with self._llm.fleet.admission(tenant=claim_of(http.scope).tenant.name):
                    rendered = await self._generation.render(chat.messages, chat, claim_of(http.scope))
                    tokens = await self._llm.processor.encode(rendered, add_special_tokens=False, field="messages")
            return json_response({"input_tokens": len(tokens)})

        return Abandonable(make)
