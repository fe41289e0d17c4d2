"""Parsers are generators that yield when they need more text, so how the text is split cannot change their result."""

import re
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Parse = Generator[None, None, T]
Sink = Callable[[str], None]

# The first two are Kimi K3's, each of which is three tokens, and MiniMax M3's mark.
TAG = re.compile(r"<\|(?:open|close)\|>\w+<\|sep\|>|\]<\]\w+\[>\[|<[^<>\s]+>|\[/?[A-Z_]+\]")
_PIECE = re.compile(rf"{TAG.pattern}|\s+|\S(?:(?!\]<\])[^\s<\[])*")
ID = "\0"  # in a template's own text, where the model writes a call's id
TYPE = "\1"  # or names a value's type
VARIABLE = re.compile(rf"({ID}|{TYPE}|(?<![\w|])\d+(?![\w|]))")  # or counts its calls
_VARIABLE_END = re.compile(r"[^\w-]")


def pieces_and_spaces(literal: str) -> list[str]:
    """A template's own text, cut at tags and at white space."""
    return _PIECE.findall(literal)


@cache
def pieces_of(literal: str) -> list[str]:
    return [piece for piece in pieces_and_spaces(literal) if not piece.isspace()]


@cache
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)) or "(?!)")


@dataclass
class Reader:
    text: str = ""  # all of it so far, so that a parser can go back
    position: int = 0
    ended: bool = False  # no more text will come
    is_stopped: bool = False  # the model ended the text, and no limit on its length did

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
        found = yield from self.before_any([marker], sink)
        self.position += len(found)
        return bool(found)

    def before_any(self, markers: Sequence[str], sink: Sink) -> Parse[str]:
        """Pass text on up to the first of the markers, and return that unconsumed; nothing if the end came first."""
        pattern = _any_of(tuple(markers))
        longest = max(map(len, markers), default=0)
        while True:
            match = pattern.search(self.text, self.position)
            end = match.start() if match else len(self.text)
            if not self.ended:  # hold back an ending that could still become a marker
                starts = range(max(self.position, len(self.text) - longest + 1), end)
                held = next((at for at in starts if any(each.startswith(self.text[at:]) for each in markers)), None)
                if held is not None or not match:
                    self._pass(end if held is None else held, sink)
                    yield
                    continue
            self._pass(end, sink)
            return match[0] if match else ""

    def word(self, ending: re.Pattern[str]) -> Parse[str]:
        """Consume up to a character that `ending` matches."""
        pieces: list[str] = []
        yield from self.before(ending, pieces.append)
        return "".join(pieces)

    def name(self, ending: re.Pattern[str], known: Iterable[str]) -> Parse[str]:
        """Consume up to a character that `ending` matches, and that is not within a known name."""
        for name in sorted(filter(ending.search, known), key=len, reverse=True):
            if (yield from self.accept(name)):
                return name + (yield from self.word(ending))
        return (yield from self.word(ending))

    def phrase(self, literal: str) -> Parse[bool]:
        """`literal`, with any white space around its pieces. If it is not there, nothing is consumed."""
        start = self.position
        for piece in pieces_of(literal):
            if not (yield from self._piece(piece)):
                self.position = start
                return False
        return True

    def _piece(self, piece: str) -> Parse[bool]:
        """`piece` after any white space, with any word in the place of a variable."""
        start = self.position
        first, *rest = VARIABLE.split(piece)
        found = yield from self.token(first)
        for fixed in rest[1::2]:
            found = found and bool((yield from self.word(_VARIABLE_END))) and (yield from self.accept(fixed))
        if not found:
            self.position = start
        return found

    def sees(self, parse: Parse[bool]) -> Parse[bool]:
        """Whether `parse` succeeds here. Nothing is consumed."""
        start = self.position
        found = yield from parse
        self.position = start
        return found

    def any_token(self, literals: Iterable[str]) -> Parse[bool]:
        for literal in literals:
            if (yield from self.token(literal)):
                return True
        return False

    def only_space(self) -> Parse[bool]:
        """Consume white space, and tell whether the text ends there."""
        yield from self.skip_space()
        return not (yield from self.peek())

    def some_of(self, literal: str) -> Parse[None]:
        """Those pieces of `literal` that come, in their order."""
        for piece in pieces_of(literal):
            yield from self._piece(piece)

    def rest(self, sink: Sink) -> Parse[None]:
        while (yield from self.peek()):
            self._pass(len(self.text), sink)

    def before(self, pattern: re.Pattern[str], sink: Sink) -> Parse[str]:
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
