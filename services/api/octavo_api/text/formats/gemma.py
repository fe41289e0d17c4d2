"""Gemma's arguments: `{city:<|"|>Oslo<|"|>,days:3}`. Keys are bare, and a string lies unescaped between two marks."""

import re
from dataclasses import dataclass

from octavo_api.text.formats.arguments import (
    each_property,
    literal_value,
    resolved,
    separated,
    string_choices,
    to_json,
    types_of,
)
from octavo_api.text.formats.lark import Lark, json_rule
from octavo_api.text.parsers.message import Schema
from octavo_api.text.parsers.reader import Parse, Reader, Sink

_KEY_END = re.compile(r"[:{}<]")
_SCALAR_END = re.compile(r"[,}\]<]")
_MAX_DEPTH = 100
_DEEPEST_SCHEMA = 6  # below this, a grammar allows any value; a schema may refer to itself


@dataclass(frozen=True)
class GemmaArguments:
    quote: str

    @property
    def literals(self) -> str:
        return self.quote

    def read(self, reader: Reader, sink: Sink, schema: Schema) -> Parse[bool]:
        return (yield from self._read_value(reader, sink, depth=0))

    def rule(self, lark: Lark, schema: Schema, lenient: bool) -> str:
        return self._value_rule(lark, schema, root=schema, lenient=lenient, depth=0)

    def _read_value(self, reader: Reader, sink: Sink, depth: int) -> Parse[bool]:
        if (yield from reader.token(self.quote)):
            sink('"')
            if not (yield from reader.until(self.quote, lambda text: sink(to_json(text)[1:-1]))):
                return False
            sink('"')
            return True
        for opening, closing in ("{}", "[]") if depth < _MAX_DEPTH else ():
            if (yield from reader.token(opening)):
                return (yield from self._read_members(reader, sink, opening, closing, depth + 1))
        try:
            sink(to_json(literal_value((yield from reader.word(_SCALAR_END)))))
        except ValueError:
            return False
        return True

    def _read_members(self, reader: Reader, sink: Sink, opening: str, closing: str, depth: int) -> Parse[bool]:
        sink(opening)
        separator = ""
        while not (yield from reader.token(closing)):
            sink(separator)
            separator = ", "
            if opening == "{":
                yield from reader.token(self.quote)
                key = (yield from reader.word(_KEY_END)).strip()
                yield from reader.token(self.quote)
                if not (yield from reader.token(":")):
                    return False
                sink(f"{to_json(key)}: ")
            if not (yield from self._read_value(reader, sink, depth)):
                return False
            yield from reader.token(",")
        sink(closing)
        return True

    def _value_rule(self, lark: Lark, schema: Schema, root: Schema, lenient: bool, depth: int) -> str:
        own = resolved(schema, root)
        types = types_of(own, root)
        if not types or depth > _DEEPEST_SCHEMA:
            return self._any_value(lark)

        def inner(of_value: object) -> str:
            return self._value_rule(lark, resolved(of_value, root), root=root, lenient=lenient, depth=depth + 1)

        if isinstance(options := own.get("anyOf") or own.get("oneOf"), list):
            return lark.rule(" | ".join(map(inner, options)))
        ways = []
        for kind in sorted(types):
            if kind == "string":
                choices = [lark.literal(self.quote + choice + self.quote) for choice in string_choices(own) or ()]
                ways += choices or [f"{lark.literal(self.quote)} {lark.text_until(self.quote)}"]
            elif kind == "array":
                item = inner(own.get("items"))
                ways.append(f'"[" ({item} ("," {item})*){"" if own.get("minItems") else "?"} "]"')
            elif kind == "object" and "properties" in own:
                members = sorted(each_property(own, root), key=lambda member: member[0])  # as its template sorts them
                items = [(f"{lark.literal(key + ':')} {inner(value)}", needed) for key, value, needed in members]
                ways.append(f'"{{" {separated(lark, items, comma=lark.literal(","))} "}}"')
            elif kind == "object":
                ways.append(_any_object(self._any_value(lark)))
            else:
                ways.append(lark.rule(json_rule({**own, "type": kind}, lenient)))
        return lark.rule(" | ".join(ways))

    def _any_value(self, lark: Lark) -> str:
        scalar = lark.rule(json_rule({"type": ["number", "boolean", "null"]}, lenient=True))
        text = f"{lark.literal(self.quote)} {lark.text_until(self.quote)}"
        return lark.recursive_rule(
            lambda value: f'{scalar} | {text} | "[" ({value} ("," {value})*)? "]" | {_any_object(value)}'
        )


def _any_object(value: str) -> str:
    member = rf'/[\w.-]+/ ":" {value}'
    return f'"{{" ({member} ("," {member})*)? "}}"'
