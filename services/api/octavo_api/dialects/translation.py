"""What the dialects that become a chat have in common."""

from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing, contextmanager
from typing import Any, Protocol

from fastapi import Response
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from octavo_api.dialects.openai.schemas import ChatBody
from octavo_api.dialects.runs import Answer
from octavo_api.errors import InvalidRequestError
from octavo_api.generation.foreign_fields import FOREIGN_FIELDS
from octavo_api.generation.sampling_params import SamplingFields
from octavo_api.http.streaming import KEEP_ALIVE, EventStream, long_json_response, typed_event
from octavo_api.text.parsers.message import Event

Json = dict[str, Any]

# A chat's fields that every dialect honours or refuses as a chat does. Where the dialect has its own, that one wins.
_EXTRAS = {
    *SamplingFields.model_fields,
    *FOREIGN_FIELDS,
    *(name for name in ChatBody.model_fields if name.startswith("guided_")),
    *("cache_salt", "chat_template_kwargs", "mm_processor_kwargs", "reasoning_effort", "request_id", "response_format"),
}
# Those that only a chat has, with the value that asks for nothing.
_ONLY_IN_A_CHAT = {
    "add_generation_prompt": True,
    "add_special_tokens": False,
    "continue_final_message": False,
    "echo": False,
    "logprobs": False,
    "max_completion_tokens": None,
    "n": 1,
    "prompt_logprobs": None,
    "return_token_ids": False,
    "top_logprobs": 0,
}


class DialectBody(BaseModel):
    """A null is an absent field."""

    model_config = ConfigDict(allow_inf_nan=False, extra="allow")

    model: str | None = None
    stream: bool = False
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise InvalidRequestError(None, "the body must be a JSON object")
        return {name: value for name, value in fields.items() if value is not None}

    def as_chat(self, **fields: object) -> ChatBody:
        given = self.model_extra or {}
        for name, neutral in _ONLY_IN_A_CHAT.items():
            if given.get(name, neutral) != neutral:
                raise InvalidRequestError(name, "this route does not have it: use /v1/chat/completions")
        extras = {name: value for name, value in given.items() if name in _EXTRAS}
        shared = {"model": self.model, "stream": self.stream, "temperature": self.temperature, "top_p": self.top_p}
        try:
            return ChatBody.model_validate(
                extras | {name: value for name, value in (shared | fields).items() if value is not None}
            )
        except ValidationError as error:
            problem = error.errors()[0]
            cause = problem.get("ctx", {}).get("error")
            if isinstance(cause, InvalidRequestError):
                raise cause from None
            field = str(problem["loc"][0]) if problem["loc"] else None
            reason = problem["msg"].removeprefix("Value error, ")
            if field == "tools" and len(problem["loc"]) > 2:
                reason = f"the {problem['loc'][-1]} of a tool: {reason}"
            elif field == "messages" and problem["type"] == "too_long":
                reason += ", counting the system prompt and each tool result"
            raise InvalidRequestError(field, reason) from None


@contextmanager
def under_own_names(names: Mapping[str, str]) -> Iterator[None]:
    """An error names the dialect's field, and not the chat's that it became."""
    try:
        yield
    except InvalidRequestError as error:
        raise type(error)(names.get(error.param or "", error.param), error.problem, error.status) from None


def add_to_turn(messages: list[Json], *, text: str = "", reasoning: str = "", call: Json | None = None) -> None:
    """An assistant's turn comes in blocks, and a chat has it as one message: its thought, its text and its calls."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": []})
    turn = messages[-1]
    if reasoning:
        turn["content"].append({"type": "thinking", "thinking": reasoning})
    if text:
        turn["content"].append(text)
    if call:
        turn.setdefault("tool_calls", []).append(call)


def tool_call(call_id: str, name: str, arguments: object) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


class Writer(Protocol):
    """Turns a message's events into a dialect's, and keeps the whole reply."""

    def opening(self) -> list[Json]: ...

    def add(self, event: Event) -> list[Json]: ...

    def closing(self) -> list[Json]: ...

    def whole(self) -> Json: ...

    def failure(self, error: Exception) -> Json: ...


async def respond(answer: Answer, writer: Writer, is_streamed: bool, headers: Mapping[str, str]) -> Response:
    has_begun = False

    def opening() -> bytes:
        """Only once. It has the cached tokens if the first output comes soon enough."""
        nonlocal has_begun
        events = [] if has_begun else writer.opening()
        has_begun = True
        return b"".join(map(typed_event, events))

    async def chunks() -> AsyncGenerator[bytes, None]:
        is_accepted = False
        async with aclosing(answer.events()) as outputs:
            async for events in outputs:
                if events is None:
                    yield opening() + KEEP_ALIVE if is_accepted else b""
                    is_accepted = True
                else:
                    yield opening() + b"".join(typed_event(each) for event in events for each in writer.add(event))
        for each in writer.closing():
            yield typed_event(each)

    def ending(error: Exception | None) -> bytes:
        return typed_event(writer.failure(error)) if error else b""

    if is_streamed:
        return EventStream(chunks(), headers, ending=ending, opening=opening)
    async for events in answer.events():
        for event in events or ():
            writer.add(event)
    return await long_json_response(writer.whole(), headers)
