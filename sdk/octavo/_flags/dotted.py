"""Dotted keys, which give one value within a JSON flag: `--hf-overrides.rope_scaling.factor 4`."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from octavo._flags.fields import Fields, flag, is_object
from octavo._flags.report import Report
from octavo_runtime.settings import from_json


def json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (RecursionError, ValueError):
        return text


def as_object(value: object) -> dict[str, Any]:
    parsed = from_json(value)
    if not isinstance(parsed, Mapping):
        raise ValueError("it must be a JSON object")
    return dict(parsed)


def joined(entries: Iterable[tuple[str, Any]], fields: Fields, report: Report) -> dict[str, Any]:
    """A plain name sets a value and a dotted one amends it. The order is kept: of two that mean one, the later wins."""
    values: dict[str, Any] = {}
    for name, value in entries:
        head, *keys = name.split(".")
        if keys and head in fields and not is_object(fields[head]):
            report.mistakes.append(f"{flag(head)} is not a JSON flag, and takes no dotted key")
            continue
        try:
            values[head] = _amended(values.pop(head, {}), keys, value)
        except ValueError as error:
            report.mistakes.append(f"{flag(head)}: for a dotted key to go into it, {error}")
    return values


def _amended(whole: object, keys: Sequence[str], value: object) -> object:
    if not keys:
        return value
    members = as_object(whole)
    return members | {keys[0]: _amended(members.get(keys[0]) or {}, keys[1:], value)}
