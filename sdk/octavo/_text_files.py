"""Files of JSON lines, however an editor or a shell saved them."""

import codecs
import json
from pathlib import Path
from typing import Any

from octavo_runtime.errors import StartupError


def read_utf8(path: str) -> bytes:
    try:
        data = Path(path).expanduser().read_bytes()
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return data.decode("utf-16").encode()
    except (OSError, RuntimeError, UnicodeError) as error:
        raise StartupError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    return data.removeprefix(codecs.BOM_UTF8)


def numbered_lines(data: bytes) -> list[tuple[int, bytes]]:
    """Those that are not blank."""
    # Files that were joined have a BOM at each seam.
    lines = (line.removeprefix(codecs.BOM_UTF8).strip() for line in data.splitlines())
    return [(number, line) for number, line in enumerate(lines, 1) if line]


def as_array(data: bytes) -> list[Any] | None:
    """The items, if the whole file is one JSON array."""
    try:
        return json.loads(data) if data.lstrip().startswith(b"[") else None
    except (RecursionError, ValueError):
        return None
