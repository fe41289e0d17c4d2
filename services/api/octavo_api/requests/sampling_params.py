from enum import Enum
from functools import cache
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from octavo_api.requests.foreign_fields import screened
from octavo_api.text.structured_output.params import StructuredOutputsParams as StructuredOutputsParams
from octavo_proto import MAX_LOGIT_BIASES, MAX_STOP_TOKENS
from octavo_proto.sampling import PARAMETERS

MAX_CHOICES = 1024
MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 4096
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_LENGTH = 256
_FLOAT32_MAX = 3.4e38

TokenId = Annotated[int, Field(ge=0, lt=2**32)]
TokenCount = Annotated[int, Field(ge=0, lt=2**32)]
StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
BadWord = Annotated[str, Field(min_length=1, max_length=MAX_BAD_WORD_LENGTH)]


def _parameter(name: str) -> Any:
    """The field for one of PARAMETERS. With no upper bound of its own, it has that of the kernels' type."""
    parameter = PARAMETERS[name]
    bounds: dict[str, Any] = {"ge": parameter.at_least, "gt": parameter.above}
    if parameter.at_most is not None:
        bounds["le"] = parameter.at_most
    elif parameter.kind is int:
        bounds["lt"] = 2**63
    else:
        bounds["le"] = _FLOAT32_MAX
    return Field(parameter.default, **bounds)


def _as_list(value: object) -> object:
    if value is None:
        return []
    return [value] if isinstance(value, str) else value


@cache
def _nullable(kind: type[BaseModel]) -> set[str]:
    """The fields in which None is a value, and does not stand for the default."""
    none_by_default = {name for name, field in kind.model_fields.items() if field.default is None}
    return none_by_default | {"max_tokens"}


class RequestOutputKind(Enum):
    """What each item of `AsyncLLM.generate` holds."""

    CUMULATIVE = 0  # everything so far
    DELTA = 1  # only what is new
    FINAL_ONLY = 2  # everything, once, at the end


class SamplingFields(BaseModel):
    """The parameters that mean the same in Python and over HTTP."""

    model_config = ConfigDict(allow_inf_nan=False)

    n: int = Field(1, ge=1, le=MAX_CHOICES)
    # Each of PARAMETERS is named here, so that callers' editors and type checkers know of it.
    temperature: float = _parameter("temperature")
    top_p: float = _parameter("top_p")
    top_k: int = _parameter("top_k")
    min_p: float = _parameter("min_p")
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    repetition_penalty: float = _parameter("repetition_penalty")
    frequency_penalty: float = _parameter("frequency_penalty")
    presence_penalty: float = _parameter("presence_penalty")
    logit_bias: dict[TokenId, float] = Field({}, max_length=MAX_LOGIT_BIASES)
    max_tokens: int | None = Field(16, ge=0, lt=2**32)
    min_tokens: TokenCount = 0
    stop: Annotated[
        list[StopString], BeforeValidator(_as_list, json_schema_input_type=StopString | list[StopString])
    ] = Field([], max_length=MAX_STOP_STRINGS)
    # Half of the worker's table, since the model's own end tokens go there too.
    stop_token_ids: Annotated[list[TokenId], BeforeValidator(_as_list)] = Field([], max_length=MAX_STOP_TOKENS // 2)
    allowed_token_ids: list[TokenId] | None = Field(None, min_length=1, max_length=2**20, fail_fast=True)
    bad_words: list[BadWord] = Field([], max_length=MAX_BAD_WORDS)
    thinking_token_budget: int | None = Field(None, ge=-1, lt=2**32)
    structured_outputs: StructuredOutputsParams | None = None
    prompt_logprobs: int | None = Field(None, ge=-1, lt=2**32)
    truncate_prompt_tokens: int | None = Field(None, ge=-1, lt=2**32)
    truncation_side: Literal["left", "right"] = "left"
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    priority: int = Field(0, ge=-(2**63), lt=2**63)
    routed_experts_prompt_start: TokenCount = 0

    @model_validator(mode="before")
    @classmethod
    def _none_is_absent(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        # An assignment comes through here too, with every field, and those that hold None must stay.
        return {name: value for name, value in fields.items() if value is not None or name in _nullable(cls)}


class SamplingParams(SamplingFields):
    """How to generate, with vLLM's names and defaults. `max_tokens=None` is the rest of the context."""

    model_config = ConfigDict(extra="forbid", validate_assignment=True)

    logprobs: int | None = Field(None, ge=-1, lt=2**32)
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    detokenize: bool = True

    @model_validator(mode="before")
    @classmethod
    def _in_our_names(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        fields = screened(fields)
        if "guided_decoding" in fields:  # the older name
            fields["structured_outputs"] = fields.pop("guided_decoding") or fields.get("structured_outputs")
        return fields

    def clone(self) -> Self:
        return self.model_copy(deep=True)


class PackingParams(SamplingParams):
    """Parameters whose results hold PackedLogprobs in place of lists. They cannot be cumulative."""
