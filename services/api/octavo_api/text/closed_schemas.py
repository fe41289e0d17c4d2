"""Closes the objects of a schema that list their properties and are silent on others, which a model would invent.

Closing only narrows a schema. An object that several schemas describe together is closed once, around them all, since
each would else forbid the others' properties.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from octavo_api.text.formats.schemas import target_of

Schema = dict[str, Any]

MAX_STEPS = 1 << 20  # references can make the work quadratic
_COMBINING = ("allOf", "anyOf", "oneOf")
_OF_MEMBERS = ("properties", "required", "items", "prefixItems", "minProperties")
# With one of these, a schema has its own say on which properties there may be.
_OF_OTHERS = (
    *("additionalProperties", "patternProperties", "propertyNames", "unevaluatedProperties"),
    *("const", "enum", "if", "dependencies", "dependentRequired", "dependentSchemas"),
)


def closed(schema: Schema, closes_combined: bool = True) -> Schema:
    """A copy. Closing a combined object adds names with no type to it, which only a grammar of JSON can combine."""
    root: Schema = json.loads(json.dumps(schema))
    _Closer(root).close(closes_combined)
    return root


class _Closer:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._steps = 0

    def close(self, closes_combined: bool) -> None:
        objects: list[list[Schema]] = []  # the parts of each, the outermost first
        stay_open: set[int] = set()
        contested: list[Schema] = []  # of members that several parts describe
        seen: set[int] = set()
        pending = [self._root]
        while pending:
            schema = pending.pop()
            if id(schema) in seen:
                continue
            seen.add(id(schema))
            if _only_delegates(schema):
                pending += self._operands(schema)
                continue
            parts = self._reachable([schema], with_members=False)
            objects.append(parts)
            stay_open.update(map(id, parts[1:]))
            for described in _by_member(parts):
                (pending if len(described) == 1 else contested).extend(described)
        stay_open.update(map(id, self._reachable(contested, with_members=True)))
        closable = [
            parts for parts in objects if id(parts[0]) not in stay_open and (closes_combined or len(parts) == 1)
        ]
        for schema, names in [(parts[0], self._names(parts)) for parts in closable]:
            if names:
                schema["properties"] = {name: _declared(schema).get(name, {}) for name in names}
                schema["additionalProperties"] = False

    def _operands(self, schema: Schema) -> list[Schema]:
        """The schemas that describe the same value."""
        found = [target_of(schema.get("$ref"), self._root)]
        for keyword in _COMBINING:
            found += _listed(schema, keyword)
        return [each for each in found if isinstance(each, dict)]

    def _reachable(self, starts: list[Schema], with_members: bool) -> list[Schema]:
        found: dict[int, Schema] = {}
        pending = starts[::-1]
        while pending:
            schema = pending.pop()
            if id(schema) in found:
                continue
            found[id(schema)] = schema
            operands = self._operands(schema)
            members = [member for _, member in _members(schema)]
            self._spend(1 + len(operands) + len(members) + len(_declared(schema)) + len(_listed(schema, "required")))
            pending += reversed(operands + members if with_members else operands)
        return list(found.values())

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise ValueError(f"with its references followed, it has more than {MAX_STEPS} parts")

    def _names(self, parts: list[Schema]) -> list[str]:
        """All the properties that an object may have; none if it must stay open."""
        names = dict.fromkeys(name for part in parts for name in _declared(part))
        if not names:
            return []
        names |= dict.fromkeys(name for part in parts for name in _listed(part, "required") if isinstance(name, str))
        for part in parts:
            speaks_of_others = any(part.get(keyword) is not None for keyword in _OF_OTHERS)
            has_unknown_part = part.get("$ref") is not None and target_of(part["$ref"], self._root) is None
            fewest = part.get("minProperties")
            if speaks_of_others or has_unknown_part or (isinstance(fewest, int | float) and fewest > len(names)):
                return []
        return list(names)


def _listed(schema: Schema, keyword: str) -> list[Any]:
    value = schema.get(keyword)
    return value if isinstance(value, list) else []


def _declared(schema: Schema, keyword: str = "properties") -> Schema:
    value = schema.get(keyword)
    return value if isinstance(value, dict) else {}


def _only_delegates(schema: Schema) -> bool:
    """Whether a value is described by one other schema, or by one of several, and not by this one too."""
    num_ways = len(_listed(schema, "allOf")) + sum(bool(schema.get(each)) for each in ("$ref", "anyOf", "oneOf"))
    return num_ways == 1 and all(schema.get(keyword) is None for keyword in (*_OF_MEMBERS, *_OF_OTHERS))


def _members(schema: Schema) -> Iterator[tuple[str | None, Schema]]:
    """The schemas of what a value holds, each with its property's name if it is for just one."""
    unnamed = [
        schema.get("items"),
        schema.get("additionalProperties"),
        *_declared(schema, "patternProperties").values(),
    ]
    unnamed += _listed(schema, "prefixItems") + _listed(schema, "items")
    yield from ((name, each) for name, each in _declared(schema).items() if isinstance(each, dict))
    yield from ((None, each) for each in unnamed if isinstance(each, dict))


def _by_member(parts: list[Schema]) -> list[list[Schema]]:
    """The parts' members, with those together that may describe the same value."""
    members = [member for part in parts for member in _members(part)]
    has_patterns = any(_declared(part, "patternProperties") for part in parts)
    if len(parts) == 1 and not has_patterns:
        return [[schema] for _, schema in members]
    if any(name is None for name, _ in members):
        return [[schema for _, schema in members]]
    by_name = defaultdict(list)
    for name, schema in members:
        by_name[name].append(schema)
    return list(by_name.values())
