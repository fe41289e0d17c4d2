from enum import Enum
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from octavo_proto import MAX_LOGIT_BIASES, MAX_STOP_TOKENS

MAX_CHOICES = 1024
MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 4096
_FLOAT32_MAX = 3.4e38

TokenId = Annotated[int, Field(ge=0, lt=2**32)]
TokenCount = Annotated[int, Field(ge=0, lt=2**32)]
StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]


class RequestOutputKind(Enum):
    """What each item of `AsyncLLM.generate` holds."""

    CUMULATIVE = 0  # everything so far
    DELTA = 1  # only what is new
    FINAL_ONLY = 2  # everything, once, at the end


class SamplingFields(BaseModel):
    """The parameters that mean the same in Python and over HTTP."""

    model_config = ConfigDict(allow_inf_nan=False)

    n: int = Field(1, ge=1, le=MAX_CHOICES)
    temperature: float = Field(1.0, ge=0, le=_FLOAT32_MAX)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**63)
    min_p: float = Field(0.0, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    repetition_penalty: float = Field(1.0, gt=0, le=_FLOAT32_MAX)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    logit_bias: dict[TokenId, float] = Field({}, max_length=MAX_LOGIT_BIASES)
    max_tokens: int | None = Field(16, ge=1, lt=2**32)
    min_tokens: TokenCount = 0
    stop: Annotated[list[StopString], BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop)] = Field(
        [], max_length=MAX_STOP_STRINGS
    )
    stop_token_ids: list[TokenId] = Field([], max_length=MAX_STOP_TOKENS // 2)  # the rest is for the model's own
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    priority: int = Field(0, ge=-(2**63), lt=2**63)

    @model_validator(mode="before")
    @classmethod
    def _none_is_absent(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None or name == "max_tokens"}


class SamplingParams(SamplingFields):
    """How to generate, with vLLM's names and defaults. `max_tokens=None` is the rest of the context."""

    model_config = ConfigDict(extra="forbid", validate_assignment=True)

    logprobs: int | None = Field(None, ge=-1, lt=2**32)
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    def clone(self) -> Self:
        return self.model_copy(deep=True)
