"""`multi_modal_data`: images beside a prompt that has their placeholders."""

from collections.abc import Mapping, Sequence

from octavo_api.generation.async_llm import AsyncLLM
from octavo_api.generation.processor import Prompt
from octavo_api.text.prompt_images import PromptImages
from octavo_api.text.templates.control_tokens import RenderedChat

_FIELD = "multi_modal_data"


async def with_images_laid_out(llm: AsyncLLM, prompt: Prompt) -> Prompt:
    if not isinstance(prompt, Mapping) or _FIELD not in prompt:
        return prompt
    fields = dict(prompt)
    data = fields.pop(_FIELD)
    if not isinstance(data, Mapping) or any(value is not None for kind, value in data.items() if kind != "image"):
        raise ValueError(f'{_FIELD}: it must be {{"image": one or a list}}; Octavo takes no video or audio')
    given = data.get("image")
    sources = list(given) if isinstance(given, list | tuple) else [] if given is None else [given]
    if not sources:
        return fields
    images = await llm.processor.read_images(sources, _FIELD, await llm.fleet.limits())
    if (ids := fields.pop("prompt_token_ids", None)) is not None:
        return fields | {
            "prompt": RenderedChat(text="", images=images),
            "prompt_token_ids": _laid_out(llm, ids, images),
        }
    if not isinstance(text := fields.get("prompt"), str):
        return fields  # the processor words the error
    return fields | {"prompt": RenderedChat(text=images.laid_out(text), images=images)}


def _laid_out(llm: AsyncLLM, ids: Sequence[int], images: PromptImages) -> list[int]:
    tokenizer = llm.processor.tokenizer
    placeholder = tokenizer.added_tokens()[images.layouts.placeholder]
    ids = list(ids)
    if (found := ids.count(placeholder)) != len(images.pictures):
        raise ValueError(
            f"{_FIELD}: the prompt has the token {placeholder} {found} time(s), for {len(images.pictures)} image(s)"
        )
    layouts = (tokenizer.encode(picture.layout.text, add_special_tokens=False) for picture in images.pictures)
    return images.with_runs([token for each in ids for token in (next(layouts) if each == placeholder else [each])])
