"""What a request asks for, whichever dialect it came in. Each dialect reads its chats into a `Conversation`."""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, StrictInt, WithJsonSchema, model_validator

from octavo_api.errors import InvalidRequestError
from octavo_api.generation.processor import MAX_SALT_CHARACTERS
from octavo_api.requests.foreign_fields import screened
from octavo_api.requests.sampling_params import SamplingFields
from octavo_api.text.structured_output.params import Alternatives
from octavo_api.text.tools import NamedTool, ToolChoice, Tools

MAX_MESSAGES = 16384

# For the OpenAPI page. text/templates/messages.py does the checking, since Python callers need it too.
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


def without_nulls(fields: object) -> dict[str, Any]:
    """In every dialect, a null is an absent field."""
    if not isinstance(fields, dict):
        raise InvalidRequestError(None, "the body must be a JSON object")
    return {name: value for name, value in fields.items() if value is not None}


class RequestFields(BaseModel):
    """A field that we have never heard of is ignored. A known one that Octavo cannot honour is refused."""

    model_config = ConfigDict(allow_inf_nan=False)

    model: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, fields: object) -> dict[str, Any]:
        given = without_nulls(fields)
        if isinstance(by_medium := given.get("media_io_kwargs"), dict) and by_medium.get("image"):
            raise InvalidRequestError("media_io_kwargs", "Octavo has no options for reading an image")
        return screened(given)


class JsonSchema(BaseModel):
    model_config = ConfigDict(extra="allow")  # so that a schema in the wrong place is noticed

    name: str | None = None
    definition: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None


class ResponseFormat(JsonSchema):
    """It has the fields of its `json_schema` too, since some servers take them here."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class GenerationFields(RequestFields, SamplingFields):
    """How to generate, for a chat and for a plain prompt alike."""

    stream: bool = False
    request_id: str | None = Field(None, max_length=256)
    cache_salt: CacheSalt = None
    response_format: ResponseFormat | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: Alternatives | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None


class TemplateFields(BaseModel):
    """What turns messages into a prompt."""

    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    tools: Tools = []
    reasoning_effort: str | None = None
    cache_salt: CacheSalt = None
    mm_processor_kwargs: Any = None  # refused beside an image


class ReplyOptions(NamedTuple):
    """What only some dialects can ask of a reply."""

    logprobs: int | None = None  # how many of the likeliest tokens go with each token; None for no logprobs at all
    has_prompt: bool = False
    has_routed_experts: bool = False  # if the replicas report them
    max_tokens_field: str = "max_tokens"


class Conversation(GenerationFields, TemplateFields):
    """Its messages and tools are in the form that chat templates take."""

    messages: Messages
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    max_tokens: int | None = Field(None, ge=0, lt=2**32)
    add_special_tokens: bool = False  # the template writes them

    @property
    def is_call_forced(self) -> bool:
        return self.tool_choice == "required" or isinstance(self.tool_choice, NamedTool)

    def reply_options(self) -> ReplyOptions:
        return ReplyOptions()
