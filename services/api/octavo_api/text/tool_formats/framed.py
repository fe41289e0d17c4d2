"""Calls within fixed text: `opening` NAME `after_name` ARGUMENTS (`between` NAME ...) `closing`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar

from octavo_api.text.parsers.message import Message, Stage, plain
from octavo_api.text.parsers.reader import TAG, Parse, Reader, pieces_of
from octavo_api.text.parsers.reasoning import MAX_NEWLINES_AFTER, Reasoning
from octavo_api.text.tool_formats import objects
from octavo_api.text.tool_formats.arguments import Arguments, JsonArguments, TaggedArguments, to_json
from octavo_api.text.tool_formats.base import Allowed, Signature
from octavo_api.text.tool_formats.lark import Lark, pattern
from octavo_api.text.tool_formats.pythonic import PythonicArguments

_NAME_END = re.compile(r"""[\s<>\[\]{}()"':,]""")
_KEY = re.compile(r'"(\w+)"\s*:\s*"?$')


@dataclass(frozen=True)
class FramedFormat:
    """It is read leniently: white space may vary, parts of the frame may be missing, and JSON objects always count."""

    frames_all: ClassVar[bool] = False

    opening: str
    after_name: str
    between: str
    closing: str
    arguments: Arguments = field(default_factory=JsonArguments)
    optional_trigger: str = ""  # which may come before calls that need none
    other_trigger: str = ""  # another spelling of the trigger, which the model also uses
    space_after: str = ""  # which the template writes after the last call, so it must not commit the model to another
    has_blank_before: bool = False  # the first call, as the template writes it
    before_id: str = ""  # which some releases of a model write after the name

    @cached_property
    def trigger(self) -> str:
        """What announces calls. With none, they are the start of the answer, and only a tool's name tells them."""
        first = next(iter(pieces_of(self.opening)), "{")
        return self.optional_trigger if first.strip("[").startswith("{") or first == "[" else first

    @cached_property
    def triggers(self) -> list[str]:
        return [each for each in (self.trigger, self.other_trigger) if each]

    @cached_property
    def starts(self) -> list[str]:
        """All that a call may begin with."""
        return [*self.triggers, self._inner_tag] if self._inner_tag else self.triggers

    @property
    def literals(self) -> str:
        frame = [self.opening, self.after_name, self.between, self.closing]
        return " ".join([*frame, self.arguments.literals, *self.triggers, self.before_id])

    def stages(self, thinking: Reasoning | None, may_call: bool, is_forced: bool = False) -> list[Stage]:
        thought = [thinking.stage(calls=self if may_call else None)] if thinking else []
        return [*thought, self._parse_forced if is_forced else self._parse if may_call else plain]

    def answer_start(self, thinking: Reasoning) -> Reasoning:
        return thinking

    def written(self, calls: Sequence[tuple[str, object]]) -> str:
        """For a template that cannot write earlier calls. Such a format's arguments are JSON or Python's."""
        write = self.arguments.written if isinstance(self.arguments, PythonicArguments) else to_json
        cores = (f"{name}{self.after_name}{write(arguments)}" for name, arguments in calls)
        return self.opening + self.between.join(cores) + self.closing

    # Reading

    @cached_property
    def _needs_trigger(self) -> bool:
        return self.trigger != self.optional_trigger

    @cached_property
    def _keys(self) -> tuple[str, str]:
        name, arguments = (match[1] if (match := _KEY.search(text)) else "" for text in (self.opening, self.after_name))
        return name or ("" if self._is_object else "name"), arguments

    @cached_property
    def _is_object(self) -> bool:
        """Whether the name lies within a JSON object."""
        return self.opening.count("{") > self.opening.count("}") and self.opening.endswith('"')

    @cached_property
    def _after_trigger(self) -> str:
        return self.opening.strip().removeprefix(self.trigger)

    @cached_property
    def _inner_tag(self) -> str:
        """A call's own tag after the trigger, such as `<function=`. Models also begin with it."""
        first = next(iter(pieces_of(self._after_trigger)), "")
        return first if self._needs_trigger and not self._is_object and first.startswith("<") else ""

    @cached_property
    def _call_ends(self) -> list[str]:
        return [*TAG.findall(self.closing), *self.starts]

    @cached_property
    def _framed_arguments(self) -> Arguments:
        if isinstance(self.arguments, TaggedArguments):
            return replace(self.arguments, between_calls=self.between, after_calls=self.closing)
        return self.arguments

    def _parse(self, reader: Reader, message: Message) -> Parse[None]:
        if not self._needs_trigger:
            yield from self.read_section(reader, message)
        while found := (yield from reader.before_any(self.starts, message.content)):
            if not (yield from self.read_section(reader, message)):
                reader.position += len(found)
                message.content(found if self._needs_trigger else "")

    def _parse_forced(self, reader: Reader, message: Message) -> Parse[None]:
        """If the output was cut off before a name, there is nothing to report."""
        while (yield from self.read_section(reader, message)):
            pass

    def read_section(self, reader: Reader, message: Message, outer_ends: Sequence[str] = ()) -> Parse[bool]:
        """One call or several, with their frame. If there is none, consume nothing and return False."""
        start = reader.position
        is_triggered = yield from reader.any_token(self.triggers)
        while is_triggered and (yield from reader.any_token(self.triggers)):  # a model may repeat it
            pass
        if is_triggered or not self._needs_trigger or (yield from reader.sees(self._is_bare_call(reader, message))):
            rest = self._after_trigger
            if self._is_object:
                yield from reader.some_of(rest[: rest.index("{")].rstrip().removesuffix("["))
            only_known = not self._needs_trigger
            if (yield from objects.read_calls(reader, message, only_known, learnt_keys=self._keys)) or (
                not self._is_object and (yield from self._read_named_calls(reader, message, opening=rest))
            ):
                yield from message.recover(reader, ends=[*self._call_ends, *outer_ends])
                yield from _read_closing(reader, self.closing.lstrip("}] \n") if self._is_object else self.closing)
                return True
        reader.position = start
        return False

    def _is_bare_call(self, reader: Reader, message: Message) -> Parse[bool]:
        """With no trigger, only an offered tool's name and the rest of the frame tell a call from prose.

        Within code it is an example.
        """
        if not (self._inner_tag and (yield from reader.phrase(self._after_trigger))) or message.code.is_open:
            return False
        yield from reader.skip_space()
        if (yield from reader.name(_NAME_END, known=message.schemas)) not in message.schemas:
            return False
        if not isinstance(arguments := self._framed_arguments, TaggedArguments):
            return (yield from self._is_followed_as_a_call(reader))
        yield from reader.some_of(self.after_name)
        return (yield from reader.phrase(arguments.before_key)) or (yield from reader.any_token(arguments.frame_tags))

    def _read_named_calls(self, reader: Reader, message: Message, opening: str) -> Parse[bool]:
        yield from reader.some_of(opening)
        if (is_whole := (yield from self._read_named_call(reader, message))) is None:
            return False
        while is_whole:
            end = reader.position
            has_more = yield from reader.phrase(self.between)
            is_whole = (yield from self._read_named_call(reader, message)) if has_more else None
            if is_whole is None:
                reader.position = end
        return True

    def _read_named_call(self, reader: Reader, message: Message) -> Parse[bool | None]:
        """Whether it is whole. None if it is no call."""
        yield from reader.skip_space()
        name = yield from reader.name(_NAME_END, known=message.schemas)
        is_known = name in message.schemas
        if not name or not (is_known or (yield from self._is_followed_as_a_call(reader))):
            return None
        if not self._needs_trigger and (yield from reader.peek()) != "(":
            return None
        if not (yield from reader.peek()):  # the name itself may be cut off
            return None
        yield from reader.some_of(self.after_name)
        message.begin_call(name, reader.position)
        if isinstance(self.arguments, JsonArguments):  # an id or a count may come first
            yield from reader.before_any(["{", '"', *self._call_ends], lambda _: None)
        return (yield from self._read_arguments(reader, message, name)) and message.end_call()

    def _read_arguments(self, reader: Reader, message: Message, name: str) -> Parse[bool]:
        """Tagged arguments have no end of their own, so a part of the frame must follow."""
        arguments = self._framed_arguments
        is_whole = yield from arguments.read(reader, message.arguments, message.schemas.get(name, {}))
        if not is_whole or not isinstance(arguments, TaggedArguments) or not arguments.frame_tags:
            return is_whole
        return (yield from reader.sees(reader.any_token(arguments.frame_tags)))

    def _is_followed_as_a_call(self, reader: Reader) -> Parse[bool]:
        """Tells a call to a tool that does not exist from prose."""
        if not self._needs_trigger:
            return False
        followers = pieces_of(f"{self.after_name} {self.arguments.literals}")[:1] + pieces_of(self.before_id)
        return (yield from reader.sees(reader.any_token([*(piece.rstrip("0123456789") for piece in followers), "{"])))

    # Enforcing

    def rule(self, lark: Lark, thinking: Reasoning | None, allowed: Allowed) -> str:
        ways = [allowed.answer] if allowed.answer else []
        if allowed.tools:
            ways += self._with_text(lark, allowed) if allowed.text else self._only_calls(lark, allowed)
        return f"{_thought(lark, thinking) if thinking else ''} ({' | '.join(ways)}){'?' * allowed.text}"

    def _calls(self, lark: Lark, opening: str, allowed: Allowed) -> str:
        def call(tool: Signature) -> str:
            name = to_json(tool.name)[1:-1] if self._is_object else tool.name
            return lark.rule(f"{lark.literal(name)} {lark.frame(self.after_name)} {tool.rule(lark, self.arguments)}")

        one = lark.rule(" | ".join(map(call, allowed.tools)))
        more = f"({lark.frame(self.between)} {one})*" if allowed.parallel else ""
        closing = lark.frame(self.closing)
        if self.space_after:
            closing = f"({closing} | {lark.frame(self.closing + self.space_after)})" if closing else ""
        return f"{lark.frame(opening)} {one} {more} {closing}"

    def _only_calls(self, lark: Lark, allowed: Allowed) -> list[str]:
        others = [self.opening.replace(self.trigger, self.other_trigger)] if self.other_trigger else []
        blank = '" "? ' * self.has_blank_before
        return [blank + self._calls(lark, opening, allowed) for opening in (self.opening, *others)]

    def _with_text(self, lark: Lark, allowed: Allowed) -> list[str]:
        """Text is free until a call begins."""
        if not self._needs_trigger:  # the first character decides
            first = pattern(self.opening.lstrip()[:1])
            calls = self._calls(lark, self.opening.lstrip(), allowed)
            optional = f"({lark.literal(self.trigger)})?" if self.trigger else ""
            return [lark.terminal(f"/[^{first}](?s:.*)/"), f"{optional} {calls}"]
        after_trigger = self.opening.partition(self.trigger)[2]
        rest = self._calls(lark, after_trigger, allowed)

        def text_and_calls(outside_code: str) -> tuple[str, str]:
            """Free text, and all that may end the output. `outside_code` is the text that a bare call may follow."""
            text = lark.text_without(*self.triggers)
            bare, before_trigger = [], ""
            if tag := self._inner_tag:  # the parser takes it for a call, so it too is held to the schema
                text = lark.terminal(f"{text} & ~({outside_code} /{pattern(tag)}(?s:.*)/)")
                before_trigger = lark.terminal(f"{text}?")
                after_tag = self._calls(lark, after_trigger.partition(tag)[2], allowed)
                bare = [f"{lark.text_until(tag, matching=outside_code)} {after_tag}"]
            openings = " | ".join(lark.text_until(trigger, matching=before_trigger) for trigger in self.triggers)
            return text, f"({' | '.join([text, f'({openings}) {rest}', *bare])})?"

        first_text, only_part = text_and_calls(lark.text_outside_code() if self._inner_tag else "")
        others = " | ".join(f"<[{token}]>" for text, token in lark.added_tokens.items() if text not in self.literals)
        if not others:
            return [only_part]
        # An added token ends a lexeme, which alone knows where code is. So after one, any bare call is held.
        text, last_part = text_and_calls("/(?s:.*)/")
        return [only_part, f"{first_text}? ({others}) ({text}? ({others}))* {last_part}"]


def _read_closing(reader: Reader, closing: str) -> Parse[None]:
    """A model may omit any of its tags, or repeat one."""
    for piece in pieces_of(closing):
        while (yield from reader.token(piece)) and TAG.fullmatch(piece):
            pass


def _thought(lark: Lark, thinking: Reasoning) -> str:
    rest = f"{lark.text_until(thinking.marks.close)} /\\n{{1,{MAX_NEWLINES_AFTER}}}/?"
    return rest if thinking.state == "begun" else f"({lark.literal(thinking.marks.open)} {rest})?"
