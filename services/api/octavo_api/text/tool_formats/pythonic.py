"""Arguments as in a Python call: `(city="Oslo", days=3)`."""

import re

from octavo_api.text.parsers.message import Schema
from octavo_api.text.parsers.reader import Parse, Reader, Sink
from octavo_api.text.tool_formats.arguments import literal_value, separated, to_json
from octavo_api.text.tool_formats.lark import ANY_KEY, Lark, json_rule
from octavo_api.text.tool_formats.schemas import is_open, properties_of, shapes_of, standalone, string_choices, types_of
from octavo_api.text.tool_formats.text_grammars import TextGrammar

_KEY_END = re.compile(r"[=(),]")
_STRUCTURE = re.compile(r"""["'()\[\]{},]""")
_STRING_ENDS = {quote: re.compile(rf"[{quote}\\]") for quote in "\"'"}
_CONSTANTS = {"boolean": '"True" | "False"', "null": '"None"'}
_QUOTED = r"""/'([^'\\\x00-\x1f]|\\['"\\nt])*'/"""
_UNCONSTRAINED = {"type", "description", "title", "default"}


class PythonicArguments:
    literals = ""

    def read(self, reader: Reader, sink: Sink, schema: Schema) -> Parse[bool]:
        if not (yield from reader.token("(")):
            return False
        properties = properties_of(schema, root=schema)
        separator = "{"
        while not (yield from reader.token(")")):
            key = (yield from reader.name(_KEY_END, known=properties)).strip()
            if not (yield from reader.accept("=")):
                return False
            try:
                value = literal_value((yield from _read_expression(reader)))
            except ValueError:
                return False
            sink(f"{separator}{to_json(key)}: {to_json(value)}")
            separator = ", "
            yield from reader.token(",")
        sink("{}" if separator == "{" else "}")
        return True

    def written(self, arguments: object) -> str:
        members = arguments if isinstance(arguments, dict) else {"arguments": arguments}
        return f"({', '.join(f'{key}={to_json(value)}' for key, value in members.items())})"

    def rule(self, lark: Lark, schema: Schema, lenient: bool) -> str:
        """Values are JSON, which the reader takes as well, or Python's spelling of a simple one."""

        def value(part: object) -> str:
            of_value = standalone(lark, part, root=schema)
            types = types_of(of_value, of_value)
            ways = [lark.rule(json_rule(of_value, lenient))]
            ways += [spelling for name, spelling in _CONSTANTS.items() if name in types and "enum" not in of_value]
            if choices := string_choices(of_value):
                ways += [lark.literal(repr(choice)) for choice in choices]
            elif "string" in types and of_value.keys() <= _UNCONSTRAINED:
                ways.append(_QUOTED)
            return f"({' | '.join(ways)})"

        comma = lark.literal(", ")
        ways = []
        for members in shapes_of(lark, schema, root=schema):
            items = [(f"{lark.literal(key + '=')} {value(part)}", is_required) for key, part, is_required in members]
            if not items and is_open(schema, root=schema):
                item = lark.rule(f'{ANY_KEY} "=" {value(schema.get("additionalProperties"))}')
                items = [(f"{item} ({comma} {item})*", False)]
            ways.append(f'"(" {separated(lark, items, comma=comma)} ")"')
        return f"({' | '.join(ways)})"

    def text_rule(self, lark: Lark, text: TextGrammar) -> str:
        return f'"(" {lark.literal(text.key + "=")} {text.quoted(lark)} ")"'


def _read_expression(reader: Reader) -> Parse[str]:
    """Up to the comma or bracket that ends it. Nothing if the output ends first."""
    start = reader.position
    depth = 0
    while True:
        mark = yield from reader.before(_STRUCTURE, lambda _: None)
        if not mark or (not depth and mark in ",)]}"):
            return reader.text[start : reader.position] if mark else ""
        reader.position += 1
        if mark in _STRING_ENDS:
            yield from _skip_string(reader, quote=mark)
        else:
            depth += (mark in "([{") - (mark in ")]}")


def _skip_string(reader: Reader, quote: str) -> Parse[None]:
    while True:
        yield from reader.word(_STRING_ENDS[quote])
        if not (yield from reader.accept("\\")):
            yield from reader.accept(quote)
            return
        reader.position += len((yield from reader.peek()))
