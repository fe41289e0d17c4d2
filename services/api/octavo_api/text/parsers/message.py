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
        self.tool_names = tool_names
        self._parallel_calls = parallel_calls
        self.delta = Delta()  # what has been found since it was last taken
        self.num_calls = 0
        self._held_space = ""  # trailing white space, until it is known whether a call follows
        self._is_skipping_call = False  # one after the first, when only one is wanted
        self._num_whole_calls = 0

    @property
    def has_whole_calls(self) -> bool:
        """Whether there are calls, and none was cut off."""
        return self.num_calls > 0 and self._num_whole_calls == self.num_calls

    def reasoning(self, text: str) -> None:
        self.delta.reasoning += text

    def content(self, text: str) -> None:
        text = self._held_space + text
        words = text.rstrip()
        self.delta.content += words
        self._held_space = text[len(words) :]

    def begin_call(self, name: str) -> None:
        self._held_space = ""
        self._is_skipping_call = self.num_calls > 0 and not self._parallel_calls
        if not self._is_skipping_call:
            self.delta.calls.append(CallDelta(index=self.num_calls, name=name))
            self.num_calls += 1

    def arguments(self, text: str) -> None:
        if self._is_skipping_call:
            return
        if not self.delta.calls:  # the call began in an earlier delta
            self.delta.calls.append(CallDelta(index=self.num_calls - 1, name=None))
        self.delta.calls[-1].arguments += text

    def end_call(self) -> None:
        if not self._is_skipping_call:
            self._num_whole_calls += 1

    def end(self) -> None:
        if not self.num_calls:
            self.delta.content += self._held_space
        self._held_space = ""


# Reads one part of the output, such as the reasoning, and leaves the rest to the next stage.
Stage = Callable[[Reader, Message], Parse[None]]


def plain(reader: Reader, message: Message) -> Parse[None]:
    def verbatim(text: str) -> None:
        message.delta.content += text

    yield from reader.rest(verbatim)


class MessageParser:
    """Runs the stages, one after another, over text that comes in pieces."""

    def __init__(self, stages: Collection[Stage], message: Message) -> None:
        reader = Reader()
        self._reader = reader
        self.message = message
        self._parse = (pause for stage in stages for pause in stage(reader, message))

    def feed(self, text: str, is_last: bool) -> Delta:
        self._reader.text += text
        self._reader.ended = is_last
        next(self._parse, None)  # which runs until it needs more text
        if is_last:
            self.message.end()
        delta = self.message.delta
        self.message.delta = Delta()
        return delta
