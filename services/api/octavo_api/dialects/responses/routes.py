from typing import Any, Literal

from pydantic import BaseModel

from octavo_api.dialects.blocks import under_own_names
from octavo_api.dialects.responses.reader import ResponsesBody
from octavo_api.dialects.responses.writer import ResponseWriter
from octavo_api.generation.call import Call
from octavo_api.generation.chat import prepare_chat
from octavo_api.http.routes import Reply, Route
from octavo_api.threads import off_loop

_OWN_NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format"}


class ModelResponse(BaseModel):
    """Its main fields, for `/openapi.json`."""

    id: str
    object: Literal["response"]
    status: Literal["completed", "incomplete"]
    output: list[dict[str, Any]]
    usage: dict[str, Any]
    seed: int
    system_fingerprint: str | None


async def responses(body: ResponsesBody, call: Call) -> Reply:
    with under_own_names(_OWN_NAMES):
        chat, own_tools = await off_loop("texts", body.conversation)
        return await ResponseWriter(await prepare_chat(call, chat, id_prefix="resp_"), body, own_tools).reply()


ROUTES = [Route("/v1/responses", responses, ResponsesBody, ModelResponse, streams=True)]
