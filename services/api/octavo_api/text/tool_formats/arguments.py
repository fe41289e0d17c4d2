"""How a call's arguments are written. Whatever the syntax, they are reported as JSON."""

import ast
import contextlib
import json
import re
import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import msgspec

from octavo_api.text.parsers.json_mender import QUOTES, mended, read_value
from octavo_api.text.parsers.message import Schema
from octavo_api.text.parsers.reader import TYPE, Parse, Reader, Sink, pieces_of
from octavo_api.text.tool_formats.lark import ANY_KEY, Lark, json_rule
from octavo_api.text.tool_formats.schemas import is_open, properties_of, shapes_of, standalone, string_choices, types_of
from octavo_api.text.tool_formats.text_grammars import TextGrammar

_KEY_END = re.compile(r'[<>"\[\]\n]')
_ATTRIBUTE = re.compile(r' \w+="\w+"')  # such as DeepSeek's `string="true"`, which the model may omit
_INDENT = r"[ \n]{1,64}"
CDATA = "<![CDATA["
_CDATA_END = "]]>"
_PYTHON_TYPES: dict[str, type | tuple[type, ...]] = {
    "array": list,
    "boolean": bool,
    "integer": int,
    "null": type(None),
    "number": (int, float),
    "object": dict,
}


class Arguments(Protocol):
    @property
    def literals(self) -> str:
        """All the fixed text that it has."""

    def read(self, reader: Reader, sink: Sink, schema: Schema) -> Parse[bool]:
        """False if they are cut off."""

    def rule(self, lark: Lark, schema: Schema, lenient: bool) -> str: ...

    def text_rule(self, lark: Lark, text: TextGrammar) -> str:
        """For arguments that are one text, which has a grammar."""


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def within_string(sink: Sink) -> Sink:
    """Passes bare text on with JSON's escapes."""
    return lambda text: sink(to_json(text)[1:-1])


def read_string(reader: Reader) -> Parse[str | None]:
    """Consume a JSON value, and return it if it is a string."""
    pieces: list[str] = []
    yield from read_value(reader, pieces.append)
    try:
        return msgspec.json.decode("".join(pieces), type=str)
    except msgspec.DecodeError:
        return None


def literal_value(text: str) -> Any:
    """JSON, Python's spelling of it, which some templates write, or JSON that can be mended. Else a ValueError."""
    for as_json in (str, _from_python, mended):
        with contextlib.suppress(MemoryError, RecursionError, SyntaxError, TypeError, ValueError, msgspec.DecodeError):
            return msgspec.json.decode(as_json(text))
    raise ValueError


def _from_python(text: str) -> str:
    with warnings.catch_warnings(action="ignore"):  # of unknown escapes
        return to_json(ast.literal_eval(text.strip()))


def separated(lark: Lark, items: list[tuple[str, bool]], comma: str) -> str:
    """The items in their order, each with whether it is required, and with a comma between any two."""
    ways: list[str] = []
    rest = ""  # what may follow an item
    for item, is_required in reversed(items):
        ways = [f"{item} {rest}"] + ([] if is_required else ways)
        rest = lark.rule(f"({comma} {item}){'' if is_required else '?'} {rest}")
    is_optional = not any(is_required for _, is_required in items)
    return f"({' | '.join(ways)}){'?' * is_optional}" if ways else ""


@dataclass(frozen=True)
class JsonArguments:
    is_indented: bool = False
    sorts_keys: bool = False
    literals = ""

    def read(self, reader: Reader, sink: Sink, schema: Schema) -> Parse[bool]:
        yield from reader.skip_space()
        if (first := (yield from reader.peek())) not in QUOTES:
            return first == "{" and (yield from read_value(reader, sink))
        text = mended((yield from read_string(reader)) or "").lstrip()  # some models write the JSON as a string
        sink(text if text.startswith("{") else "")
        return text.startswith("{")

    def rule(self, lark: Lark, schema: Schema, lenient: bool) -> str:
        return lark.rule(json_rule(schema, lenient, _INDENT if self.is_indented else None, self.sorts_keys))

    def text_rule(self, lark: Lark, text: TextGrammar) -> str:
        indent = f"/{_INDENT}/?" * self.is_indented
        return f'"{{" {indent} {lark.literal(f"{to_json(text.key)}:")} " "? {text.quoted(lark)} {indent} "}}"'


@dataclass(frozen=True)
class TaggedArguments:
    """Each is `before_key` KEY `before_text` VALUE `after_value`. A string is bare, so the schema says what is one.

    Nothing in a value is escaped, and a model may omit its closing tag. So what follows a tag decides if it ends one.
    """

    before_key: str
    before_text: str
    before_other: str  # in place of `before_text`, for a value that is no string; most formats have the same
    after_value: str
    has_cdata: bool = False  # a value that holds markup lies in a CDATA section, as in XML
    # The frame's text after the last value, if another call follows and if none does.
    between_calls: str = ""
    after_calls: str = ""

    @cached_property
    def frame_tags(self) -> list[str]:
        """Any of them shows that the arguments are over, even if the model omits the others."""
        tags = [piece for piece in pieces_of(f"{self.after_calls} {self.between_calls}") if piece.startswith("<")]
        return pieces_of(self.after_calls)[:1] + tags if self.after_calls.strip() else []

    @cached_property
    def _call_ends(self) -> list[str]:
        """The frame's tags after the last value, each with the line break before it, if it has one."""
        tags = (tag for tag in self.frame_tags if tag in self.after_calls)
        return ["\n" * (f"\n{tag}" in self.after_calls) + tag for tag in tags]

    @property
    def literals(self) -> str:
        return " ".join([self.before_key, self.before_text, self.before_other, self.after_value])

    def read(self, reader: Reader, sink: Sink, schema: Schema) -> Parse[bool]:
        properties = properties_of(schema, root=schema)
        unseen = set(properties)
        separator = "{"
        while (yield from reader.phrase(self.before_key)):
            key = (yield from reader.name(_KEY_END, known=properties)).strip()
            unseen.discard(key)
            types = types_of(properties.get(key, schema.get("additionalProperties")), schema)
            if (yield from reader.phrase(self.before_text)):
                types = types if self.before_other == self.before_text else {"string"}
            elif (yield from reader.phrase(self.before_other)):
                types = set()
            elif not (yield from reader.phrase(_ATTRIBUTE.sub("", self.before_text))):  # then the schema has the type
                return False
            sink(f"{separator}{to_json(key)}: ")
            separator = ", "
            if not (yield from self._read_value(reader, sink, types, next_keys=unseen if properties else None)):
                return False
        sink("{}" if separator == "{" else "}")
        return True

    def rule(self, lark: Lark, schema: Schema, lenient: bool) -> str:
        def argument(key: str | None, of_value: object) -> str:
            return self._argument_rule(lark, key, standalone(lark, of_value, root=schema), lenient)

        shapes = [
            " ".join(argument(key, of_value) + "?" * (not is_required) for key, of_value, is_required in members)
            for members in shapes_of(lark, schema, root=schema)
        ]
        ways = " | ".join(filter(None, shapes))
        if not all(shapes) and self.before_key.startswith("\n"):  # DeepSeek leaves an empty line for no arguments
            ways = " | ".join(filter(None, [ways, lark.literal("\n")]))
        named = f"({ways}){'?' * (not all(shapes))}" if ways else ""
        return f"{named} {argument(None, schema.get('additionalProperties'))}*" if is_open(schema, schema) else named

    def text_rule(self, lark: Lark, text: TextGrammar) -> str:
        return f"{lark.literal(self.before_key + text.key + self.before_text)} {text.bare(lark, self.after_value)}"

    def _argument_rule(self, lark: Lark, key: str | None, of_value: Schema, lenient: bool) -> str:
        """None is any key."""

        def opening(after_key: str) -> str:
            start, _, end = after_key.partition(TYPE) if after_key == self.before_other else (after_key, "", "")
            rest = f"/{'|'.join(_PYTHON_TYPES)}/ {lark.literal(end)}" if end else ""
            if key is None:
                return f"{lark.literal(self.before_key)} {ANY_KEY} {lark.literal(start)} {rest}"
            return f"{lark.literal(self.before_key + key + start)} {rest}"

        types = types_of(of_value, of_value)
        choices = string_choices(of_value)
        ways = []
        if "string" in types or not types:
            if choices:
                ways += [opening(self.before_text + choice + self.after_value) for choice in choices]
            else:
                ways.append(f"{opening(self.before_text)} {lark.text_until(self.after_value)}")
        if types - {"string"} and not (ways and self.before_other == self.before_text and not choices):
            value = lark.rule(json_rule(of_value, lenient))
            ways.append(f"{opening(self.before_other)} {value} {lark.literal(self.after_value)}")
        return f"({' | '.join(ways)})"

    def _read_value(self, reader: Reader, sink: Sink, types: set[str], next_keys: set[str] | None) -> Parse[bool]:
        """The line breaks that the template puts around a value are not part of it."""
        if self.before_text.endswith("\n"):
            yield from reader.accept("\n")
        pieces: list[str] = []
        keep: Sink = pieces.append
        if types == {"string"}:
            sink('"')
            keep = within_string(sink)
        if self.has_cdata and (yield from reader.accept(CDATA)):
            yield from reader.until(_CDATA_END, keep)
        if not (yield from self._read_to_end_of_value(reader, keep, next_keys)):
            return False
        sink('"' if types == {"string"} else to_json(typed("".join(pieces), types)))
        return True

    def _read_to_end_of_value(self, reader: Reader, keep: Sink, next_keys: set[str] | None) -> Parse[bool]:
        """`next_keys` may begin an argument although this one is not closed. None is any key.

        A value that holds an argument's tags must be closed, or else they may be the call's own, in a wrong place.
        """
        closers = [_first_tag(self.after_value), pieces_of(self.after_value)[0]]
        opener = _first_tag(self.before_key)
        value_start = reader.position
        has_tags = False
        is_in_example = False  # of an argument, which takes the next closing tag
        while found := (yield from reader.before_any([*closers, opener, *self._call_ends], keep)):
            start = reader.position
            if found in closers:
                if not is_in_example and (yield from self._closes_value(reader, reader.text[value_start:start])):
                    return True
                has_tags = True
                is_in_example = False
            elif found == opener:
                if (yield from reader.sees(self._opens_argument(reader, next_keys))):
                    return not has_tags
                if (yield from reader.sees(self._opens_argument(reader, keys=None))):
                    has_tags = is_in_example = True
            elif (yield from reader.sees(self._ends_call(reader, closers, opener))):
                return not has_tags
            keep(found)
            reader.position = start + len(found)
        return False

    def _closes_value(self, reader: Reader, value: str) -> Parse[bool]:
        """A model may repeat the tag. But the first is the value's if it closes an element there, or stands apart."""
        tag = self.after_value.strip()
        is_on_own_line = yield from reader.accept("\n")
        yield from reader.some_of(tag)
        if value.count(tag.replace("/", "").rstrip(">")) <= value.count(tag) and (is_on_own_line or value[-1:].strip()):
            while (yield from (reader.token(tag) if is_on_own_line else reader.accept(tag))):
                pass
        return (
            not self.frame_tags
            or (yield from reader.sees(reader.phrase(self.before_key)))
            or (yield from reader.sees(reader.any_token(self.frame_tags)))
            or (yield from reader.sees(reader.only_space()))
        )

    def _opens_argument(self, reader: Reader, keys: set[str] | None) -> Parse[bool]:
        if not (yield from reader.phrase(self.before_key)):
            return False
        key = (yield from reader.name(_KEY_END, known=keys or ())).strip()
        if keys is not None and key not in keys:
            return False
        return (yield from reader.phrase(self.before_text)) or (yield from reader.phrase(self.before_other))

    def _ends_call(self, reader: Reader, closers: list[str], opener: str) -> Parse[bool]:
        """Unless the value is closed later on, or may yet have been when the output was cut off."""
        if (yield from reader.phrase(self.between_calls)):
            return True
        is_certain = yield from reader.sees(reader.phrase(self.after_calls))
        yield from reader.some_of(self.after_calls)
        if (yield from reader.sees(reader.only_space())):
            return True
        found = yield from reader.before_any([*closers, opener], lambda _: None)
        return found == opener if found else is_certain or reader.is_stopped


def _first_tag(literal: str) -> str:
    """With the line break before it, if it has one."""
    return "".join(["\n"] * literal.startswith("\n") + pieces_of(literal)[:1]) if literal.strip() else ""


def typed(text: str, types: set[str]) -> object:
    try:
        value = literal_value(text)
    except ValueError:
        return text
    is_allowed = any(isinstance(value, _PYTHON_TYPES.get(name, ())) for name in types)
    return value if is_allowed or (not isinstance(value, str) and "string" not in types) else text
