"""Writes the table of flags into a page: `python -m octavo._flag_docs PAGE`."""

import re
import sys
from pathlib import Path

from octavo import _flags
from octavo._cli import COMMANDS


def _table() -> str:
    rows: dict[str, str] = {}
    for command in COMMANDS.values():
        for name, field in command.settings.model_fields.items():
            takers = [n for n, c in COMMANDS.items() if name in c.settings.model_fields and name not in c.hidden]
            options = ", ".join(f"`{choice}`" for choice in _flags.choices(field))
            meaning = f"{field.description} One of {options}." if options else field.description
            rows[name] = f"| `{_flags.flag(name)}` | {', '.join(takers)} | {_flags.shown_default(field)} | {meaning} |"
    return "\n".join(
        ["| Flag | Commands | Default | Meaning |", "|---|---|---|---|", *map(rows.__getitem__, sorted(rows))]
    )


def refreshed(page: str) -> str:
    return re.sub(r"(?s)(?<=<!-- flags -->\n).*?(?=<!-- /flags -->)", lambda _: _table() + "\n", page)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(refreshed(path.read_text()))
