"""Flags that are vLLM's and not ours. Each becomes settings of ours, changes nothing here, or is refused by name."""

from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

from octavo._flags import dotted
from octavo._flags.fields import Fields, flag
from octavo._flags.report import Report

Values = Mapping[str, Any]
# From a flag's value, and all that was given beside it, to our settings that mean the same. There may be none.
Meaning = Callable[[Any, Values], Values]


class LackingError(Exception):
    """The flag asks for what Octavo lacks. The message, if any, is the part of its value that does."""


class Takes(Enum):
    NOTHING = auto()
    ONE = auto()
    SEVERAL = auto()
    AS_OURS = auto()  # we have this flag too, but vLLM gives it more values


class Foreign(NamedTuple):
    takes: Takes
    meaning: Meaning


Table = Mapping[str, Foreign]


def each(names: str, takes: Takes, meaning: Meaning) -> dict[str, Foreign]:
    """Rows of a table, for the flags named with white space between them."""
    return dict.fromkeys(names.replace("-", "_").split(), Foreign(takes, meaning))


def is_on(value: object) -> bool:
    return bool(value) and str(value).lower() not in ("0", "false", "no", "off")


def ignored(value: object, given: Values) -> Values:
    return {}


def lacking(value: object, given: Values) -> Values:
    """Unless it is off or empty. The value is not shown, since it may hold a password."""
    if is_on(value) and value != "{}":
        raise LackingError
    return {}


def only(*neutral: object) -> Meaning:
    def meaning(value: object, given: Values) -> Values:
        if dotted.json_or_text(str(value)) not in neutral:
            raise LackingError(f" {value}")
        return {}

    return meaning


def same_as(name: str) -> Meaning:
    return lambda value, given: {name: value}


def same_as_key(name: str) -> Meaning:
    """For a flag that gives one key of a JSON setting, which `name` has after a dot."""
    return lambda value, given: {name: dotted.json_or_text(str(value))}


def by_key(meanings: Mapping[str, Meaning], otherwise: Meaning = lacking) -> Meaning:
    """For a JSON flag whose keys differ in what they mean."""

    def meaning(value: object, given: Values) -> Values:
        settings: dict[str, Any] = {}
        for key, member in dotted.as_object(value).items():
            try:
                settings |= meanings.get(key, otherwise)(member, given)
            except LackingError as error:
                raise LackingError(f".{key}{error}") from None
        return settings

    return meaning


def beside(table: Table, fields: Fields) -> Table:
    """The rows that apply to a command with these settings. A setting wins over a row of its name."""
    return {name: row for name, row in table.items() if (name in fields) == (row.takes is Takes.AS_OURS)}


def translated(given: Values, table: Table, fields: Fields, report: Report) -> dict[str, Any]:
    """Only our own settings. What became of the rest is in the report."""
    entries: list[tuple[str, Any]] = []
    for name, value in given.items():
        try:
            meant = table[name].meaning(value, given) if name in table else {name: value}
        except LackingError as error:
            report.lacking.append(f"{flag(name)}{error}")
        except ValueError as error:
            report.mistakes.append(f"{flag(name)}: {error}")
        else:
            ours = [entry for entry in meant.items() if entry[0].partition(".")[0] in fields]
            entries += ours
            if not ours:
                report.ignored.append(flag(f"no_{name}" if value is False else name))
    wholes_first = sorted(entries, key=lambda entry: "." in entry[0])
    return dotted.joined(wholes_first, fields, report)
