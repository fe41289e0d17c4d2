"""The requests to send."""

import itertools
import json
import logging
import random
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from octavo._client import CHAT, COMPLETIONS, EMBEDDINGS, RERANK, STREAMED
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
Request = tuple[str, Body]  # with its route

# By vLLM's names for its backends.
ROUTES = {
    "openai": COMPLETIONS,
    "vllm": COMPLETIONS,
    "openai-chat": CHAT,
    "openai-embeddings": EMBEDDINGS,
    "vllm-rerank": RERANK,
}
# A body with one of these fields suits that route alone. A prompt suits any.
_OWN_ROUTES = {"messages": CHAT, "input": EMBEDDINGS, "documents": RERANK}

_CHARACTERS_A_TOKEN = 4  # an estimate, since a client has no tokenizer
# The ShareGPT conversations that vLLM's benchmark keeps.
_MIN_TOKENS = 4
_MAX_PROMPT_TOKENS = 1024
_MAX_TOKENS = 2048


def _own_route(body: Body) -> str | None:
    if body.get("prompt") and not body.get("messages"):
        return None
    return next((route for name, route in _OWN_ROUTES.items() if isinstance(body.get(name), str | list)), None)


def _read_dataset(path: str, output_len: int | None) -> list[Body]:
    """From JSON lines or one JSON array. `output_len` replaces the length of a conversation's recorded answer."""
    bodies = []
    for place, entry in _entries(path):
        body = entry.get("body", entry) if isinstance(entry, dict) else {"prompt": entry}
        if isinstance(body, dict) and (_own_route(body) or isinstance(body.get("prompt"), str | list)):
            bodies.append(body)
        elif not isinstance(body, dict) or not isinstance(body.get("conversations"), list):
            raise StartupError(f"{place} of {path} has neither a prompt nor messages, input or documents")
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


def _words(count: int) -> list[str]:
    """New in each run, or the last run's would be in the server's cache."""
    return random.choices(_WORDS, k=count)


def _synthetic(settings: BenchSettings) -> Iterator[Body]:
    prefixes = [_words(settings.random_prefix_len) for _ in range(settings.num_prefixes)]
    while True:
        random.shuffle(prefixes)  # a fixed order could fall in step with a round-robin router
        for prefix in prefixes:
            yield {"prompt": " ".join(prefix + _words(settings.input_len))}


def _repeated(dataset: Sequence[Body], path: str) -> Iterator[Body]:
    yield from dataset
    log.warning("%s has run out and starts again, so the server may answer from its prefix cache", path)
    yield from itertools.cycle(dataset)


def _pooling_body(entries: Sequence[Body], route: str) -> Body:
    texts = [entry.get("prompt") for entry in entries]
    if route == EMBEDDINGS:
        return {"input": texts}
    words = [str(text).split() for text in texts]  # as in vLLM, half of a pair is the query
    documents = [" ".join(each[len(each) // 2 :]) for each in words]
    return {"query": " ".join(words[0][: (len(words[0]) + 1) // 2]), "documents": documents}


class Source:
    """A dataset goes on from load to load. Synthetic prefixes are new for each, so that every load starts cold."""

    def __init__(self, settings: BenchSettings) -> None:
        self._settings = settings
        self._dataset: Iterator[Body] | None = None
        route = CHAT if settings.chat else ROUTES.get(settings.backend or "")
        if path := settings.dataset:
            if settings.random_prefix_len:
                raise StartupError("--random-prefix-len is for synthetic prompts, and not for a dataset's")
            dataset = _read_dataset(path, settings.output_len if "output_len" in settings.model_fields_set else None)
            self._dataset = _repeated(dataset, path)
            if own_routes := set(filter(None, map(_own_route, dataset))):
                route = route or (min(own_routes) if all(map(_own_route, dataset)) else COMPLETIONS)
                if len({each in STREAMED for each in (route, *own_routes)}) > 1:
                    raise StartupError(f"{path}, with --backend, mixes generating with embedding or reranking")
                if settings.random_batch_size > 1:
                    raise StartupError(f"--random-batch-size joins plain prompts, and {path} has whole requests")
        self.routes = [route] if route else [COMPLETIONS, EMBEDDINGS, RERANK]  # those that may suit, best first

    def warm_up(self, model: str, route: str) -> Request:
        return self._request([{"prompt": " ".join(_words(4)), "max_tokens": 4}], model, route)

    def take(self, count: int, model: str, route: str) -> list[Request]:
        entries = self._dataset or _synthetic(self._settings)
        size = self._settings.random_batch_size
        return [self._request(list(itertools.islice(entries, size)), model, route) for _ in range(count)]

    def _request(self, entries: Sequence[Body], model: str, route: str) -> Request:
        body = dict(entries[0])
        if own_route := _own_route(body):
            route = own_route
        elif route == CHAT:
            body["messages"] = [{"role": "user", "content": body.pop("prompt")}]
        elif route != COMPLETIONS:
            body = _pooling_body(entries, route)
        defaults: Body = {}
        if route not in STREAMED:
            defaults["truncate_prompt_tokens"] = -1  # vLLM's benchmark too cuts a text to the model's context
        elif "max_completion_tokens" not in body:
            defaults["max_tokens"] = self._settings.output_len
        if route in STREAMED and self._settings.ignore_eos:
            defaults["ignore_eos"] = True
        return route, defaults | body | self._settings.extra_body | {"model": model}
