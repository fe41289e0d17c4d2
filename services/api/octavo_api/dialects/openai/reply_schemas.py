"""The replies, as `/openapi.json` describes them. For speed they are built as dicts; a test holds the two together."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from octavo_api.generation.outputs import Logprob

PromptLogprobs = list[dict[str, Logprob] | None]


class _Reply(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Problem(_Reply):
    message: str
    type: str
    param: str | None
    code: int | Literal["context_length_exceeded"]


class Error(_Reply):
    error: Problem


class PromptTokensDetails(_Reply):
    cached_tokens: int


class CompletionTokensDetails(_Reply):
    reasoning_tokens: int


class Usage(_Reply):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails | None = None


class _Choice(_Reply):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls"]
    stop_reason: int | str | None
    token_ids: list[int] = []


class _Generated(_Reply):
    id: str
    created: int
    model: str
    usage: Usage


class CompletionLogprobs(_Reply):
    text_offset: list[int]
    token_logprobs: list[float | None]
    tokens: list[str]
    top_logprobs: list[dict[str, float] | None]


class CompletionChoice(_Choice):
    text: str
    logprobs: CompletionLogprobs | None
    prompt_token_ids: list[int] = []
    prompt_logprobs: PromptLogprobs = []


class Completion(_Generated):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class TopLogprob(_Reply):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(_Reply):
    content: list[TokenLogprob]


class CalledFunction(_Reply):
    name: str
    arguments: str


class ToolCall(_Reply):
    id: str
    type: Literal["function"]
    function: CalledFunction


class Answer(_Reply):
    role: Literal["assistant"]
    content: str | None
    reasoning: str = ""
    tool_calls: list[ToolCall] = []


class ChatChoice(_Choice):
    message: Answer
    logprobs: ChatLogprobs | None


class ChatCompletion(_Generated):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    prompt_token_ids: list[int] = []
    prompt_logprobs: PromptLogprobs = []


class Tokens(_Reply):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Text(_Reply):
    prompt: str


class ModelCard(_Reply):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: str
    parent: str | None
    max_model_len: int


class ModelList(_Reply):
    object: Literal["list"]
    data: list[ModelCard]


class Version(_Reply):
    version: str


def replies(
    model: type[BaseModel], streams: bool = False, error: type[BaseModel] = Error
) -> dict[int | str, dict[str, Any]]:
    """A route's `responses`, as FastAPI takes them."""
    success: dict[str, Any] = {"model": model}
    if streams:
        events = {"description": "With `stream`: the reply as server-sent events."}
        success["content"] = {"text/event-stream": {"schema": events}}
    return {
        200: success,
        "4XX": {"model": error, "description": "The request is wrong, or the queue is full (429)."},
        "5XX": {"model": error, "description": "No replica is ready (503), or the request crashes them (500)."},
    }
