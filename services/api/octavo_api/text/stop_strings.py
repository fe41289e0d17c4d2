from collections.abc import Sequence


class StopStrings:
    """Passes text through, holding back only an ending that could still become a stop string."""

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops, self._include_stop = stops, include_stop
        self._first_characters = frozenset(stop[0] for stop in stops)
        self._held = ""
        self.matched: str | None = None

    def add(self, text: str, may_stop: bool = True) -> str:
        if not self._stops:
            return text
        seen, text = len(self._held), self._held + text
        if may_stop and (match := self._first_to_end(text, seen)):
            end, start, self.matched = match
            self._held = ""
            return text[: end if self._include_stop else start]
        keep = next((index for index in range(len(text)) if self._could_start(text, index)), len(text))
        self._held = text[keep:]
        return text[:keep]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _first_to_end(self, text: str, seen: int) -> tuple[int, int, str] | None:
        starts = ((text.find(stop, max(seen - len(stop) + 1, 0)), stop) for stop in self._stops)
        return min(((start + len(stop), start, stop) for start, stop in starts if start >= 0), default=None)

    def _could_start(self, text: str, index: int) -> bool:
        return text[index] in self._first_characters and any(stop.startswith(text[index:]) for stop in self._stops)
