"""From an output's tokens to the text that can be sent, as they come."""

import codecs
from bisect import bisect_left
from collections.abc import Collection, Sequence
from functools import lru_cache

from octavo_api.text.tokenization.tokenizer import Tokenizer

_LONGEST_CHARACTER = 4  # bytes, and so tokens
_MOST_HIDDEN_AT_START = 256  # tokens before a text's start; each choice looks at them
# When a long beginning of a stop string comes to nothing, it is let go this fast, which bounds the work for one token.
_RELEASED_CHARACTERS = 64


class Detokenizer:
    """Turns tokens into text one at a time, holding back the bytes of an unfinished character."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], hidden: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._hidden = hidden
        self._held = b""
        self._at_start = len(prompt) <= _MOST_HIDDEN_AT_START and all(token in hidden for token in prompt)
        if not self._at_start:
            for token in prompt[-_LONGEST_CHARACTER:]:
                self.add(token)  # the output may finish a character that the prompt began

    def add(self, token: int) -> str:
        if token in self._hidden:
            return ""
        data = self._held + self._tokenizer.token_bytes(token)
        if self._at_start:
            self._at_start = False
            data = self._tokenizer.first_token_bytes(token)
        text, num_used = codecs.utf_8_decode(data, "replace", False)  # not final, so it leaves an unfinished end
        self._held = data[num_used:]
        return text

    def flush(self) -> str:
        """U+FFFD for the bytes that were never completed."""
        held = self._held
        self._held = b""
        return held.decode(errors="replace")


@lru_cache(maxsize=8)
def _indexed(stops: tuple[str, ...]) -> tuple[tuple[str, ...], frozenset[str]]:
    """The strings in order, and their first characters. A request's choices share them."""
    return tuple(sorted(stops)), frozenset(stop[0] for stop in stops)


class StopStrings:
    """Passes text through, holding back an ending that could still become a stop string."""

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops, self._first_characters = _indexed(tuple(stops))
        self._include_stop = include_stop
        self._held = ""
        self.matched: str | None = None

    def add(self, text: str, may_stop: bool = True) -> str:
        """The text that can be sent now. If a stop string has been found, `matched` is set."""
        if not self._stops:
            return text
        num_new = len(text)
        text = self._held + text
        if may_stop and (end := self._first_end(text, num_new)):
            self.matched = max((stop for stop in self._stops if text.endswith(stop, 0, end)), key=len)
            self._held = ""
            return text[: end if self._include_stop else end - len(self.matched)]
        most = min(len(text), num_new + _RELEASED_CHARACTERS)
        hold_from = next((index for index in range(most) if self._could_start(text, index)), most)
        self._held = text[hold_from:]
        return text[:hold_from]

    def flush(self) -> str:
        held = self._held
        self._held = ""
        return held

    def _first_end(self, text: str, num_new: int) -> int | None:
        """Of a stop string that ends in the new text. One that ended earlier came before `min_tokens`."""
        for end in range(len(text) - num_new + 1, len(text) + 1):
            if text.endswith(self._stops, 0, end):
                return end
        return None

    def _could_start(self, text: str, index: int) -> bool:
        if text[index] not in self._first_characters:
            return False
        ending = text[index:]
        place = bisect_left(self._stops, ending)  # where those that begin with it are
        return place < len(self._stops) and self._stops[place].startswith(ending)
