from typing import Any, Literal

from pydantic import BaseModel

from octavo_api.dialects.anthropic.reader import CountBody, MessagesBody
from octavo_api.dialects.anthropic.writer import MessageWriter
from octavo_api.dialects.blocks import under_own_names
from octavo_api.generation.call import Call
from octavo_api.generation.chat import prepare_chat, tokenize_chat
from octavo_api.http.routes import Reply, Route
from octavo_api.threads import off_loop

_OWN_NAMES = {"stop": "stop_sequences", "response_format": "output_config.format"}


# The replies' main fields, for `/openapi.json`.
class AssistantMessage(BaseModel):
    id: str
    type: Literal["message"]
    content: list[dict[str, Any]]
    stop_reason: Literal["end_turn", "max_tokens", "model_context_window_exceeded", "stop_sequence", "tool_use"]
    usage: dict[str, int]
    seed: int
    system_fingerprint: str | None


class TokenCount(BaseModel):
    input_tokens: int


class MessagesError(BaseModel):
    type: Literal["error"]
    error: dict[str, str]


async def messages(body: MessagesBody, call: Call) -> Reply:
    with under_own_names(_OWN_NAMES):
        chat = await off_loop("texts", body.for_generation, call.llm.processor.sampling_writer.can_limit_thinking)
        return await MessageWriter(await prepare_chat(call, chat, id_prefix="msg_"), body).reply()


async def count_tokens(body: CountBody, call: Call) -> Reply:
    with under_own_names(_OWN_NAMES):
        chat = await off_loop("texts", body.conversation)
        call.check_model(chat.model)
        return {"input_tokens": len(await tokenize_chat(call, chat))}


ROUTES = [
    Route("/v1/messages", messages, MessagesBody, AssistantMessage, streams=True, error=MessagesError),
    Route("/v1/messages/count_tokens", count_tokens, CountBody, TokenCount, error=MessagesError),
]
