"""The request bodies to send."""

import itertools
import logging
import random
from collections.abc import Iterator

from octavo._bench.dataset import Body, read_dataset
from octavo._settings import BenchSettings

log = logging.getLogger(__name__)

# Each is one token in the usual vocabularies.
_WORDS = (
    *("time", "year", "way", "day", "man", "world", "life", "hand", "part", "child", "eye", "place", "work", "week"),
    *("case", "point", "home", "water", "room", "money", "story", "fact", "month", "book", "job", "word", "side"),
    *("kind", "head", "house", "power", "hour", "game", "line", "end", "law", "car", "city", "name", "team"),
)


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
    yield from (dataset := read_dataset(path, output_len))
    log.warning("%s has run out and starts again, so the server may answer from its prefix cache", path)
    yield from itertools.cycle(dataset)


def warm_up_body(settings: BenchSettings, like: Body) -> Body:
    return _complete(next(_synthetic(4)) | {"max_tokens": 4}, settings.model_copy(update={"chat": "messages" in like}))


def bodies(settings: BenchSettings) -> Iterator[Body]:
    output_len = settings.output_len if "output_len" in settings.model_fields_set else None
    given = _repeated(settings.dataset, output_len) if settings.dataset else _synthetic(settings.input_len)
    return (_complete(body, settings) for body in given)
