"""The arguments of `LLM`'s methods, in all the forms that vLLM takes."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tqdm.auto import tqdm

from octavo.lora.request import LoRARequest
from octavo_api.generation.async_llm import AsyncLLM
from octavo_api.generation.processor import Prompt, describe_adapter
from octavo_api.requests.sampling_params import RequestOutputKind, SamplingParams
from octavo_api.settings import TextSettings
from octavo_api.text.prompt_images import PromptImages
from octavo_api.text.templates.control_tokens import RenderedChat
from octavo_proto import engine_pb2 as pb
from octavo_runtime.errors import StartupError

Params = SamplingParams | Sequence[SamplingParams] | None
Priority = int | Sequence[int] | None
LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None
Progress = bool | Callable[..., Any]

_TOKENIZATION_KEYS = ("add_special_tokens", "truncate_prompt_tokens")
_IMAGES = "multi_modal_data"


def refuse_if_given(**arguments: object) -> None:
    """For arguments that scripts pass on as None, and that otherwise ask for what Octavo lacks."""
    for name, value in arguments.items():
        if any(value) if isinstance(value, list | tuple) else value:
            raise ValueError(f"{name}: Octavo does not support it, so it must be None")


def id_set(request_ids: str | Iterable[str]) -> set[str]:
    return {request_ids} if isinstance(request_ids, str) else set(request_ids)


def progress_bar(use_tqdm: Progress, total: int, title: str) -> Any:
    make_bar = use_tqdm if callable(use_tqdm) else tqdm
    return make_bar(total=total, desc=title, unit="prompt", disable=not use_tqdm)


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


def checked(params: object, /, **changes: Any) -> SamplingParams:
    """A copy, validated again since a list in it may have been changed in place."""
    if not isinstance(params, SamplingParams):
        raise ValueError(f"sampling_params: expected SamplingParams, not {type(params).__name__}")
    return SamplingParams(**dict(params) | {name: value for name, value in changes.items() if value is not None})


def _one_for_each(name: str, given: object, count: int) -> Sequence[Any]:
    """An argument is one value for all prompts, or a list with one for each."""
    values = given if isinstance(given, list | tuple) else [given] * count
    if len(values) != count:
        raise ValueError(f"{name}: there are {len(values)} for {count} prompts")
    return values


def params_for_each(count: int, params: Params, priority: Priority, truncate: int | None) -> list[SamplingParams]:
    """Prompts that were given the same parameters share one copy."""
    listed = _one_for_each("sampling_params", params, count)
    ranks = _one_for_each("priority", list(priority) if isinstance(priority, Iterable) else priority, count)
    keys = [(id(each), rank) for each, rank in zip(listed, ranks, strict=True)]
    copies = {
        key: checked(each, priority=key[1], truncate_prompt_tokens=truncate, output_kind=RequestOutputKind.FINAL_ONLY)
        for key, each in dict(zip(keys, listed, strict=True)).items()
    }
    return [copies[key] for key in keys]


class Adapters:
    """A request's files are read once, which vLLM's users count on. A new name or number reads them again."""

    def __init__(self, settings: TextSettings) -> None:
        self._settings = settings
        self.known: dict[LoRARequest, pb.Adapter] = {}

    def for_each(self, count: int, requests: LoRARequests) -> list[pb.Adapter | None]:
        return list(map(self.find, _one_for_each("lora_request", requests, count)))

    def find(self, request: object) -> pb.Adapter | None:
        if request is None:
            return None
        if not isinstance(request, LoRARequest):
            raise ValueError(f"lora_request: expected a LoRARequest, not {type(request).__name__}")
        if not self._settings.enable_lora:
            raise ValueError("lora_request: it needs a model that was made with enable_lora=True")
        if request not in self.known:
            try:
                self.known[request] = describe_adapter(os.fspath(request.lora_path), self._settings)
            except StartupError as error:
                raise ValueError(f"lora_request: {error}") from None
        return self.known[request]


async def with_images_laid_out(llm: AsyncLLM, prompt: Prompt) -> Prompt:
    """For `multi_modal_data`: images beside a prompt that has their placeholders."""
    if not isinstance(prompt, Mapping) or _IMAGES not in prompt:
        return prompt
    fields = dict(prompt)
    data = fields.pop(_IMAGES)
    if not isinstance(data, Mapping) or any(value is not None for kind, value in data.items() if kind != "image"):
        raise ValueError(f'{_IMAGES}: it must be {{"image": one or a list}}; Octavo takes no video or audio')
    given = data.get("image")
    sources = list(given) if isinstance(given, list | tuple) else [] if given is None else [given]
    if not sources:
        return fields
    limits = await llm.fleet.limits()
    images = await llm.processor.image_reader(_IMAGES).read(sources, _IMAGES, limits.max_model_len)
    if (ids := fields.pop("prompt_token_ids", None)) is not None:
        return fields | {"prompt": RenderedChat("", images=images), "prompt_token_ids": _laid_out(llm, ids, images)}
    if not isinstance(text := fields.get("prompt"), str):
        return fields  # the processor words the error
    return fields | {"prompt": RenderedChat(text=images.laid_out(text), images=images)}


def _laid_out(llm: AsyncLLM, ids: Sequence[int], images: PromptImages) -> list[int]:
    tokenizer = llm.processor.tokenizer
    placeholder = tokenizer.added_tokens()[images.layouts.placeholder]
    ids = list(ids)
    if (found := ids.count(placeholder)) != len(images.pictures):
        raise ValueError(
            f"{_IMAGES}: the prompt has the token {placeholder} {found} time(s), for {len(images.pictures)} image(s)"
        )
    layouts = (tokenizer.encode(picture.layout.text, add_special_tokens=False) for picture in images.pictures)
    return images.with_runs([token for each in ids for token in (next(layouts) if each == placeholder else [each])])
