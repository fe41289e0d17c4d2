"""What the Responses and Messages APIs have in common: an assistant's turn is a row of blocks, and events are typed."""

from abc import abstractmethod
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import contextmanager

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from octavo_api.errors import InvalidRequestError
from octavo_api.generation.conversation import Conversation, without_nulls
from octavo_api.generation.run import Delta
from octavo_api.http.routes import Json, Writer
from octavo_api.http.streaming import KEEP_ALIVE, typed_events
from octavo_api.text.parsers.message import Event

# The fields that only chat completions have, with the value that asks for nothing.
_ONLY_IN_CHAT_COMPLETIONS = {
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


class BlocksBody(BaseModel):
    """It also takes a conversation's other fields, such as `top_k`. Where the dialect has its own, that one wins."""

    model_config = ConfigDict(allow_inf_nan=False, extra="allow")

    model: str | None = None
    stream: bool = False
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)

    _without_nulls = model_validator(mode="before")(without_nulls)

    def conversation_with(self, **fields: object) -> Conversation:
        extras = self.model_extra or {}
        for name, neutral in _ONLY_IN_CHAT_COMPLETIONS.items():
            if extras.get(name, neutral) != neutral:
                raise InvalidRequestError(name, "this route does not have it: use /v1/chat/completions")
        shared = {name: getattr(self, name) for name in BlocksBody.model_fields}
        try:
            return Conversation.model_validate(extras | without_nulls(shared | fields))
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
    """An error names the dialect's field, and not the conversation's that it became."""
    try:
        yield
    except InvalidRequestError as error:
        raise type(error)(names.get(error.param or "", error.param), error.problem, error.status) from None


def add_to_turn(messages: list[Json], *, text: str = "", reasoning: str = "", call: Json | None = None) -> None:
    """A conversation has the blocks of an assistant's turn as one message: its thought, its text and its calls."""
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


class BlocksWriter(Writer):
    """For a run with one choice."""

    _has_begun = False

    @abstractmethod
    def first_events(self) -> list[Json]: ...

    @abstractmethod
    def events_for(self, event: Event) -> list[Json]: ...

    @abstractmethod
    def last_events(self, last: Delta) -> list[Json]: ...

    def opening(self) -> bytes:
        """It has the cached tokens if the first output comes soon enough."""
        if self._has_begun:
            return b""
        self._has_begun = True
        return typed_events(self.first_events())

    async def chunks(self) -> AsyncGenerator[bytes, None]:
        async with self.run.events() as events:
            if not self.run.may_be_refused:
                yield b""
            async for deltas in events:
                if not deltas:
                    yield self.opening() + KEEP_ALIVE
                    continue
                (delta,) = deltas
                yield self.opening() + b"".join([typed_events(self.events_for(event)) for event in delta.events])
        yield typed_events(self.last_events(delta))
