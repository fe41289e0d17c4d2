"""A model's thought, between two marks at the start of its answer."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from octavo_api.text.parsers.message import Message, Stage
from octavo_api.text.parsers.reader import Parse, Reader

MAX_NEWLINES_AFTER = 2


class Marks(NamedTuple):
    open: str
    close: str


THINK = Marks("<think>", "</think>")


class Calls(Protocol):
    """What a thought must know of a tool format."""

    @property
    def starts(self) -> list[str]: ...

    def read_section(self, reader: Reader, message: Message) -> Parse[bool]: ...


@dataclass(frozen=True)
class Reasoning:
    """Whether the model may begin to think, or the template has already begun for it."""

    state: Literal["possible", "begun"]
    marks: Marks = THINK

    @classmethod
    def after(cls, prompt: str, prefill: str = "", marks: Marks = THINK) -> "Reasoning | None":
        """None if it is too late to think. `prefill` is the start of the answer, if the prompt ends with one."""
        if prefill.strip() and not prefill.rstrip().endswith(marks.close):
            is_inside_thought = prefill.rfind(marks.open) > prefill.rfind(marks.close)
            return cls("begun", marks) if is_inside_thought else None
        ending = prompt[-200:].rstrip()
        if ending.endswith(marks.close):
            return None
        return cls("begun" if ending.endswith(marks.open) else "possible", marks)

    def stage(self, calls: Calls | None = None) -> Stage:
        """With `calls`, whole ones that end the output also end a thought that was never closed."""
        starts = calls.starts if calls else []

        def parse(reader: Reader, message: Message) -> Parse[None]:
            if not ((yield from reader.token(self.marks.open)) or self.state == "begun"):
                yield from reader.token(self.marks.close)  # with which some models decline to think
                return
            while (found := (yield from reader.before_any([self.marks.close, *starts], message.reasoning))) in starts:
                if calls and (yield from _only_calls_follow(reader, calls, message)):
                    return
                message.reasoning(found)
                reader.position += len(found)
            reader.position += len(found)
            for _ in range(MAX_NEWLINES_AFTER):
                yield from reader.accept("\n")

        return parse


def _only_calls_follow(reader: Reader, calls: Calls, message: Message) -> Parse[bool]:
    """Consumes nothing."""
    start = reader.position
    trial = Message(message.schemas, parallel_calls=True)
    while (yield from calls.read_section(reader, trial)):
        yield from reader.skip_space()
    is_the_end = not (yield from reader.peek())
    reader.position = start
    return is_the_end and trial.has_whole_calls


class AnswerFinder:
    """Tells the thought from the answer as a choice's text comes, for what applies only to one of them."""

    def __init__(self, reasoning: Reasoning) -> None:
        self._reader = Reader()
        self._parse = self._skip(reasoning)
        self._is_thinking = False
        self._is_closed = False
        self._num_tokens = 0
        self.thought_tokens = 0  # with its marks
        self.is_over = False

    def add(self, text: str, is_last: bool) -> tuple[str, str]:
        """What a token adds to the thought, and to the answer. Text that may be a mark is held back."""
        reader = self._reader
        reader.text += text
        reader.ended = is_last
        self._num_tokens += 1
        self.is_over = next(self._parse, True) is True
        if self._is_thinking and not self._is_closed:
            self.thought_tokens = self._num_tokens
        if not (self._is_thinking or self.is_over):
            return "", ""
        thought = reader.text[: reader.position]
        reader.text = reader.text[reader.position :]
        reader.position = 0
        return thought, reader.text if self.is_over else ""

    def _skip(self, reasoning: Reasoning) -> Parse[None]:
        if reasoning.state == "begun" or (yield from self._reader.token(reasoning.marks.open)):
            self._is_thinking = True
            yield from self._reader.until(reasoning.marks.close, lambda _: None)
            self._is_closed = True
            self.thought_tokens = self._num_tokens
            for _ in range(MAX_NEWLINES_AFTER):  # which the answer will not have
                yield from self._reader.accept("\n")
