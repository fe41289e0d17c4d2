"""Prints a line of JSON: the commands, with their flags, choices, defaults and variables. It only runs `octavo`."""

import contextlib
import io
import json
import os
import re
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

# A command given this reads all its settings, refuses this one, and so starts nothing.
_REFUSED = ["--log-level", "nonsense"]


def octavo(*arguments: str) -> str:
    """What the command prints."""
    printed = io.StringIO()
    sys.argv = ["octavo", *arguments]
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed), contextlib.suppress(SystemExit):
        runpy.run_module("octavo", run_name="__main__")
    return printed.getvalue()


def flag_facts(command: str) -> Iterator[str]:
    page = octavo(command, "--help")
    if re.search(r"^  MODEL ", page, flags=re.MULTILINE):
        yield f"{command} MODEL"
    for entry in re.split(r"^  (?=-)", page, flags=re.MULTILINE)[1:]:
        entry = entry.partition("\n\n")[0]  # the next topic's heading may follow
        heading, _, meaning = re.sub(r"\s{2,}", "\t", entry.strip()).partition("\t")
        names = re.findall(r"(?:^|, )(-[\w-]+)", heading)
        yield from (f"{command} {name} means {names[0]}" for name in names)
        if "..." in heading:
            yield f"{command} {names[0]} takes several values"
        if choices := re.search(r"\S+\|\S+", heading):
            yield from (f"{command} {names[0]} {choice}" for choice in choices[0].rstrip(",").split("|"))
        # A default of several words is prose, which may be reworded.
        if default := re.search(r"Default: (\S+)\.$", meaning):
            yield f"{command} {names[0]} is {default[1]} by default"


def variable_facts(command: str) -> Iterator[str]:
    """The variables that the command looks up."""
    kind = type(os.environ)
    with mock.patch.object(kind, "__getitem__", autospec=True, side_effect=kind.__getitem__) as lookup:
        octavo(command, *_REFUSED)
    names = {call.args[1] for call in lookup.call_args_list}
    yield from (f"{command} reads {name}" for name in names if name.startswith("OCTAVO_"))


def facts() -> Iterator[str]:
    os.environ["COLUMNS"] = "1000"  # so that no help is wrapped
    for command in re.findall(r"^  (\S+)", octavo("--help"), flags=re.MULTILINE):
        yield from flag_facts(command)
        yield from variable_facts(command)
    flags = (Path(__file__).with_name("released") / "vllm_flags.txt").read_text().split()
    if octavo("serve", "a-model", *flags, *_REFUSED) == octavo("serve", "a-model", *_REFUSED):
        yield "serve accepts vllm_flags.txt, which --help hides"
    for flag in ("-v", "--version"):
        if re.match(r"\d+\.\d+", octavo(flag)):
            yield f"{flag} prints the version"


if __name__ == "__main__":
    print(json.dumps(list(facts())))
