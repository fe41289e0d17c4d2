"""A public surface as a set of sentences. The release's must all still be true; new ones are welcome."""

from collections.abc import Callable, Iterable, Iterator

from checks.compat.trees import Tree, on_both


def assert_all_remain(list_facts: Callable[[Tree], Iterable[str]], such_as: str, changed: Iterable[str] = ()) -> None:
    """`such_as` is a fact known of the release, which shows that the listing works. docs/upgrading.md has `changed`."""
    old, new = on_both(lambda tree: set(list_facts(tree)))
    assert such_as in old, sorted(old)
    if lost := sorted(old - new - set(changed)):
        raise AssertionError("\n".join([f"{len(lost)} facts of the release are no longer true:", *lost]))
    print(f"{len(old)} facts remain")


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
    yield from (f"{place} may be {kind}" for kind in ([types] if isinstance(types, str) else types))
    values = [schema["const"]] if "const" in schema else schema.get("enum", [])
    yield from (f"{place} may be {value!r}" for value in values)
    if "default" in schema:
        yield f"{place} is {schema['default']!r} by default"
    parts = [(place, part) for key in ("anyOf", "oneOf", "allOf") for part in schema.get(key, [])]
    parts += [(f"{place}.{name}", part) for name, part in schema.get("properties", {}).items()]
    parts += [(f"{place}[]", schema.get(key)) for key in ("items", "additionalProperties")]
    for part_place, part in parts:
        yield from schema_facts(part_place, part, document, within=within)
