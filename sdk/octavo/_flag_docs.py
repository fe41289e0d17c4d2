"""Writes the tables of flags into a page: `python -m octavo._flag_docs PAGE`."""

import re
import sys
from pathlib import Path

from pydantic.fields import FieldInfo

from octavo._cli import COMMANDS
from octavo._flags.fields import choices, flag, shown_default
from octavo._flags.topics import TOPICS, by_topic

_HEADER = ("| Flag | Commands | Default | Meaning |", "|---|---|---|---|")


def _meaning(field: FieldInfo) -> str:
    options = ", ".join(f"`{choice}`" for choice in choices(field))
    return f"{field.description} One of {options}." if options else str(field.description)


def _table(topic: str) -> str:
    takers: dict[tuple[str, str, str], list[str]] = {}
    for command_name, command in COMMANDS.items():
        for name, field in by_topic(command.settings, command.hidden).get(topic, {}).items():
            takers.setdefault((flag(name), shown_default(field), _meaning(field)), []).append(command_name)
    rows = [
        f"| `{name}` | {', '.join(by)} | {default} | {meaning} |" for (name, default, meaning), by in takers.items()
    ]
    return "\n".join([f"### {topic}", "", *_HEADER, *rows, ""])


def refreshed(page: str) -> str:
    tables = "\n".join(map(_table, dict.fromkeys(TOPICS.values())))
    return re.sub(r"(?s)(?<=<!-- flags -->\n).*?(?=<!-- /flags -->)", lambda _: tables, page)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(refreshed(path.read_text()))
