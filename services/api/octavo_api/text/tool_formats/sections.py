"""An answer that is a row of sections, each with a header that says what it holds: a thought, a text or calls."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from octavo_api.text.parsers.message import Message, Stage
from octavo_api.text.parsers.reader import Parse, Reader, Sink
from octavo_api.text.parsers.reasoning import Marks, Reasoning
from octavo_api.text.tool_formats.base import Allowed
from octavo_api.text.tool_formats.framed import FramedFormat
from octavo_api.text.tool_formats.lark import Lark

_RECIPIENT_END = re.compile(r"[\s<]")


@dataclass(frozen=True)
class SectionedFormat:
    """A text needs no header, since the prompt may end within one."""

    frames_all: ClassVar[bool] = True

    thought: Marks
    text: Marks
    calls: FramedFormat
    between: str  # from the end of a section to the next header
    ending: tuple[str, ...]  # the tags after an answer's text, of which the last ends the output
    aside: str = ""  # the header of a text before calls, if it has its own
    recipient: Marks | None = None  # around a tool's name, if each call is a section with such a header

    @property
    def trigger(self) -> str:
        return self.calls.trigger

    @property
    def literals(self) -> str:
        return " ".join([*self._headers, *self._ends, *(self.recipient or ()), self.calls.literals])

    @cached_property
    def _headers(self) -> list[str]:
        return [each.strip() for each in (self.thought.open, self.text.open, self.aside) if each]

    @cached_property
    def _ends(self) -> list[str]:
        """What may lie between sections."""
        return [each.strip() for each in (self.thought.close, self.between, *self.ending) if each.strip()]

    def thinking_after(self, prompt: str, prefill: str, marks: Marks) -> Reasoning | None:
        if prefill or prompt.endswith(self.text.open):
            return None
        if self.between and prompt.endswith(marks.close):  # which is the end of any section, such as the user's
            return Reasoning("possible", marks)
        return Reasoning.after(prompt, marks=marks)

    def answer_start(self, thinking: Reasoning) -> Reasoning:
        return Reasoning("begun", Marks(thinking.marks.open, self.text.open.strip()))

    # Reading

    def stages(self, thinking: Reasoning | None, may_call: bool, is_forced: bool = False) -> list[Stage]:
        calls = self.calls if may_call and not self.recipient else None
        read_thought = Reasoning("begun", Marks(self._headers[0], self.thought.close)).stage(calls)

        def parse(reader: Reader, message: Message) -> Parse[None]:
            content: Sink = (lambda _: None) if is_forced else message.content
            if thinking and thinking.state == "begun":
                yield from read_thought(reader, message)
            while (yield from reader.peek()):
                if (yield from reader.token(self._headers[0])):
                    yield from read_thought(reader, message)
                elif not (yield from reader.any_token(self._ends)):
                    yield from self._read_section(reader, message, content, may_call)

        return [parse]

    def _read_section(self, reader: Reader, message: Message, content: Sink, may_call: bool) -> Parse[None]:
        """Of calls or of a text. It consumes something."""
        start = reader.position
        is_text = yield from reader.any_token(self._headers[1:])
        is_addressed = not is_text and (yield from self._read_recipient(reader, message))
        is_announced = is_addressed or (not is_text and bool(self.trigger))
        if may_call and is_announced and (yield from self.calls.read_section(reader, message, self._ends)):
            return
        starts = self.calls.starts if may_call else []
        found = yield from reader.before_any([*self._ends, *self._headers, *starts], content)
        if reader.position == start:  # it only looked like a call
            content(found)
            reader.position += len(found)

    def _read_recipient(self, reader: Reader, message: Message) -> Parse[bool]:
        start = reader.position
        if self.recipient and (yield from reader.phrase(self.recipient.open)):
            yield from reader.name(_RECIPIENT_END, known=message.schemas)
            if (yield from reader.phrase(self.recipient.close)):
                return True
        reader.position = start
        return False

    # Enforcing

    def rule(self, lark: Lark, thinking: Reasoning | None, allowed: Allowed) -> str:
        def optional(rule: str) -> str:
            return f"({rule})?" if rule else ""

        between = lark.literal(self.between)
        start = f"{lark.text_until(self.thought.close)} {between}"
        if not thinking or thinking.state == "possible":
            start = optional(between) + optional(f"{lark.literal(self.thought.open)} {start}" if thinking else "")
        header = f"({lark.literal(self.text.open)}){'' if thinking else '?'}"
        text = lark.text_without(*self._ends, *self._headers, *self.calls.starts) if allowed.text else ""
        ending = " ".join(optional(lark.literal(tag)) for tag in self.ending[:-1])
        ways = [f"{header} {body} {ending}" for body in (allowed.answer, optional(text)) if body]
        if allowed.tools:
            headers = f"({header} | {lark.literal(self.aside)})" if self.aside else header
            before = f"{headers} {optional(text)} {lark.literal(self.text.close)} {between}"
            ways.append(f"{optional(before)} {self._calls_rule(lark, allowed)}")
        return f"{start} ({' | '.join(ways)})"

    def _calls_rule(self, lark: Lark, allowed: Allowed) -> str:
        if not (header := self.recipient):
            return self.calls.rule(lark, None, Allowed(allowed.tools, allowed.parallel))
        each = (
            f"{lark.literal(header.open + tool.name + header.close)} {self.calls.rule(lark, None, Allowed([tool]))}"
            for tool in allowed.tools
        )
        one = lark.rule(" | ".join(each))
        close = lark.literal(self.thought.close)
        more = f"({close} {lark.literal(self.between)} {one})*" if allowed.parallel else ""
        return f"{one} {more} ({close})?"
