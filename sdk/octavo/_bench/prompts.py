"""The request bodies to send."""

import itertools
import json
import logging
import random
from collections.abc import Iterator
from typing import Any

from octavo._settings import BenchSettings
from octavo._text_files import read_lines
from octavo_runtime.errors import StartupError

log = logging.getLogger(__name__)

Body = dict[str, Any]

# Each is one token in the usual vocabularies.
_WORDS = (
    *("time", "year", "way", "day", "man", "world", "life", "hand", "part", "child", "eye", "place", "work", "week"),
    *("case", "point", "home", "water", "room", "money", "story", "fact", "month", "book", "job", "word", "side"),
    *("kind", "head", "house", "power", "hour", "game", "line", "end", "law", "car", "city", "name", "team"),
)


def _read_dataset(path: str) -> list[Body]:
    bodies = []
    for number, line in read_lines(path):
        try:
            entry = json.loads(line)
        except (RecursionError, ValueError) as error:
            raise StartupError(f"line {number} of {path} is not JSON: {error}") from None
        body = entry.get("body", entry) if isinstance(entry, dict) else {"prompt": entry}
        if not isinstance(body, dict) or not isinstance(body.get("messages") or body.get("prompt"), str | list):
            raise StartupError(f"line {number} of {path} has neither a prompt nor messages")
        bodies.append(body)
    if not bodies:
        raise StartupError(f"{path} is empty")
    return bodies


def _synthetic(words: int) -> Iterator[Body]:
    chance = random.Random()  # new in each run, or the last run's would be in the server's cache
    while True:
        yield {"prompt": " ".join(chance.choices(_WORDS, k=words))}


def _complete(body: Body, settings: BenchSettings) -> Body:
    defaults: Body = {"ignore_eos": True} if settings.ignore_eos else {}
    if "max_completion_tokens" not in body:
        defaults["max_tokens"] = settings.output_len
    body = defaults | body | {"stream_options": {"include_usage": True}}
    if settings.chat and "messages" not in body:
        body["messages"] = [{"role": "user", "content": body.pop("prompt")}]
    return body


def _repeated(path: str) -> Iterator[Body]:
    yield from (dataset := _read_dataset(path))
    log.warning("%s has run out and starts again, so the server may answer from its prefix cache", path)
    yield from itertools.cycle(dataset)


def warm_up_body(settings: BenchSettings, like: Body) -> Body:
    return _complete(next(_synthetic(4)) | {"max_tokens": 4}, settings.model_copy(update={"chat": "messages" in like}))


def bodies(settings: BenchSettings) -> Iterator[Body]:
    given = _repeated(settings.dataset) if settings.dataset else _synthetic(settings.input_len)
    return (_complete(body, settings) for body in given)
