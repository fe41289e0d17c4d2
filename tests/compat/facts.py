"""A public surface as a set of sentences. Those in released/ must all still be true; new ones are welcome.

At a release, run this folder's tests with OCTAVO_TEST_RECORD=1, which adds the new sentences. A sentence is removed
only by hand, with a step in docs/upgrading.md.
"""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

RELEASED = Path(__file__).with_name("released")


def assert_all_remain(name: str, facts: Iterable[str]) -> None:
    path = RELEASED / f"{name}.txt"
    current = set(facts)
    released = set(path.read_text().splitlines())
    if os.environ.get("OCTAVO_TEST_RECORD"):
        path.write_text("".join(f"{fact}\n" for fact in sorted(released | current)))
    assert released, f"{path} is empty"
    lost = sorted(released - current)
    assert not lost, "\n".join(["These facts of the release are no longer true:", *lost])


def schema_facts(place: str, schema: object, document: dict, within: tuple[str, ...] = ()) -> Iterator[str]:
    """The fields of a JSON schema, by their paths, so that its definitions may be renamed."""
    if not isinstance(schema, dict):
        return
    if (reference := schema.get("$ref")) and reference not in within:
        target = document
        for key in reference.split("/")[1:]:
            target = target[key]
        yield from schema_facts(place, target, document, within=(*within, reference))
    yield f"{place} exists"
    types = schema.get("type", [])
    kinds = [types] if isinstance(types, str) else types
    if "number" in kinds:  # which in JSON Schema includes the integers
        kinds = [*kinds, "integer"]
    yield from (f"{place} may be {kind}" for kind in kinds)
    values = [schema["const"]] if "const" in schema else schema.get("enum", [])
    yield from (f"{place} may be {value!r}" for value in values)
    if "default" in schema:
        yield f"{place} is {schema['default']!r} by default"
    parts = [(place, part) for key in ("anyOf", "oneOf", "allOf") for part in schema.get(key, [])]
    parts += [(f"{place}.{name}", part) for name, part in schema.get("properties", {}).items()]
    parts += [(f"{place}[]", schema.get(key)) for key in ("items", "additionalProperties")]
    for part_place, part in parts:
        yield from schema_facts(part_place, part, document, within=within)
