"""Tools as OpenAI describes them, and a way to offer them through a chat template that has none."""

import itertools
import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from octavo_api.text.parsers.hermes import CLOSE, OPEN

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
    fields = message.copy()
    calls = [call["function"] for call in fields.pop("tool_calls", ())]
    lines = [f"{OPEN}{_json({'name': call['name'], 'arguments': call['arguments']})}{CLOSE}" for call in calls]
    return fields | {"content": "\n".join(filter(None, [message["content"], *lines]))}


def one_call_a_message(conversation: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For templates that take no more, as Llama 3.1's. Each call then comes just before its result."""
    messages, later = list[dict[str, Any]](), list[dict[str, Any]]()
    for message in conversation:
        if later and (message["role"] != "tool" or messages[-1]["role"] == "tool"):
            count = 1 if message["role"] == "tool" else len(later)
            messages += [{"role": "assistant", "content": "", "tool_calls": [call]} for call in later[:count]]
            later = later[count:]
        if calls := message.get("tool_calls"):
            message, later = message | {"tool_calls": calls[:1]}, calls[1:]
        messages.append(message)
    return messages


def spell_out_tools(conversation: list[dict[str, Any]], tools: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Put the tools, and earlier calls and results, into the messages' own text, in the Hermes format."""
    messages: list[dict[str, Any]] = []
    for are_results, run in itertools.groupby(conversation, lambda message: message["role"] == "tool"):
        if are_results:  # in one message, since some templates want the roles to alternate
            messages.append({"role": "user", "content": "\n".join(f"Tool result: {each['content']}" for each in run)})
        else:
            messages += map(_spelt_out, run)
    if tools:
        example = OPEN + '{"name": NAME, "arguments": {...}}' + CLOSE
        offer = "\n".join(["You can use these tools:", *(_json(tool["function"]) for tool in tools)])
        offer += f"\nTo use one, write {example} and wait for its result."
        first = messages[0]  # not a message of its own, since some templates refuse a system role
        parts = (first["content"], offer) if first["role"] == "system" else (offer, first["content"])
        messages[0] = first | {"content": "\n\n".join(parts)}
    return messages
