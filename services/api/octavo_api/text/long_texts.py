"""Tokenizes a long text a piece at a time, with the same result.

The Rust core takes 80 to 300 bytes for each byte of a text, and hands back all its ids while it holds the interpreter.
"""

import re
from collections.abc import Iterator
from typing import Any

from octavo_api.errors import InvalidRequestError

MAX_TOKENS = 10_000_000
MAX_UNBROKEN = 1 << 19  # characters in which no word ends
_PIECE = 1 << 18  # characters
_CONTEXT = 512  # characters on each side of a cut, which is more than any token has
_WORD_END = re.compile(r"(?<=\w)\W|(?<=\S)\s")
_STRIDE = 1021  # characters between tries of a cut; a prime, so that a text that repeats is tried at many places


def encode(core: Any, text: str, add_special_tokens: bool) -> list[int]:
    if len(text) <= _PIECE:
        return _encode_whole(core, text, add_special_tokens)
    opening, closing = _special_tokens(core) if add_special_tokens else ([], [])
    tokens = opening
    shared: dict[int, int] = {}  # one object for each id, so that a token takes 8 bytes
    for start, end in _pieces(core, text):
        # After its context, so that it is not taken for a text's beginning and given a leading space.
        context = text[max(start - _CONTEXT, 0) : start]
        ids = _encode_whole(core, context + text[start:end])[len(_encode_whole(core, context)) :]
        tokens += map(shared.setdefault, ids, ids)
        if len(tokens) > MAX_TOKENS:
            raise InvalidRequestError(None, f"a text to tokenize may have at most {MAX_TOKENS} tokens")
    tokens += closing
    return tokens


def _encode_whole(core: Any, text: str, add_special_tokens: bool = False) -> list[int]:
    # Only the batch call releases the GIL.
    ids: list[int] = core.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
    return ids


def _special_tokens(core: Any) -> tuple[list[int], list[int]]:
    """Those that go before a text, and those after."""
    sample = core.encode("a")
    own = [index for index, sequence in enumerate(sample.sequence_ids) if sequence is not None]
    return sample.ids[: own[0]], sample.ids[own[-1] + 1 :]


def _pieces(core: Any, text: str) -> Iterator[tuple[int, int]]:
    start = 0
    while start < len(text):
        end = _next_cut(core, text, start + _PIECE)
        yield start, end
        start = end


def _next_cut(core: Any, text: str, earliest: int) -> int:
    """The end of a word where the tokenizer also ends a token, whatever follows."""
    for begin in range(earliest, earliest + MAX_UNBROKEN, _STRIDE):
        if begin >= len(text):
            return len(text)
        if word_end := _WORD_END.search(text, begin, begin + _STRIDE):
            cut = word_end.start()
            before = _encode_whole(core, text[cut - _CONTEXT : cut])
            if _encode_whole(core, text[cut - _CONTEXT : cut + _CONTEXT])[: len(before)] == before:
                return cut
    raise InvalidRequestError(None, f"a text to tokenize may have at most {MAX_UNBROKEN} characters without a break")
