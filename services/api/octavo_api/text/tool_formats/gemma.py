"""Gemma's arguments: `{city:<|"|>Oslo<|"|>,days:3}`. Keys are bare, and a string lies unescaped between two marks.

The model also writes keys and strings in JSON's or Python's quotes.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass

from octavo_api.text.parsers.json_mender import QUOTES, read_quoted
from octavo_api.text.parsers.message import Schema
from octavo_api.text.parsers.reader import Parse, Reader, Sink
from octavo_api.text.tool_formats.arguments import literal_value, separated, to_json, within_string
from octavo_api.text.tool_formats.lark import ANY_KEY, Lark, json_rule
from octavo_api.text.tool_formats.schemas import is_open, properties_of, resolved, shapes_of, string_choices
from octavo_api.text.tool_formats.text_grammars import TextGrammar
from octavo_api.text.tool_formats.value_rules import MAX_DEPTH, ValueRules

_KEY_END = re.compile(r"[:{}<]")
_SCALAR_END = re.compile(r"[,}\]<]")


@dataclass(frozen=True)
class GemmaArguments:
    quote: str

    @property
    def literals(self) -> str:
        return self.quote

    def read(self, reader: Reader, sink: Sink, schema: Schema) -> Parse[bool]:
        return (yield from self._read_value(reader, sink, schema, root=schema, depth=0))

    def rule(self, lark: Lark, schema: Schema, lenient: bool) -> str:
        return _Rules(lark, self.quote, root=schema, lenient=lenient).value(schema, depth=0)

    def text_rule(self, lark: Lark, text: TextGrammar) -> str:
        opening = lark.literal(f"{{{text.key}:{self.quote}")
        return f'{opening} {text.bare(lark, self.quote)} "}}"'

    def _read_value(self, reader: Reader, sink: Sink, schema: object, root: Schema, depth: int) -> Parse[bool]:
        if (yield from reader.token(self.quote)):
            sink('"')
            if not (yield from reader.until(self.quote, within_string(sink))):
                return False
            sink('"')
            return True
        yield from reader.skip_space()
        if (yield from reader.peek()) in QUOTES:
            return (yield from read_quoted(reader, sink))
        for brackets in ("{}", "[]") if depth < MAX_DEPTH else ():
            if (yield from reader.token(brackets[0])):
                own = resolved(schema, root)
                return (yield from self._read_members(reader, sink, brackets, own, root, depth + 1))
        try:
            sink(to_json(literal_value((yield from reader.word(_SCALAR_END)))))
        except ValueError:
            return False
        return True

    def _read_members(
        self, reader: Reader, sink: Sink, brackets: str, schema: Schema, root: Schema, depth: int
    ) -> Parse[bool]:
        opening, closing = brackets[0], brackets[1]
        properties = properties_of(schema, root)
        of_value = schema.get("items")
        sink(opening)
        separator = ""
        while not (yield from reader.token(closing)):
            sink(separator)
            separator = ", "
            if opening == "{":
                key = yield from self._read_key(reader, known=properties)
                of_value = properties.get(key)
                if not (yield from reader.token(":")):
                    return False
                sink(f"{to_json(key)}: ")
            if not (yield from self._read_value(reader, sink, of_value, root, depth)):
                return False
            yield from reader.token(",")
        sink(closing)
        return True

    def _read_key(self, reader: Reader, known: Iterable[str]) -> Parse[str]:
        yield from reader.skip_space()
        if (yield from reader.peek()) in QUOTES:
            pieces: list[str] = []
            is_closed = yield from read_quoted(reader, pieces.append)
            return str(json.loads("".join(pieces))) if is_closed else ""
        yield from reader.token(self.quote)
        key = yield from reader.name(_KEY_END, known)
        yield from reader.token(self.quote)
        return key.strip()


class _Rules(ValueRules):
    def _of_type(self, kind: str, own: Schema, depth: int) -> str:
        lark = self.lark
        if kind == "string":
            choices = [lark.literal(self.mark + choice + self.mark) for choice in string_choices(own) or ()]
            return " | ".join(choices) or self._any_text()
        if kind == "array":
            item = self.value(own.get("items"), depth + 1)
            return f'"[" ({item} ("," {item})*){"" if own.get("minItems") else "?"} "]"'
        if kind != "object":
            return self._scalar(kind, own)
        if is_open(own, self.root):
            return _any_object(self.value(own.get("additionalProperties"), depth + 1))
        ways = []
        for members in shapes_of(lark, own, self.root):
            items = [
                (f"{lark.literal(key + ':')} {self.value(of_value, depth + 1)}", is_required)
                for key, of_value, is_required in sorted(members, key=lambda member: member[0].lower())  # as Jinja does
            ]
            ways.append(f'"{{" {separated(lark, items, comma=lark.literal(","))} "}}"')
        return " | ".join(ways)

    def _any_text(self) -> str:
        return f"{self.lark.literal(self.mark)} {self.lark.text_until(self.mark)}"

    def _any_value(self) -> str:
        scalar = self.lark.rule(json_rule({"type": ["number", "boolean", "null"]}, lenient=True))
        text = self._any_text()
        return self.lark.recursive_rule(
            lambda value: f'{scalar} | {text} | "[" ({value} ("," {value})*)? "]" | {_any_object(value)}'
        )


def _any_object(value: str) -> str:
    member = f'{ANY_KEY} ":" {value}'
    return f'"{{" ({member} ("," {member})*)? "}}"'
