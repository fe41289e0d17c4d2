from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache

# When a long beginning of a stop string comes to nothing, it is let go this fast, which bounds the work for one token.
_RELEASED_CHARACTERS = 64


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
