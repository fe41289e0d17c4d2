"""The request bodies to send."""

import itertools
import json
import logging
import random
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from octavo._settings import BenchSettings
from octavo_runtime.errors import StartupError
from octavo_runtime.text_files import as_array, numbered_lines, read_utf8

log = logging.getLogger(__name__)

# Each is one token in the usual vocabularies.
_WORDS = (
    *("time", "year", "way", "day", "man", "world", "life", "hand", "part", "child", "eye", "place", "work", "week"),
    *("case", "point", "home", "water", "room", "money", "story", "fact", "month", "book", "job", "word", "side"),
    *("kind", "head", "house", "power", "hour", "game", "line", "end", "law", "car", "city", "name", "team"),
)
Body = dict[str, Any]

_CHARACTERS_A_TOKEN = 4  # an estimate, since a client has no tokenizer
# The ShareGPT conversations that vLLM's benchmark keeps.
_MIN_TOKENS = 4
_MAX_PROMPT_TOKENS = 1024
_MAX_TOKENS = 2048


def _read_dataset(path: str, output_len: int | None) -> list[Body]:
    """From JSON lines or one JSON array. `output_len` replaces the length of a conversation's recorded answer."""
    bodies = []
    for place, entry in _entries(path):
        body = entry.get("body", entry) if isinstance(entry, dict) else {"prompt": entry}
        if isinstance(body, dict) and isinstance(body.get("messages") or body.get("prompt"), str | list):
            bodies.append(body)
        elif not isinstance(body, dict) or not isinstance(body.get("conversations"), list):
            raise StartupError(f"{place} of {path} has neither a prompt nor messages")
        elif exchange := _first_exchange(body["conversations"], output_len):
            bodies.append(exchange)
    if not bodies:
        raise StartupError(f"{path} is empty, or has no conversation with a question and an answer of usable length")
    return bodies


def _entries(path: str) -> Iterator[tuple[str, Any]]:
    data = read_utf8(path)
    items = as_array(data)
    if items is not None and not any(isinstance(item, int) for item in items):  # which is one prompt's token ids
        yield from ((f"item {number}", item) for number, item in enumerate(items, 1))
        return
    for number, line in numbered_lines(data):
        try:
            yield f"line {number}", json.loads(line)
        except (RecursionError, ValueError) as error:
            raise StartupError(f"line {number} of {path} is not JSON: {error}") from None


def _first_exchange(conversation: list[Any], output_len: int | None) -> Body | None:
    turns = [turn for turn in conversation if isinstance(turn, dict) and isinstance(turn.get("value"), str)]
    for question, answer in pairwise(turns):
        if question.get("from", "human") not in ("human", "user"):
            continue
        prompt_tokens = len(question["value"]) // _CHARACTERS_A_TOKEN
        max_tokens = output_len or len(answer["value"]) // _CHARACTERS_A_TOKEN
        if not _MIN_TOKENS <= prompt_tokens <= _MAX_PROMPT_TOKENS:
            return None
        if not output_len and not _MIN_TOKENS <= max_tokens <= _MAX_TOKENS - prompt_tokens:
            return None
        return {"prompt": question["value"], "max_tokens": max_tokens}
    return None


def _synthetic(words: int) -> Iterator[Body]:
    chance = random.Random()  # new in each run, or the last run's would be in the server's cache
    while True:
        yield {"prompt": " ".join(chance.choices(_WORDS, k=words))}


def _complete(body: Body, settings: BenchSettings) -> Body:
    defaults: Body = {"ignore_eos": True} if settings.ignore_eos else {}
    if "max_completion_tokens" not in body:
        defaults["max_tokens"] = settings.output_len
    body = defaults | body | settings.extra_body | {"stream_options": {"include_usage": True}}
    if settings.chat and "messages" not in body:
        body["messages"] = [{"role": "user", "content": body.pop("prompt")}]
    return body


def _repeated(path: str, output_len: int | None) -> Iterator[Body]:
    yield from (dataset := _read_dataset(path, output_len))
    log.warning("%s has run out and starts again, so the server may answer from its prefix cache", path)
    yield from itertools.cycle(dataset)


def warm_up_body(settings: BenchSettings, like: Body) -> Body:
    return _complete(next(_synthetic(4)) | {"max_tokens": 4}, settings.model_copy(update={"chat": "messages" in like}))


def bodies(settings: BenchSettings) -> Iterator[Body]:
    output_len = settings.output_len if "output_len" in settings.model_fields_set else None
    given = _repeated(settings.dataset, output_len) if settings.dataset else _synthetic(settings.input_len)
    return (_complete(body, settings) for body in given)
