"""Request bodies. A null is an absent field, and a field that we have never heard of is ignored."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

from octavo_api.errors import InvalidRequestError
from octavo_api.sampling_params import SamplingFields

# Fields of OpenAI or vLLM that would change the output and that we lack, with the values that change nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template": (),
    "documents": ([],),
    "echo": (False,),
    "function_call": ("none",),
    "functions": ([],),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "logits_processors": ([],),
    "modalities": (["text"],),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "response_format": ({"type": "text"},),
    "spaces_between_special_tokens": (True,),
    "structured_outputs": (),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
}


class Body(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    model: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise InvalidRequestError(None, "the body must be a JSON object")
        present = {name: value for name, value in fields.items() if value is not None}
        for name in sorted(present.keys() & _UNSUPPORTED.keys()):
            if present[name] not in _UNSUPPORTED[name]:
                raise InvalidRequestError(name, "Octavo does not support this")
        return present


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationBody(Body, SamplingFields):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    request_id: str | None = Field(None, max_length=256)
    cache_salt: str | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False


class ChatFields(BaseModel):
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}


class CompletionBody(GenerationBody):
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    logprobs: int | None = Field(None, ge=0, lt=2**32)
    add_special_tokens: bool = True


class ChatBody(GenerationBody, ChatFields):
    messages: list[dict[str, Any]]
    max_tokens: int | None = Field(None, ge=1, lt=2**32)
    max_completion_tokens: int | None = Field(None, ge=1, lt=2**32)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, lt=2**32)
    add_special_tokens: bool = False  # the template writes them


class TokenizeBody(Body, ChatFields):
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: list[Annotated[int, Field(strict=True)]]
