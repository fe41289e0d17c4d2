"""MiniMax M3's arguments: nested elements, as in `<days>3</days><near><item>sea</item></near>`.

A mark comes before each tag, so nothing in a value is escaped. Only the schema says what type a value has.
"""

import re
from dataclasses import dataclass

from octavo_api.text.parsers.message import Schema
from octavo_api.text.parsers.reader import Parse, Reader, Sink
from octavo_api.text.tool_formats.arguments import to_json, typed, within_string
from octavo_api.text.tool_formats.lark import ANY_KEY, Lark
from octavo_api.text.tool_formats.schemas import is_open, properties_of, resolved, shapes_of, string_choices, types_of
from octavo_api.text.tool_formats.text_grammars import TextGrammar
from octavo_api.text.tool_formats.value_rules import MAX_DEPTH, ValueRules

_ITEM = "item"
_TAG_END = re.compile(">")
_EMPTY = {"array": "[]", "object": "{}"}


@dataclass(frozen=True)
class ElementArguments:
    mark: str

    @property
    def literals(self) -> str:
        return self.mark

    def read(self, reader: Reader, sink: Sink, schema: Schema) -> Parse[bool]:
        return (yield from self._read_members(reader, sink, "{}", schema, root=schema, depth=0))

    def rule(self, lark: Lark, schema: Schema, lenient: bool) -> str:
        return _Rules(lark, self.mark, root=schema, lenient=lenient).members(schema, depth=0)

    def text_rule(self, lark: Lark, text: TextGrammar) -> str:
        return _element(lark, self.mark, text.key, text.bare(lark, self.mark))

    def _opens(self, reader: Reader) -> Parse[bool]:
        return (yield from reader.token(f"{self.mark}<")) and (yield from reader.peek()) not in ("/", "")

    def _read_members(
        self, reader: Reader, sink: Sink, brackets: str, schema: Schema, root: Schema, depth: int
    ) -> Parse[bool]:
        properties = properties_of(schema, root)
        sink(brackets[0])
        separator = ""
        while (yield from reader.sees(self._opens(reader))):
            yield from self._opens(reader)
            key = yield from reader.name(_TAG_END, known=properties)
            if depth > MAX_DEPTH or not (yield from reader.accept(">")):
                return False
            is_item = brackets == "[]"
            sink(separator if is_item else f"{separator}{to_json(key)}: ")
            separator = ", "
            of_value = schema.get("items") if is_item else properties.get(key, schema.get("additionalProperties"))
            is_whole = yield from self._read_value(reader, sink, resolved(of_value, root), root, depth + 1)
            if not (is_whole and (yield from reader.token(f"{self.mark}</"))):
                return False
            yield from reader.name(_TAG_END, known=[key])
            yield from reader.accept(">")
        if is_closed := (yield from reader.sees(reader.token(f"{self.mark}</"))):
            sink(brackets[1])
        return is_closed

    def _read_value(self, reader: Reader, sink: Sink, schema: Schema, root: Schema, depth: int) -> Parse[bool]:
        types = types_of(schema, root)
        if types == {"string"}:
            sink('"')
            found = yield from reader.before_any([self.mark], within_string(sink))
            sink('"' if found else "")
            return bool(found)
        if (yield from reader.sees(self._opens(reader))):
            is_array = types != {"object"} and (yield from reader.sees(reader.token(f"{self.mark}<{_ITEM}>")))
            return (yield from self._read_members(reader, sink, "[]" if is_array else "{}", schema, root, depth))
        pieces: list[str] = []
        if not (yield from reader.before_any([self.mark], pieces.append)):
            return False
        empty = next((text for kind, text in _EMPTY.items() if kind in types), "")
        sink(to_json(typed("".join(pieces) or empty, types)))
        return True


def _element(lark: Lark, mark: str, key: str | None, value: str) -> str:
    """`value` ends with the closing tag's mark. None is any key."""
    if key is None:
        return f'({lark.literal(mark)} "<" {ANY_KEY} ">" {value} "</" {ANY_KEY} ">")'
    return f"({lark.literal(f'{mark}<{key}>')} {value} {lark.literal(f'</{key}>')})"


class _Rules(ValueRules):
    def members(self, own: Schema, depth: int) -> str:
        def element(key: str | None, of_value: object) -> str:
            return _element(self.lark, self.mark, key, self.value(of_value, depth + 1))

        if is_open(own, self.root):
            return f"{element(None, own.get('additionalProperties'))}*"
        shapes = (
            " ".join(element(key, of_value) + "?" * (not is_required) for key, of_value, is_required in members) or '""'
            for members in shapes_of(self.lark, own, self.root)
        )
        return f"({' | '.join(shapes)})"

    def _of_type(self, kind: str, own: Schema, depth: int) -> str:
        lark = self.lark
        if kind == "string":
            choices = [lark.literal(choice + self.mark) for choice in string_choices(own) or ()]
            return " | ".join(choices) or lark.text_until(self.mark)
        if kind == "array":
            item = _element(lark, self.mark, _ITEM, self.value(own.get("items"), depth + 1))
            body = item + ("+" if own.get("minItems") else "*")
        else:
            body = self.members(own, depth) if kind == "object" else self._scalar(kind, own)
        return f"{body} {lark.literal(self.mark)}"

    def _any_value(self) -> str:
        lark, mark = self.lark, self.mark
        return lark.recursive_rule(
            lambda value: f"{lark.text_until(mark)} | {_element(lark, mark, None, value)}+ {lark.literal(mark)}"
        )
