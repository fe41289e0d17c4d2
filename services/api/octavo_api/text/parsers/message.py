"""A message as ordered events, and the parser that writes them."""

import itertools
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from octavo_api.text.parsers.reader import Parse, Reader

Kind = Literal["reasoning", "content", "call"]
Schema = Mapping[str, Any]

# Markdown's code. Python and llguidance read these patterns alike, so grammars share them.
# The line that opens each kind of fence, and the line that closes it. No line opens two kinds.
FENCES = {
    r"[^`\n]*```[^`\n]*": r"[^\n]*```[ \r]*",
    r"[^`\n]*````+[^`\n]*": r"[^\n]*````[ \r]*",
    r" *~~~[^`\n]*": r" *~~~+[ \r]*",
}
CLOSED_SPANS = r"(?:[^`\n]|`[^`\n]+`|``[^`\n]+``)*"  # the start of a line, with no inline code left open


@dataclass(slots=True)
class Begin:
    kind: Kind
    name: str = ""  # of a call's tool


@dataclass(slots=True)
class Text:
    kind: Kind
    text: str  # of a call, some of its arguments, which join to valid JSON or to its start


@dataclass(slots=True)
class End:
    is_whole: bool  # not so for a call that is cut off or malformed


# A message is a row of blocks, each of which is a Begin, any number of Text, and an End.
Event = Begin | Text | End


class CodeTracker:
    """Whether a text ends within Markdown's code."""

    def __init__(self) -> None:
        self._closer = ""  # of the open fence
        self._line = ""

    def add(self, text: str) -> None:
        *lines, self._line = (self._line + text).split("\n")
        for line in lines:
            if not self._closer:
                self._closer = next((closer for opener, closer in FENCES.items() if re.fullmatch(opener, line)), "")
            elif re.fullmatch(self._closer, line):
                self._closer = ""

    @property
    def is_open(self) -> bool:
        return bool(self._closer) or not re.fullmatch(CLOSED_SPANS, self._line)


class Message:
    """Where a parser puts what it finds. White space that only surrounds tool calls is dropped."""

    def __init__(self, schemas: Mapping[str, Schema], parallel_calls: bool, needs_answer: bool = False) -> None:
        """With `needs_answer`, one that has nothing but reasoning ends with that reasoning again, as content."""
        self.schemas = schemas  # of each tool's arguments, by its name
        self._parallel_calls = parallel_calls
        self._needs_answer = needs_answer
        self._fallback: list[str] = []  # the reasoning so far, while an answer is needed
        self.num_calls = 0
        self._events: list[Event] = []
        self._open: Kind | None = None
        self._held_space = ""  # trailing white space, until it is known whether a call follows
        self._is_skipping_call = False  # one after the first, when only one is wanted
        self._call_start: int | None = None  # in the text, of a call that is not yet whole
        self._arguments: list[str] = []
        self._num_whole_calls = 0
        self.code = CodeTracker()  # of the content

    @property
    def has_whole_calls(self) -> bool:
        """Whether there are calls, and all their arguments parse."""
        return self.num_calls > 0 and self._num_whole_calls == self.num_calls

    def take_events(self) -> list[Event]:
        """Those since the last time, with adjacent texts joined."""
        joined: list[Event] = []
        for is_text, run in itertools.groupby(self._events, key=lambda event: isinstance(event, Text)):
            events: list[Any] = list(run)
            joined += [Text(events[0].kind, "".join(event.text for event in events))] if is_text else events
        self._events = []
        return joined

    def reasoning(self, text: str) -> None:
        self._add("reasoning", text)
        if self._needs_answer:
            self._fallback.append(text)

    def verbatim(self, text: str) -> None:
        self._add("content", text)

    def content(self, text: str) -> None:
        self.code.add(text)
        text = self._held_space + text
        words = text.rstrip()
        self._add("content", words)
        self._held_space = text[len(words) :]

    def begin_call(self, name: str, start: int) -> None:
        """`start` is the reader's position before any of its arguments."""
        self._held_space = ""
        self._call_start = start
        self._arguments = []
        self._is_skipping_call = self.num_calls > 0 and not self._parallel_calls
        if not self._is_skipping_call:
            self._begin("call", name)
            self.num_calls += 1

    def arguments(self, text: str) -> None:
        self._arguments.append(text)
        if not self._is_skipping_call:
            self._add("call", text)

    def end_call(self) -> bool:
        """The model has ended it. False if its arguments are no object."""
        if not _is_json_object("".join(self._arguments)):
            return False
        self._call_start = None
        self._num_whole_calls += not self._is_skipping_call
        self._close()
        return True

    def recover(self, reader: Reader, ends: Sequence[str]) -> Parse[None]:
        """A call that did not end well follows as content, up to one of `ends`, unless it is only cut off."""
        if self._call_start is None:
            return
        is_cut_off = (yield from reader.only_space()) and not reader.is_stopped
        yield from reader.before_any(ends, lambda _: None)
        written = reader.text[self._call_start : reader.position].strip()
        self._close()
        self._call_start = None
        if not (is_cut_off or self._is_skipping_call):
            self.verbatim(written)

    def end(self) -> None:
        if not self.num_calls:
            self.verbatim("".join(self._fallback) if self._needs_answer else self._held_space)
        self._close()

    def _add(self, kind: Kind, text: str) -> None:
        if text:
            if kind != self._open:
                self._begin(kind)
            self._events.append(Text(kind, text))
            if kind == "content" and not text.isspace():
                self._needs_answer = False

    def _begin(self, kind: Kind, name: str = "") -> None:
        self._close()
        self._events.append(Begin(kind, name))
        self._open = kind

    def _close(self) -> None:
        if self._open:
            self._events.append(End(is_whole=self._open != "call" or self._call_start is None))
        self._open = None


def _is_json_object(text: str) -> bool:
    try:
        return isinstance(msgspec.json.decode(text), dict)
    except (msgspec.DecodeError, RecursionError):
        return False


# Reads one part of the output, such as the reasoning, and leaves the rest to the next stage.
Stage = Callable[[Reader, Message], Parse[None]]


def plain(reader: Reader, message: Message) -> Parse[None]:
    yield from reader.rest(message.verbatim)


class MessageParser:
    """Runs the stages, one after another, over text that comes in pieces."""

    def __init__(self, stages: Collection[Stage], message: Message) -> None:
        reader = Reader()
        self._reader = reader
        self.message = message
        self._parse = (pause for stage in stages for pause in stage(reader, message))

    def feed(self, text: str, is_last: bool, is_stopped: bool = False) -> list[Event]:
        """`is_stopped` is for an output that the model itself ends here."""
        self._reader.text += text
        self._reader.ended = is_last
        self._reader.is_stopped = is_stopped
        next(self._parse, None)  # which runs until it needs more text
        if is_last:
            self.message.end()
        return self.message.take_events()


@dataclass
class Block:
    kind: Kind
    name: str = ""
    text: str = ""
    is_whole: bool = False


def blocks_of(events: Iterable[Event]) -> list[Block]:
    """For a whole message."""
    blocks: list[Block] = []
    for event in events:
        if isinstance(event, Begin):
            blocks.append(Block(event.kind, event.name))
        elif isinstance(event, Text):
            blocks[-1].text += event.text
        else:
            blocks[-1].is_whole = event.is_whole
    return blocks
