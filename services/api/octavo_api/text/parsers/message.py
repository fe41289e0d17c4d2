from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from octavo_api.text.parsers.reader import Parse, Reader


@dataclass
class CallDelta:
    index: int
    name: str | None  # only in a call's first
    arguments: str = ""


@dataclass
class Delta:
    reasoning: str = ""
    content: str = ""
    calls: list[CallDelta] = field(default_factory=list)


class Message:
    """Where a parser puts what it finds. White space that only surrounds tool calls is dropped."""

    def __init__(self, tool_names: Collection[str], parallel_calls: bool) -> None:
        self.tool_names, self._parallel_calls = tool_names, parallel_calls
        self.delta, self.num_calls = Delta(), 0
        self._space = ""
        self._skipping = False
        self._whole_calls = 0

    @property
    def has_whole_calls(self) -> bool:
        return 0 < self._whole_calls == self.num_calls

    def reasoning(self, text: str) -> None:
        self.delta.reasoning += text

    def content(self, text: str) -> None:
        words = (text := self._space + text).rstrip()
        self.delta.content += words
        self._space = text[len(words) :]

    def begin_call(self, name: str) -> None:
        self._space, self._skipping = "", bool(self.num_calls) and not self._parallel_calls
        if not self._skipping:
            self.delta.calls.append(CallDelta(self.num_calls, name))
            self.num_calls += 1

    def arguments(self, text: str) -> None:
        if not self._skipping:
            self.delta.calls = self.delta.calls or [CallDelta(self.num_calls - 1, None)]
            self.delta.calls[-1].arguments += text

    def end_call(self) -> None:
        self._whole_calls += not self._skipping

    def end(self) -> None:
        self.delta.content += "" if self.num_calls else self._space
        self._space = ""


Stage = Callable[[Reader, Message], Parse[None]]


def plain(reader: Reader, message: Message) -> Parse[None]:
    def verbatim(text: str) -> None:
        message.delta.content += text

    yield from reader.rest(verbatim)


class MessageParser:
    def __init__(self, stages: Collection[Stage], message: Message) -> None:
        reader = Reader()
        self._reader, self.message = reader, message
        self._parse = (pause for stage in stages for pause in stage(reader, message))

    def feed(self, text: str, is_last: bool) -> Delta:
        self._reader.text += text
        self._reader.ended = is_last
        next(self._parse, None)
        if is_last:
            self.message.end()
        delta, self.message.delta = self.message.delta, Delta()
        return delta
