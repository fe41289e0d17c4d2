"""The request of `/v1/messages`, and the conversation that it is."""

import base64
import re
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from octavo_api.dialects.anthropic.tools import Toolbox
from octavo_api.dialects.blocks import BlocksBody, add_to_turn, tool_call
from octavo_api.errors import InvalidRequestError
from octavo_api.generation.conversation import MAX_MESSAGES, Conversation
from octavo_api.http.routes import Json
from octavo_api.text.tools import MAX_TOOLS

# Claude Code begins its system prompt with this line, which changes in every request and would spoil the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")
_FAILED = "The tool failed."
_HOSTED = ("container", "mcp_servers")
_CARRYING = "octavo:"  # begins a signature that carries its thought

Blocks = Annotated[list[Json], Field(fail_fast=True)]


class Turn(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: str | Blocks


class Choice(BaseModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class Thinking(BaseModel):
    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: int | None = Field(None, ge=0, lt=2**32)
    display: str | None = None


class OutputFormat(BaseModel):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class OutputConfig(BaseModel):
    effort: str | None = None
    format: OutputFormat | None = None


class CountBody(BlocksBody):
    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: str | Blocks = ""
    tools: list[Json] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Choice = Choice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the older place of `output_config.format`

    def conversation(self, **fields: object) -> Conversation:
        for name in _HOSTED:
            if (self.model_extra or {}).get(name):
                raise InvalidRequestError(name, "Octavo hosts no tools: send them in tools, and run them yourself")
        toolbox = Toolbox(self.tools)
        messages = self._system()
        for turn in self.messages:
            blocks = _as_blocks(turn.content)
            if turn.role == "assistant":
                _add_assistant(messages, blocks)
            else:
                _add_other(messages, turn.role, blocks, toolbox)
        is_prefilled = bool(messages) and messages[-1]["role"] == "assistant"
        if self.messages[-1].role == "user" and self.messages[-1].content == []:
            raise InvalidRequestError("messages", "the last turn is empty")
        if is_prefilled and "tool_calls" in messages[-1]:
            raise InvalidRequestError("messages", "the last turn has a tool_use, and no tool_result follows it")
        choice = self.tool_choice
        output_format = self.output_config.format or self.output_format
        chat = self.conversation_with(
            messages=messages,
            add_generation_prompt=not is_prefilled,
            continue_final_message=is_prefilled,
            tools=toolbox.functions(chosen=choice.name),
            tool_choice={"any": "required", "tool": {"function": {"name": choice.name}}}.get(choice.type, choice.type),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            reasoning_effort=self.output_config.effort,
            response_format=output_format and {"type": "json_schema", "schema": output_format.definition},
            **fields,
        )
        if self.thinking:
            chat.chat_template_kwargs.setdefault("enable_thinking", self.thinking.type != "disabled")
        return chat

    def _system(self) -> list[Json]:
        texts = []
        for block in _as_blocks(self.system):
            match block:
                case {"type": "text", "text": str(text)}:
                    texts.append(_BILLING_LINE.sub("", text))
                case _:
                    raise InvalidRequestError("system", "each block must be of the type text")
        return [{"role": "system", "content": list(filter(None, texts))}] if any(texts) else []


class MessagesBody(CountBody):
    max_tokens: int = Field(ge=1, lt=2**32)
    stop_sequences: list[str] = Field([], fail_fast=True)

    def for_generation(self, can_limit_thinking: bool) -> Conversation:
        """Clients send a budget to any model, so one that has no thinking to limit ignores it."""
        budget = None
        if self.thinking and can_limit_thinking:
            budget = 0 if self.thinking.type == "disabled" else self.thinking.budget_tokens
        return self.conversation(
            max_tokens=self.max_tokens, stop=self.stop_sequences or None, thinking_token_budget=budget
        )


def signature_carrying(thought: str) -> str:
    """For a thought that a reply omits. Gateways store nothing, so only its signature can bring it back."""
    return _CARRYING + base64.b64encode(thought.encode()).decode()


def _thought_in(signature: object) -> str:
    """Nothing if it carries none, as another service's does not."""
    if not isinstance(signature, str) or not signature.startswith(_CARRYING):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_CARRYING)).decode()
    except ValueError:
        return ""


def _as_blocks(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _add_assistant(messages: list[Json], blocks: list[Json]) -> None:
    for block in blocks:
        match block:
            case {"type": "text", "text": str(text)}:
                add_to_turn(messages, text=text)
            case {"type": "thinking", "thinking": str(thought)}:
                add_to_turn(messages, reasoning=thought or _thought_in(block.get("signature")))
            case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(arguments)}:
                add_to_turn(messages, call=tool_call(call_id, name, arguments))
            case {"type": "redacted_thinking"}:  # another service's, and only it can read that
                pass
            case _:
                raise _unknown_block("assistant", block)


def _add_other(messages: list[Json], role: str, blocks: list[Json], toolbox: Toolbox) -> None:
    """Each result is a message of its own, and the turn's text follows them."""
    parts: list[object] = []
    for block in blocks:
        match block:
            case {"type": "text", "text": str(text)}:
                parts.append(text)
            case {"type": "image"} if role == "user":
                parts.append(block)
            case {"type": "tool_result", "tool_use_id": str(call_id)} if role == "user":
                messages.append({"role": "tool", "tool_call_id": call_id, "content": _result_of(block, toolbox)})
            case {"type": "document" | "search_result"}:
                parts += _document_parts(block)
            case {"type": "tool_addition" | "tool_removal"}:
                parts.append(toolbox.change(block))
            case _:
                raise _unknown_block(role, block)
    if parts:
        messages.append({"role": role, "content": parts})


def _result_of(block: Json, toolbox: Toolbox) -> object:
    """No template has a place for `is_error`, so the text says it."""
    content = block.get("content") or ""
    if isinstance(content, list):
        content = [part for each in content for part in _result_parts(each, toolbox)]
    if not block.get("is_error"):
        return content
    return [_FAILED, *(content if isinstance(content, list) else filter(None, [content]))]


def _result_parts(block: object, toolbox: Toolbox) -> list[object]:
    match block:
        case {"type": "tool_reference", "tool_name": str(name)}:
            return [toolbox.load(name)]
        case {"type": "document" | "search_result"} if isinstance(block, dict):
            return _document_parts(block)
    return [block]


def _document_parts(block: Json) -> list[object]:
    """Of a document or a search result: its labels, a line each, and then its text and images."""
    match block:
        case {"type": "search_result", "content": list(content)}:
            return _labels(block, "title", "source") + content
        case {"type": "document", "source": {"type": "text", "data": str(text)} | {"content": str(text)}}:
            return [*_labels(block, "title", "context"), text]
        case {"type": "document", "source": {"type": "content", "content": list(content)}}:
            return _labels(block, "title", "context") + content
        case {"type": "document"}:
            problem = "a document needs a source of the type text or content: Octavo reads no PDF and stores no files"
            raise InvalidRequestError("messages", problem)
    raise InvalidRequestError("messages", "a search_result needs a list of text blocks as its content")


def _labels(block: Json, *keys: str) -> list[object]:
    return [f"{key.capitalize()}: {block[key]}" for key in keys if block.get(key)]


def _unknown_block(role: str, block: Json) -> InvalidRequestError:
    known = "text, image, document, search_result, tool_result, tool_addition and tool_removal"
    if role == "assistant":
        known = "text, thinking and tool_use"
    problem = f"a {role} turn takes whole blocks of {known}, and one has the type {block.get('type')!r}"
    return InvalidRequestError("messages", problem)
