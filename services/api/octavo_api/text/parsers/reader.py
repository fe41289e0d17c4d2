"""Parsers are generators that yield when they need more text, so how the text is split cannot change their result."""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Parse = Generator[None, None, T]
Sink = Callable[[str], None]

_STRUCTURE = re.compile(r'["{}\[\]<]')  # `<` is no JSON, so it begins a tag that cuts the value off
_QUOTE_OR_ESCAPE = re.compile(r'["\\]')
_SCALAR_END = re.compile(r"[,}\]\s]")


class Reader:
    def __init__(self) -> None:
        self.text = ""  # all of it so far, so that a parser can go back
        self.position = 0
        self.ended = False  # no more text will come

    def peek(self) -> Parse[str]:
        """The next character, or nothing at the end."""
        while self.position == len(self.text) and not self.ended:
            yield
        return self.text[self.position : self.position + 1]

    def skip_space(self) -> Parse[None]:
        while (yield from self.peek()).isspace():
            self.position += 1

    def accept(self, literal: str) -> Parse[bool]:
        """Consume `literal` if it comes next."""
        while not self.text.startswith(literal, self.position):
            so_far = self.text[self.position : self.position + len(literal)]
            if self.ended or not literal.startswith(so_far):
                return False
            yield
        self.position += len(literal)
        return True

    def token(self, literal: str) -> Parse[bool]:
        """`literal` after any white space. If it is not there, nothing is consumed."""
        start = self.position
        yield from self.skip_space()
        found = yield from self.accept(literal)
        if not found:
            self.position = start
        return found

    def until(self, marker: str, sink: Sink) -> Parse[bool]:
        """Pass text on up to `marker`, which is consumed. False if the end came first."""
        while (found := self.text.find(marker, self.position)) < 0:
            if self.ended:
                self._pass(len(self.text), sink)
                return False
            # Hold back an ending that could still become the marker.
            earliest = max(self.position, len(self.text) - len(marker) + 1)
            starts = range(earliest, len(self.text) + 1)
            self._pass(next(start for start in starts if marker.startswith(self.text[start:])), sink)
            yield
        self._pass(found, sink)
        self.position += len(marker)
        return True

    def rest(self, sink: Sink) -> Parse[None]:
        while (yield from self.peek()):
            self._pass(len(self.text), sink)

    def json_value(self, sink: Sink) -> Parse[bool]:
        """Pass on one value as it is written, following only its nesting. False if the end or a tag cuts it off."""
        yield from self.skip_space()
        if (yield from self.peek()) not in ("{", "[", '"'):
            return bool((yield from self._before(_SCALAR_END, sink)))
        depth = 0
        while (mark := (yield from self._before(_STRUCTURE, sink))) not in ("", "<"):
            self._pass(self.position + 1, sink)
            if mark == '"':
                yield from self._rest_of_string(sink)
            elif mark in "{[":
                depth += 1
            else:
                depth -= 1
            if not depth:
                return True
        return False

    def _rest_of_string(self, sink: Sink) -> Parse[None]:
        while mark := (yield from self._before(_QUOTE_OR_ESCAPE, sink)):
            self._pass(self.position + 1, sink)
            if mark == '"' or not (yield from self.peek()):
                return
            self._pass(self.position + 1, sink)  # the character that is escaped

    def _before(self, pattern: re.Pattern[str], sink: Sink) -> Parse[str]:
        """Pass text on up to the next match, and return that unconsumed; nothing if the end came first."""
        while (yield from self.peek()):
            match = pattern.search(self.text, self.position)
            self._pass(match.start() if match else len(self.text), sink)
            if match:
                return match[0]
        return ""

    def _pass(self, end: int, sink: Sink) -> None:
        """Consume the text up to `end`, and give it to `sink`."""
        if end > self.position:
            sink(self.text[self.position : end])
            self.position = end
