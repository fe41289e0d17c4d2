"""The arguments of `generate` and `chat`, in all the forms that vLLM takes."""

from collections.abc import Mapping, Sequence
from typing import Any

from octavo_api.generation.processor import Prompt
from octavo_api.requests.sampling_params import RequestOutputKind, SamplingParams

Params = SamplingParams | Sequence[SamplingParams] | None
Priority = int | Sequence[int] | None

_TOKENIZATION_KEYS = ("add_special_tokens", "truncate_prompt_tokens")


def refuse_if_given(**arguments: object) -> None:
    """For arguments that scripts pass on as None, and that otherwise ask for what Octavo lacks."""
    for name, value in arguments.items():
        if any(value) if isinstance(value, list | tuple) else value:
            raise ValueError(f"{name}: Octavo does not support it, so it must be None")


def checked_tokenization(options: Mapping[str, Any] | None) -> Mapping[str, Any]:
    given = {name: value for name, value in (options or {}).items() if value is not None}
    if unknown := given.keys() - _TOKENIZATION_KEYS:
        raise ValueError(f"tokenization_kwargs: it takes {' and '.join(_TOKENIZATION_KEYS)}, not {min(unknown)}")
    return given


def plain_prompt(prompt: Prompt, add_special_tokens: bool | None = None) -> Prompt:
    """Without the keys that are None."""
    fields = {"prompt": prompt} if isinstance(prompt, str) else prompt
    if not isinstance(fields, Mapping):
        return prompt  # the processor words the error
    fields = {"add_special_tokens": add_special_tokens, **fields}
    return {name: value for name, value in fields.items() if value is not None}


def checked(params: object, **changes: Any) -> SamplingParams:
    """A copy, validated again since a list in it may have been changed in place."""
    if not isinstance(params, SamplingParams):
        raise ValueError(f"sampling_params: expected SamplingParams, not {type(params).__name__}")
    return SamplingParams(**dict(params) | {name: value for name, value in changes.items() if value is not None})


def params_for_each(count: int, params: Params, priority: Priority, truncate: int | None) -> list[SamplingParams]:
    """Prompts that were given the same parameters share one copy."""
    listed = list(params) if isinstance(params, list | tuple) else [params] * count
    ranks = [priority] * count if priority is None or isinstance(priority, int) else priority
    for name, values in (("sampling_params", listed), ("priority", ranks)):
        if len(values) != count:
            raise ValueError(f"{name}: there are {len(values)} for {count} prompts")
    keys = [(id(each), rank) for each, rank in zip(listed, ranks, strict=True)]
    copies = {
        key: checked(each, priority=key[1], truncate_prompt_tokens=truncate, output_kind=RequestOutputKind.FINAL_ONLY)
        for key, each in dict(zip(keys, listed, strict=True)).items()
    }
    return [copies[key] for key in keys]
