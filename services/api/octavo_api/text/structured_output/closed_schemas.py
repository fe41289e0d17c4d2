"""Closes the objects of a schema that list their properties and are silent on others, which a model would invent.

Closing only narrows a schema. An object that several schemas describe together gets one fence around them all, since
each would else forbid the others' properties.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from octavo_api.text.tool_formats.schemas import FENCE, list_in, table_in, target_of
from octavo_api.threads import check_wanted

Schema = dict[str, Any]

# References can make the work, and the names that it copies, quadratic.
MAX_STEPS = 1 << 20
MAX_COPIED_CHARACTERS = 1 << 20
_DEEPEST_FENCE = 8
_CLOSED = "closed-copy-"
_OF_A_ROOT = ("$defs", "definitions", "$id", "$anchor", "$schema")
_COMBINING = ("allOf", "anyOf", "oneOf")
_OF_MEMBERS = ("properties", "required", "items", "prefixItems", "minProperties")
# With one of these, a schema has its own say on which properties there may be.
_OF_OTHERS = (
    *("additionalProperties", "patternProperties", "propertyNames", "unevaluatedProperties"),
    *("const", "enum", "if", "dependencies", "dependentRequired", "dependentSchemas"),
)


class Budget:
    """For all the schemas of one request."""

    def __init__(self) -> None:
        self._steps = 0
        self._copied = 0

    def spend(self, steps: int = 0, copied: int = 0) -> None:
        check_wanted()
        self._steps += steps
        self._copied += copied
        if self._steps > MAX_STEPS:
            raise ValueError(f"with its references followed, it has more than {MAX_STEPS} parts")
        if self._copied > MAX_COPIED_CHARACTERS:
            raise ValueError(f"its combined objects repeat more than {MAX_COPIED_CHARACTERS} characters of it")


def closed(schema: Schema, budget: Budget) -> Schema:
    """A copy."""
    root: Schema = json.loads(json.dumps(schema))
    _Closer(root, budget).close()
    return root


class _Closer:
    def __init__(self, root: Schema, budget: Budget) -> None:
        self._root = root
        self._budget = budget
        self._named = _by_anchor_and_id(root)
        # The schemas that describe a value together with others, and so stay as they are.
        self._shared: set[int] = set()

    def close(self) -> None:
        objects: list[list[Schema]] = []  # the parts of each, the outermost first
        contested: list[Schema] = []  # of members that several parts describe
        references: list[Schema] = []
        seen: set[int] = set()
        pending = [self._root]
        while pending:
            schema = pending.pop()
            if id(schema) in seen:
                continue
            seen.add(id(schema))
            if _only_delegates(schema):
                pending += self._operands(schema)
                references.append(schema)
                continue
            parts = self._reachable([schema], with_members=False)
            objects.append(parts)
            self._shared.update(map(id, parts[1:]))
            options = self._options_by_member(schema)
            for described in _by_member(parts).values():
                their_options = [option for each in described for option in options.get(id(each), [None])]
                are_alternatives = None not in their_options and len(set(their_options)) == len(their_options)
                (pending if len(described) == 1 or are_alternatives else contested).extend(described)
        self._shared.update(map(id, self._reachable(contested, with_members=True)))
        fences = [(parts, self._fence(parts, outermost=parts[0], depth=0)) for parts in objects]
        copies = {}  # of shared schemas, for the references that use one alone
        for (schema, *others), fence in fences:
            if fence and id(schema) in self._shared:
                copies[id(schema)] = {key: value for key, value in schema.items() if key not in _OF_A_ROOT}
            schema = copies.get(id(schema), schema)
            if fence and (others or any(fence.get("properties", {}).values()) or "items" in fence):
                schema["allOf"] = [*list_in(schema, "allOf"), fence]
            elif fence:
                schema["properties"] = {
                    name: table_in(schema, "properties").get(name, {}) for name in fence["properties"]
                }
                schema["additionalProperties"] = False
        targets = [(each, id(self._target(each))) for each in references]
        names = {target: f"{_CLOSED}{index}" for index, target in enumerate(copies)}
        for reference, target in targets:
            if target in copies and id(reference) not in self._shared:
                self._root["$defs"] = table_in(self._root, "$defs")
                if names[target] not in self._root["$defs"]:
                    self._budget.spend(copied=len(json.dumps(copies[target])))
                self._root["$defs"][names[target]] = copies[target]
                reference["$ref"] = f"#/$defs/{names[target]}"

    def _options_by_member(self, schema: Schema) -> dict[int, list[int | None]]:
        """In which of its alternatives each member is, by that member's identity."""
        options = defaultdict[int, list[int | None]](list)
        for index, option in enumerate(list_in(schema, "anyOf") or list_in(schema, "oneOf")):
            for part in self._reachable([option] if isinstance(option, dict) else [], with_members=False):
                for _, member in _members(part):
                    options[id(member)].append(index)
        return options

    def _fence(self, parts: list[Schema], outermost: Schema, depth: int) -> Schema:
        """Allows only the names that the parts have, also within the members that cannot be closed themselves."""
        inner: dict[str | None, Schema] = {}
        for name, described in _by_member(parts).items():
            if depth < _DEEPEST_FENCE and all(id(each) in self._shared for each in described):
                is_recursive = any(each is outermost for each in self._reachable(described, with_members=True))
                if not is_recursive:  # llguidance cannot combine a schema with one that it is still reading
                    inner[name] = self._fence(self._reachable(described, with_members=False), outermost, depth + 1)
        fence: Schema = {}
        if names := self._names(parts):
            self._budget.spend(copied=sum(map(len, names)) if len(parts) > 1 or depth else 0)
            fence = {"properties": {name: inner.get(name, {}) for name in names}, "additionalProperties": False}
        elif inner.get(None) and not any(table_in(part, "properties") or part.get("prefixItems") for part in parts):
            fence = {"items": inner[None]}
        return fence and {"$comment": FENCE} | fence

    def _target(self, schema: Schema) -> Any:
        """Of its `$ref`; None if it has none, or one that leads outside the root."""
        if not isinstance(reference := schema.get("$ref"), str):
            return None
        uri, _, fragment = reference.partition("#")
        base = self._named.get(uri) if uri else self._root
        if base is None or (fragment and not fragment.startswith("/")):
            return self._named.get(f"#{fragment}") if base is self._root else None
        return target_of(f"#{fragment}", base)

    def _operands(self, schema: Schema) -> list[Schema]:
        """The schemas that describe the same value."""
        found = [self._target(schema)]
        for keyword in _COMBINING:
            found += list_in(schema, keyword)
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
            num_names = len(table_in(schema, "properties")) + len(list_in(schema, "required"))
            self._budget.spend(steps=1 + len(operands) + len(members) + num_names)
            pending += reversed(operands + members if with_members else operands)
        return list(found.values())

    def _names(self, parts: list[Schema]) -> list[str]:
        """All the properties that an object may have; none if it must stay open."""
        names = dict.fromkeys(name for part in parts for name in table_in(part, "properties"))
        if not names:
            return []
        names |= dict.fromkeys(name for part in parts for name in list_in(part, "required") if isinstance(name, str))
        for part in parts:
            speaks_of_others = any(part.get(keyword) is not None for keyword in _OF_OTHERS)
            has_unknown_part = part.get("$ref") is not None and self._target(part) is None
            fewest = part.get("minProperties")
            if speaks_of_others or has_unknown_part or (isinstance(fewest, int | float) and fewest > len(names)):
                return []
        return list(names)


def _by_anchor_and_id(root: Schema) -> dict[str, Schema]:
    """The root and its definitions, by what a `$ref` may call them in place of a pointer."""
    named = {}
    for schema in (root, *table_in(root, "$defs").values(), *table_in(root, "definitions").values()):
        for keyword, prefix in (("$anchor", "#"), ("$id", "")):
            if isinstance(schema, dict) and isinstance(name := schema.get(keyword), str):
                named[prefix + name] = schema
    return named


def _only_delegates(schema: Schema) -> bool:
    """Whether a value is described by one other schema, or by one of several, and not by this one too."""
    num_ways = len(list_in(schema, "allOf")) + sum(bool(schema.get(each)) for each in ("$ref", "anyOf", "oneOf"))
    return num_ways == 1 and all(schema.get(keyword) is None for keyword in (*_OF_MEMBERS, *_OF_OTHERS))


def _members(schema: Schema) -> Iterator[tuple[str | None, Schema]]:
    """The schemas of what a value holds, each with its property's name if it is for just one."""
    unnamed = [schema.get("items"), schema.get("additionalProperties")]
    unnamed += table_in(schema, "patternProperties").values()
    unnamed += list_in(schema, "prefixItems") + list_in(schema, "items")
    yield from ((name, each) for name, each in table_in(schema, "properties").items() if isinstance(each, dict))
    yield from ((None, each) for each in unnamed if isinstance(each, dict))


def _by_member(parts: list[Schema]) -> dict[Any, list[Schema]]:
    """The parts' members, with those together that may describe the same value: by name, or all under None."""
    members = [member for part in parts for member in _members(part)]
    has_patterns = any(table_in(part, "patternProperties") for part in parts)
    if len(parts) == 1 and not has_patterns and len(members) > 1:
        return {index if name is None else name: [schema] for index, (name, schema) in enumerate(members)}
    if any(name is None for name, _ in members):
        return {None: [schema for _, schema in members]}
    by_name = defaultdict(list)
    for name, schema in members:
        by_name[name].append(schema)
    return by_name
