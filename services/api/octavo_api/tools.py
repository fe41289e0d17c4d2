"""Tools as OpenAI describes them, and a way to offer them through a chat template that has none."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from octavo_api.parsers.hermes import CLOSE, OPEN

MAX_TOOLS = 2048


class Function(BaseModel):
    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(BaseModel):
    type: Literal["function"] = "function"
    function: Function


class FunctionName(BaseModel):
    name: str


class NamedTool(BaseModel):
    type: Literal["function"] = "function"
    function: FunctionName


Tools = Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True)]
ToolChoice = Literal["none", "auto", "required"] | NamedTool


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _spelt_out(message: dict[str, Any]) -> dict[str, Any]:
    if message["role"] == "tool":
        return {"role": "user", "content": f"Tool result: {message['content']}"}
    calls = [call["function"] for call in message.get("tool_calls", ())]
    lines = [f"{OPEN}{_json({'name': call['name'], 'arguments': call['arguments']})}{CLOSE}" for call in calls]
    return message | {"content": "\n".join(filter(None, [message["content"], *lines]))}


def spell_out_tools(conversation: list[dict[str, Any]], tools: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Put the tools, and earlier calls and results, into the messages' own text, in the Hermes format."""
    messages = [_spelt_out(message) for message in conversation]
    if tools:
        example = OPEN + '{"name": NAME, "arguments": {...}}' + CLOSE
        offer = "\n".join(["You can use these tools:", *(_json(tool["function"]) for tool in tools)])
        offer += f"\nTo use one, write {example} and wait for its result."
        first = messages[0]  # not a message of its own, since some templates refuse a system role
        parts = (first["content"], offer) if first["role"] == "system" else (offer, first["content"])
        messages[0] = first | {"content": "\n\n".join(parts)}
    return messages
