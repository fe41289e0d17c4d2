"""Request bodies. A null is an absent field, and a field that we have never heard of is ignored."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt, WithJsonSchema, model_validator

from octavo_api.errors import InvalidRequestError
from octavo_api.generation.foreign_fields import screened
from octavo_api.generation.processor import MAX_SALT_CHARACTERS
from octavo_api.generation.sampling_params import Alternatives, SamplingFields
from octavo_api.text.tools import ToolChoice, Tools

MAX_MESSAGES = 16384

# For the OpenAPI page. text/chat.py does the checking, since Python callers need it too.
_TEXT_PART = {
    "type": "object",
    "properties": {"type": {"const": "text"}, "text": {"type": "string"}},
    "required": ["text"],
}
_CALL = {
    "type": "object",
    "properties": {"function": {"type": "object", "required": ["name"]}},
    "required": ["function"],
}
_MESSAGE = {
    "type": "object",
    "properties": {
        "role": {"type": "string", "examples": ["system", "developer", "user", "assistant", "tool"]},
        "content": {"type": ["string", "array", "null"], "items": _TEXT_PART},
        "tool_calls": {"type": ["array", "null"], "items": _CALL},
        "tool_call_id": {"type": ["string", "null"]},
    },
    "required": ["role"],
}

CacheSalt = Annotated[str | None, Field(max_length=MAX_SALT_CHARACTERS)]
TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]
Messages = Annotated[
    list[Annotated[dict[str, Any], WithJsonSchema(_MESSAGE)]], Field(max_length=MAX_MESSAGES, fail_fast=True)
]


class Body(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    model: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, fields: Any) -> Any:
        """Drop the nulls, and refuse what Octavo would otherwise ignore although it changes the output."""
        if not isinstance(fields, dict):
            raise InvalidRequestError(None, "the body must be a JSON object")
        if isinstance(by_medium := fields.get("media_io_kwargs"), dict) and by_medium.get("image"):
            raise InvalidRequestError("media_io_kwargs", "Octavo has no options for reading an image")
        return {name: value for name, value in screened(fields).items() if value is not None}


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchema(BaseModel):
    model_config = ConfigDict(extra="allow")  # so that a schema in the wrong place is noticed

    name: str | None = None
    definition: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None


class ResponseFormat(JsonSchema):
    """It has the fields of its `json_schema` too, since some servers take them here."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class GenerationBody(Body, SamplingFields):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    request_id: str | None = Field(None, max_length=256)
    cache_salt: CacheSalt = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    echo: bool = False
    response_format: ResponseFormat | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: Alternatives | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None


class ChatFields(BaseModel):
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    tools: Tools = []
    reasoning_effort: str | None = None
    cache_salt: CacheSalt = None
    mm_processor_kwargs: Any = None  # refused beside an image


class CompletionBody(GenerationBody):
    prompt: (
        str | TokenIds | Annotated[list[str], Field(fail_fast=True)] | Annotated[list[TokenIds], Field(fail_fast=True)]
    )
    logprobs: int | None = Field(None, ge=0, lt=2**32)
    add_special_tokens: bool = True


class ChatBody(GenerationBody, ChatFields):
    messages: Messages
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    max_tokens: int | None = Field(None, ge=0, lt=2**32)
    max_completion_tokens: int | None = Field(None, ge=1, lt=2**32)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, lt=2**32)
    add_special_tokens: bool = False  # the template writes them


class TokenizeBody(Body, ChatFields):
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: TokenIds
