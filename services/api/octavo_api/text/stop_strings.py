from collections.abc import Sequence
from typing import NamedTuple


class _Match(NamedTuple):
    """They compare as tuples, so the least is the first to end, as if the text came a character at a time."""

    end: int
    start: int
    stop: str


class StopStrings:
    """Passes text through, holding back only an ending that could still become a stop string."""

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._first_characters = frozenset(stop[0] for stop in stops)
        self._held = ""
        self.matched: str | None = None

    def add(self, text: str, may_stop: bool = True) -> str:
        """The text that can be sent now. If a stop string has been found, `matched` is set."""
        if not self._stops:
            return text
        num_seen = len(self._held)
        text = self._held + text
        match = self._first_match(text, num_seen) if may_stop else None
        if match:
            self.matched = match.stop
            self._held = ""
            return text[: match.end if self._include_stop else match.start]
        hold_from = next((index for index in range(len(text)) if self._could_start(text, index)), len(text))
        self._held = text[hold_from:]
        return text[:hold_from]

    def flush(self) -> str:
        held = self._held
        self._held = ""
        return held

    def _first_match(self, text: str, num_seen: int) -> _Match | None:
        """Among those that end in the new text. One that ended earlier came before `min_tokens`."""
        matches = []
        for stop in self._stops:
            start = text.find(stop, max(num_seen - len(stop) + 1, 0))
            if start >= 0:
                matches.append(_Match(end=start + len(stop), start=start, stop=stop))
        return min(matches, default=None)

    def _could_start(self, text: str, index: int) -> bool:
        return text[index] in self._first_characters and any(stop.startswith(text[index:]) for stop in self._stops)
