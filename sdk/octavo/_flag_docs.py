"""Writes the table of flags into a page: `python -m octavo._flag_docs PAGE`."""

import re
import sys
from pathlib import Path

from octavo import _flags
from octavo._cli import COMMANDS


def _table() -> str:
    takers: dict[tuple[str, str, str], list[str]] = {}
    for command_name, command in COMMANDS.items():
        for name, field in command.settings.model_fields.items():
            options = ", ".join(f"`{choice}`" for choice in _flags.choices(field))
            meaning = f"{field.description} One of {options}." if options else str(field.description)
            if name not in command.hidden:
                takers.setdefault((_flags.flag(name), _flags.shown_default(field), meaning), []).append(command_name)
    rows = [
        f"| `{flag}` | {', '.join(by)} | {default} | {meaning} |" for (flag, default, meaning), by in takers.items()
    ]
    return "\n".join(["| Flag | Commands | Default | Meaning |", "|---|---|---|---|", *sorted(rows)])


def refreshed(page: str) -> str:
    return re.sub(r"(?s)(?<=<!-- flags -->\n).*?(?=<!-- /flags -->)", lambda _: _table() + "\n", page)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(refreshed(path.read_text()))
