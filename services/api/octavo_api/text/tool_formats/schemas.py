"""Reading a tool's JSON schema, for formats whose arguments are not one JSON value."""

import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from octavo_api.text.parsers.message import Schema
from octavo_api.text.tool_formats.lark import Lark

_LONGEST_CHAIN = 8  # of `$ref`s, which may form a loop
_MOST_PARTS = 64  # of one object, past which `allOf` is followed no deeper
_TABLES = ("$defs", "definitions")
_DATA = ("const", "default", "enum", "examples")
FENCE = "fence"  # the `$comment` of a schema that only lists the names which others describe
_BY_NAME = ("properties", "patternProperties", "dependentSchemas")


def list_in(schema: Schema, keyword: str) -> list[Any]:
    """Empty if the keyword is missing or holds something else, since a request's schema may be malformed."""
    value = schema.get(keyword)
    return value if isinstance(value, list) else []


def table_in(schema: Schema, keyword: str) -> dict[str, Any]:
    value = schema.get(keyword)
    return value if isinstance(value, dict) else {}


def target_of(reference: object, root: Schema) -> Any:
    """None unless it is a pointer to something within the root."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    found: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(found, list) and step.isdecimal() and len(step) < 9 and int(step) < len(found):
            found = found[int(step)]
        else:
            found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
    return found


def resolved(schema: object, root: Schema) -> Schema:
    """Past its `$ref`s."""
    own = schema if isinstance(schema, dict) else {}
    for _ in range(_LONGEST_CHAIN):
        if not isinstance(target := target_of(own.get("$ref"), root), dict):
            break
        own = target
    return own


def standalone(lark: Lark, schema: object, root: Schema) -> Schema:
    """A part of the root as a schema by itself, whose definitions are just what it refers to."""
    names: dict[str, str] = {}
    references: list[str] = []

    def copied(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(copied, value))
        if not isinstance(value, dict):
            return value
        return {keyword: of_keyword(keyword, each) for keyword, each in value.items() if keyword not in _TABLES}

    def of_keyword(keyword: str, value: Any) -> Any:
        if keyword in _BY_NAME and isinstance(value, dict):
            return {name: copied(each) for name, each in value.items()}
        if keyword == "$ref" and target_of(value, root) is not None:
            if value not in names:
                names[value] = f"d{len(names)}"
                references.append(value)
            return f"#/$defs/{names[value]}"
        return value if keyword in _DATA else copied(value)

    def charged(value: Any) -> Any:
        copy = copied(value)
        lark.spend(len(json.dumps(copy)))
        return copy

    own = charged(schema if isinstance(schema, dict) else {})
    definitions = {names[each]: charged(target_of(each, root)) for each in references}  # a list that grows meanwhile
    return dict(own | {"$defs": definitions} if definitions else own)


def _operands(schema: Schema, keyword: str, root: Schema) -> list[Schema]:
    return [resolved(each, root) for each in list_in(schema, keyword)]


def options_of(schema: Schema, root: Schema) -> list[Schema]:
    return _operands(schema, "anyOf", root) or _operands(schema, "oneOf", root)


def _choices(schema: Schema) -> list[Any] | None:
    listed = schema.get("enum", [schema["const"]] if "const" in schema else None)
    return listed if isinstance(listed, list) else None


def _own_types(schema: Schema) -> set[str]:
    declared = schema.get("type")
    choices = _choices(schema)
    if not declared and choices and all(isinstance(each, str) for each in choices):
        declared = "string"
    return set(map(str, declared if isinstance(declared, list) else [declared])) if declared else set()


def types_of(schema: object, root: Schema) -> set[str]:
    """The JSON types that it allows; none if it does not say."""
    own = resolved(schema, root)
    each = [_own_types(option) for option in options_of(own, root) or [own]]
    return set().union(*each) if all(each) else next(filter(None, map(_own_types, _all_of(own, root))), set())


def string_choices(schema: Schema) -> list[str] | None:
    """None if it allows any string."""
    own = resolved(schema, schema)
    strings = []
    for option in [own] if _choices(own) else options_of(own, schema) or [own]:
        choices = _choices(option)
        if choices is None and "string" in (_own_types(option) or {"string"}):
            return None
        strings += [each for each in choices or () if isinstance(each, str)]
    return strings


def _declared(schema: Schema) -> dict[str, Any]:
    return {} if schema.get("$comment") == FENCE else table_in(schema, "properties")


def _all_of(schema: Schema, root: Schema) -> list[Schema]:
    """It and the schemas that it extends, however deeply."""
    found: dict[int, Schema] = {}
    pending = [schema]
    while pending:
        part = pending.pop()
        if id(part) not in found and len(found) < _MOST_PARTS:
            pending += reversed(_operands(part, "allOf", root))
        found[id(part)] = part
    return list(found.values())


def properties_of(schema: object, root: Schema) -> dict[str, Any]:
    """Those that any shape of the object has. Where shapes differ, a property may be as in any of them."""
    own = resolved(schema, root)
    found: dict[str, list[Any]] = {}
    parts = [*_all_of(own, root), *options_of(own, root)]
    for part in {id(part): part for part in parts}.values():
        for name, of_value in _declared(part).items():
            found.setdefault(name, []).append(of_value)
    return {name: each[0] if len(each) == 1 else {"anyOf": each} for name, each in found.items()}


# A property's name, its schema, and whether it is required.
Member = tuple[str, Any, bool]


def shapes_of(lark: Lark, schema: Schema, root: Schema) -> Iterator[list[Member]]:
    """An object's members, once for each of its alternatives."""
    own = resolved(schema, root)
    common = _all_of(own, root)
    for option in options_of(own, root) or [{}]:
        declared: dict[str, Any] = {}
        needed: set[str] = set()
        for part in (*common, option):
            required = list_in(part, "required")
            lark.spend(16 * (1 + len(_declared(part)) + len(required)))
            declared |= _declared(part)
            needed.update(map(str, required))
        names = [*declared, *sorted(needed - declared.keys())]
        yield [(name, declared.get(name, own.get("additionalProperties")), name in needed) for name in names]


def is_open(schema: Schema, root: Schema) -> bool:
    """Whether an object names no properties, and so is meant to have any."""
    own = resolved(schema, root)
    return "properties" not in own and own.get("additionalProperties") is not False and not properties_of(own, root)
