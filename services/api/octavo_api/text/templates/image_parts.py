"""Images on their way through a chat template. Until the last step, a mark in a message's text stands for each."""

import itertools
import re
import secrets
from collections.abc import Callable

from octavo_api.text.templates.capabilities import Json

IMAGE_PART = object()  # in a message's content, once its image has been taken out
MARK = f"Z{secrets.token_hex(12)}IZ"  # which no user can guess
_NUMBERED_MARK = re.compile(rf"{MARK}(\d+)Z")


def rearranged(conversation: list[Json], rearrange: Callable[[list[Json]], list[Json]]) -> tuple[list[Json], list[int]]:
    """Also the new order of the images, which must move with their messages."""
    numbers = itertools.count()

    def numbered(message: Json) -> Json:
        return message | {"content": re.sub(MARK, lambda _: f"{MARK}{next(numbers)}Z", message["content"])}

    moved = rearrange(list(map(numbered, conversation)))
    order = [int(number) for message in moved for number in _NUMBERED_MARK.findall(message["content"])]
    return [message | {"content": _NUMBERED_MARK.sub(MARK, message["content"])} for message in moved], order


def as_parts(conversation: list[Json]) -> list[Json]:
    """For a template that writes its own placeholders."""

    def parts_of(text: str) -> list[Json]:
        parts: list[Json] = []
        for piece in text.split(MARK):
            parts += [{"type": "text", "text": piece}] if piece else []
            parts.append({"type": "image"})
        return parts[:-1]

    def converted(message: Json) -> Json:
        content = message["content"]
        text = content if isinstance(content, str) else content[0]["text"]
        return message | {"content": parts_of(text)} if MARK in text else message

    return list(map(converted, conversation))
