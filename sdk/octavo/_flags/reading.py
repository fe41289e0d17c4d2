"""Joins the sources of settings, and validates the result."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from octavo._flags import config_file, dotted, foreign, variables
from octavo._flags.command_line import CommandLine
from octavo._flags.fields import Fields, flag, holds_keys, is_object, is_secret
from octavo._flags.foreign import Table
from octavo._flags.report import Report, suggestion
from octavo._flags.topics import by_topic
from octavo._flags.variables import Inherited
from octavo._flags.vllm_bench import BENCH
from octavo._flags.vllm_serve import SERVE
from octavo_runtime.settings import Settings

S = TypeVar("S", bound=Settings)

# vLLM's flags, for the commands that are clients of a server.
_CLIENT = foreign.each("model", foreign.Takes.ONE, foreign.same_as("model_name"))
_TABLES: dict[str, Table] = {"bench": BENCH, "chat": _CLIENT, "run-batch --url": _CLIENT}
_BLANK_KEY = "is blank, and a key cannot be empty: give one, or remove this to serve with no key"


def from_arguments(
    kind: type[S],
    command: str,
    description: str,
    arguments: Sequence[str],
    hidden: Collection[str] = (),
    report: Report | None = None,
) -> S:
    """Afterwards `report` has what is left to log, which has to wait for the settings of the log."""
    report = report or Report()
    fields = _visible(kind, hidden)
    table = foreign.beside(_TABLES.get(command, SERVE), fields)
    if command == "bench" and list(arguments[:1]) == ["serve"]:  # vLLM has several benchmarks
        arguments = arguments[1:]
        if not any(word.replace("_", "-").startswith("--request-rate") for word in arguments):
            arguments = ["--request-rate=inf", *arguments]  # its default, where ours is a sweep
    entries = CommandLine(command, description, by_topic(kind, hidden), table).read(arguments, report)
    if path := dict(entries).get("config"):
        content = Path(os.path.expanduser(path)).read_bytes
        entries = config_file.read(content, f"--config {path}", fields, table, report) + entries
    given = dotted.joined((entry for entry in entries if entry[0] != "config"), fields, report)
    return _validated(kind, given, fields, table, report)


def from_keywords(kind: type[S], keywords: Mapping[str, Any], hidden: Collection[str] = ()) -> S:
    report = Report()
    fields = _visible(kind, hidden)
    table = foreign.beside(SERVE, fields)
    if unknown := sorted(keywords.keys() - fields.keys() - table.keys()):
        raise TypeError(", and ".join(f"unknown argument {name}{suggestion(name, fields)}" for name in unknown))
    settings = _validated(kind, keywords, fields, table, report)
    report.log()
    return settings


def _visible(kind: type[Settings], hidden: Collection[str]) -> Fields:
    return {name: field for name, field in kind.model_fields.items() if name not in hidden}


def _validated(kind: type[S], given: Mapping[str, Any], fields: Fields, table: Table, report: Report) -> S:
    values = foreign.translated(given, table, fields, report)
    inherited = variables.read(fields, report)
    _drop_blank_keys(values, inherited, fields, report)
    sources = {name: each.variable for name, each in inherited.items()} | {name: flag(name) for name in values}
    merged = {name: each.value for name, each in inherited.items()} | values
    try:
        settings = kind(**merged)
    except ValidationError as error:
        report.mistakes += mistakes_in(error, merged, sources, fields, is_first=not report.mistakes)
    report.raise_problems()
    return settings


def _drop_blank_keys(values: dict[str, Any], inherited: dict[str, Inherited], fields: Fields, report: Report) -> None:
    """A blank is most likely a secret that failed to arrive, so it must never come to mean an open server."""
    for name in (name for name, field in fields.items() if holds_keys(field)):
        blanks = []
        if name in values and values[name] in (None, "", [], {}):
            blanks.append(flag(name))
            del values[name]
        if name in inherited and inherited[name].value is None:
            blanks.append(inherited.pop(name).variable)
        if name not in values and name not in inherited:
            report.mistakes += [f"{source} {_BLANK_KEY}" for source in blanks]


def mistakes_in(
    error: ValidationError, values: Mapping[str, Any], sources: Mapping[str, str], fields: Fields, is_first: bool
) -> list[str]:
    """One for each setting at fault."""
    found: dict[str, str] = {}
    for problem in error.errors():
        name, *keys = map(str, problem["loc"] or [""])
        message = problem["msg"].removeprefix("Value error, ")
        if name in values and is_secret(fields[name]):
            found.setdefault(name, f"{sources[name]}: {message}")
        elif name in values:
            where = f"{'.'.join(keys)}: " if keys and is_object(fields[name]) else ""
            found.setdefault(name, f"{sources[name]} {values[name]}: {where}{message}")
        elif not name:
            found[name] = message
        elif is_first:  # else it may have been lost with an unknown flag, or with a file that could not be read
            hint = ": name it before any flag that takes several values" if name == "model" and values else ""
            found[name] = f"{flag(name)} is required{hint}"
    return list(found.values())
