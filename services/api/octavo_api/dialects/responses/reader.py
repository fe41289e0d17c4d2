"""The request of `/v1/responses`, and the conversation that it is."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, WithJsonSchema

from octavo_api.dialects.blocks import BlocksBody, add_to_turn, tool_call
from octavo_api.dialects.responses.tools import CUSTOM_KEY, SEARCH, OwnTool, Toolbox, full_name
from octavo_api.errors import InvalidRequestError
from octavo_api.generation.conversation import MAX_MESSAGES, Conversation
from octavo_api.http.routes import Json
from octavo_api.text.tools import MAX_TOOLS

_WHOLE_CONVERSATION = "gateways store nothing, so send the whole conversation in input"
_REFUSED = {
    "previous_response_id": _WHOLE_CONVERSATION,
    "conversation": _WHOLE_CONVERSATION,
    "background": "gateways store nothing, so wait for the reply or set stream",
    "prompt": "gateways store nothing, so send the prompt's text in instructions",
    "context_management": "Octavo does not compact, so shorten the input yourself",
}
_ITEM = {
    "type": "object",
    "properties": {"role": {"enum": ["user", "assistant", "system", "developer"]}, "content": {"type": "string"}},
}


class ReasoningOptions(BaseModel):
    effort: str | None = None
    summary: str | None = None


class TextOptions(BaseModel):
    format: Json | None = None


class ResponsesBody(BlocksBody):
    input: str | Annotated[list[Annotated[Json, WithJsonSchema(_ITEM)]], Field(max_length=MAX_MESSAGES, fail_fast=True)]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1, lt=2**32)
    tools: list[Json] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Json | str = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()
    truncation: Literal["disabled"] = "disabled"
    metadata: dict[str, str] = Field({})
    include: list[str] = Field([], fail_fast=True)

    def conversation(self) -> tuple[Conversation, dict[str, OwnTool]]:
        for name, advice in _REFUSED.items():
            if (self.model_extra or {}).get(name):
                raise InvalidRequestError(name, advice)
        if "message.output_text.logprobs" in self.include:
            raise InvalidRequestError("include", "this route gives no logprobs: use /v1/chat/completions")
        toolbox = Toolbox(self.tools)
        messages = self._messages(toolbox)
        chosen = _chosen_name(self.tool_choice)
        output_format = {name: each for name, each in (self.text.format or {}).items() if name != "description"}
        chat = self.conversation_with(
            messages=messages,
            tools=toolbox.functions(chosen),
            tool_choice={"function": {"name": chosen}} if chosen else self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            max_tokens=self.max_output_tokens,
            reasoning_effort=self.reasoning.effort,
            response_format=self.text.format and output_format,
        )
        for tool in chat.tools:
            tool.function = toolbox.with_grammar(tool.function)
        return chat, toolbox.own_tools

    def _messages(self, toolbox: Toolbox) -> list[Json]:
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        for index, item in enumerate(items):
            _add_item(messages, item, index, toolbox)
        return messages


def _add_item(messages: list[Json], item: Json, index: int, toolbox: Toolbox) -> None:
    match {"type": "message"} | {name: value for name, value in item.items() if value is not None}:
        case {"type": "message", "role": "assistant", "content": str(text)}:
            add_to_turn(messages, text=text)
        case {"type": "message", "role": "assistant", "content": list(parts)}:
            add_to_turn(messages)
            messages[-1]["content"] += parts
        case {"type": "message", "role": "user" | "system" | "developer" as role, "content": content}:
            messages.append({"role": role, "content": content})
        case {"type": "reasoning"}:
            add_to_turn(messages, reasoning=_texts(item.get("content")) or _texts(item.get("summary")))
        case {"type": "function_call", "call_id": str(call_id), "name": str(name), "arguments": str(arguments)}:
            add_to_turn(messages, call=tool_call(call_id, full_name(name, item.get("namespace")), arguments))
        case {"type": "custom_tool_call", "call_id": str(call_id), "name": str(name), "input": str(text)}:
            add_to_turn(messages, call=tool_call(call_id, full_name(name, item.get("namespace")), {CUSTOM_KEY: text}))
        case {"type": "function_call_output" | "custom_tool_call_output", "call_id": str(call_id), "output": output}:
            messages.append({"role": "tool", "tool_call_id": call_id, "content": output})
        case {"type": "additional_tools", "tools": list(tools)}:
            toolbox.add(tools)
        case {"type": "tool_search_call", "call_id": str(call_id), "arguments": arguments}:
            add_to_turn(messages, call=tool_call(call_id, SEARCH, arguments))
        case {"type": "tool_search_output", "call_id": str(call_id), "tools": list(tools)}:
            messages.append({"role": "tool", "tool_call_id": call_id, "content": toolbox.load(tools)})
        case {"type": "tool_search_output", "tools": list(tools)}:  # of a search that another service ran itself
            toolbox.load(tools)
        case {"type": "tool_search_call", "execution": "server"}:
            pass
        case {"type": "item_reference"}:
            raise InvalidRequestError("input", _WHOLE_CONVERSATION)
        case unknown:
            problem = f"item {index} is no whole message, reasoning, additional_tools, or a tool's call or output"
            raise InvalidRequestError("input", f"{problem}; its type is {unknown['type']!r}")


def _texts(parts: object) -> str:
    found = [part.get("text") for part in parts if isinstance(part, dict)] if isinstance(parts, list) else []
    return "\n".join(text for text in found if isinstance(text, str))


def _chosen_name(choice: Json | str) -> str:
    """Of the function that it forces; empty if it names none."""
    match choice:
        case "none" | "auto" | "required":
            return ""
        case {"type": "function" | "custom", "name": str(name), **others} if name:
            return full_name(name, others.get("namespace"))
    raise InvalidRequestError("tool_choice", 'expected "none", "auto", "required" or {"type": "function", "name": ...}')
