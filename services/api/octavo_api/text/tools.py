"""Tools as OpenAI describes them, and a way to offer them through a chat template that has none."""

import itertools
import json
from collections import deque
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
    """The message with its calls moved into its content."""
    fields = message.copy()
    lines = [message["content"]] if message["content"] else []
    for call in fields.pop("tool_calls", ()):
        function = call["function"]
        lines.append(OPEN + _json({"name": function["name"], "arguments": function["arguments"]}) + CLOSE)
    return fields | {"content": "\n".join(lines)}


def _is_result(message: dict[str, Any]) -> bool:
    return bool(message["role"] == "tool")


def _message_for(call: dict[str, Any]) -> dict[str, Any]:
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def one_call_a_message(conversation: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For templates that take no more, as Llama 3.1's. Each call then comes just before its result."""
    messages: list[dict[str, Any]] = []
    postponed: deque[dict[str, Any]] = deque()  # calls that were taken out of their message
    for message in conversation:
        if not _is_result(message):  # any that are left have no result
            messages += map(_message_for, postponed)
            postponed.clear()
        elif postponed and _is_result(messages[-1]):
            messages.append(_message_for(postponed.popleft()))
        if calls := message.get("tool_calls"):
            message = message | {"tool_calls": calls[:1]}
            postponed = deque(calls[1:])
        messages.append(message)
    return messages


def spell_out_tools(conversation: list[dict[str, Any]], tools: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Put the tools, and earlier calls and results, into the messages' own text, in the Hermes format."""
    messages: list[dict[str, Any]] = []
    for are_results, run in itertools.groupby(conversation, key=_is_result):
        if are_results:  # in one message, since some templates want the roles to alternate
            results = "\n".join(f"Tool result: {result['content']}" for result in run)
            messages.append({"role": "user", "content": results})
        else:
            messages += map(_spelt_out, run)
    if tools:
        example = OPEN + '{"name": NAME, "arguments": {...}}' + CLOSE
        lines = [
            "You can use these tools:",
            *(_json(tool["function"]) for tool in tools),
            f"To use one, write {example} and wait for its result.",
        ]
        offer = "\n".join(lines)
        first = messages[0]  # not a message of its own, since some templates refuse a system role
        parts = (first["content"], offer) if first["role"] == "system" else (offer, first["content"])
        messages[0] = first | {"content": "\n\n".join(parts)}
    return messages
