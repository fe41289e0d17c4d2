"""The replies, as `/openapi.json` describes them."""

from typing import Literal

from pydantic import Field

from octavo_api.generation.report import RequestMetrics
from octavo_api.generation.router import Task
from octavo_api.http.routes import ReplySchema
from octavo_api.requests.outputs import Logprob

PromptLogprobs = list[dict[str, Logprob] | None]


class PromptTokensDetails(ReplySchema):
    cached_tokens: int


class CompletionTokensDetails(ReplySchema):
    reasoning_tokens: int


class Usage(ReplySchema):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails | None = None


class _Choice(ReplySchema):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls", "abort"]
    stop_reason: int | str | None
    token_ids: list[int] = Field([])
    routed_experts: str = Field("", description="A .npy of [tokens - 1, layers, experts], in base64.")


class _Generated(ReplySchema):
    id: str
    seed: int
    system_fingerprint: str | None
    created: int
    model: str
    usage: Usage
    metrics: RequestMetrics | None = None


class CompletionLogprobs(ReplySchema):
    text_offset: list[int]
    token_logprobs: list[float | None]
    tokens: list[str]
    top_logprobs: list[dict[str, float] | None]


class CompletionChoice(_Choice):
    text: str
    logprobs: CompletionLogprobs | None
    prompt_token_ids: list[int] = Field([])
    prompt_logprobs: PromptLogprobs = Field([])


class Completion(_Generated):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class TopLogprob(ReplySchema):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(ReplySchema):
    content: list[TokenLogprob]


class CalledFunction(ReplySchema):
    name: str
    arguments: str


class ToolCall(ReplySchema):
    id: str
    type: Literal["function"]
    function: CalledFunction


class Answer(ReplySchema):
    role: Literal["assistant"]
    content: str | None
    reasoning: str = ""
    tool_calls: list[ToolCall] = Field([])


class ChatChoice(_Choice):
    message: Answer
    logprobs: ChatLogprobs | None


class ChatCompletion(_Generated):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    prompt_token_ids: list[int] = Field([])
    prompt_logprobs: PromptLogprobs = Field([])


class RankedId(ReplySchema):
    token_id: int
    logprob: float
    rank: int


class IdLogprob(RankedId):
    top_logprobs: list[RankedId]


class IdLogprobs(ReplySchema):
    content: list[IdLogprob]


class GeneratedChoice(_Choice):
    text: str = ""
    logprobs: IdLogprobs | ChatLogprobs | None


class Generated(_Generated):
    object: Literal["generate"]
    request_id: str
    output_mode: Literal["tokens", "text"]
    choices: list[GeneratedChoice]
    prompt_token_ids: list[int] = Field([])
    prompt_logprobs: PromptLogprobs = Field([])


class Tokens(ReplySchema):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Text(ReplySchema):
    prompt: str


class ModelCard(ReplySchema):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: str
    parent: str | None
    max_model_len: int | None
    task: Task | None


class ModelList(ReplySchema):
    object: Literal["list"]
    data: list[ModelCard]


class Version(ReplySchema):
    version: str
