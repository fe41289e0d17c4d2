"""Request bodies from a file: JSON lines, or one JSON array."""

import json
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from octavo_runtime.errors import StartupError
from octavo_runtime.text_files import as_array, numbered_lines, read_utf8

Body = dict[str, Any]

_CHARACTERS_A_TOKEN = 4  # an estimate, since a client has no tokenizer
# The ShareGPT conversations that vLLM's benchmark keeps.
_MIN_TOKENS = 4
_MAX_PROMPT_TOKENS = 1024
_MAX_TOKENS = 2048


def read_dataset(path: str, output_len: int | None) -> list[Body]:
    """`output_len` replaces the length of a conversation's recorded answer."""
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
