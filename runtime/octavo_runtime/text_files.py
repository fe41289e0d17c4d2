"""Text files and files of JSON lines, however an editor or a shell saved them."""

import codecs
import json
from pathlib import Path
from typing import Any

from octavo_runtime.errors import StartupError


def _read(path: str, name: str) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except (OSError, RuntimeError) as error:
        raise StartupError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None


def _decoded(data: bytes, name: str, errors: str) -> str:
    try:
        return data.decode(json.detect_encoding(data), errors)
    except UnicodeError:
        raise StartupError(f"cannot read {name}: save it as UTF-8") from None


def read_text(path: str, name: str) -> str:
    """From UTF-8, UTF-16 or UTF-32, with a byte order mark or without. `name` is the file's in a message."""
    return _decoded(_read(path, name), name, errors="strict")


def as_utf8(data: bytes, name: str) -> bytes:
    """Bytes that are not UTF-8 stay, so that they spoil only their own line."""
    return _decoded(data, name, errors="surrogateescape").encode(errors="surrogateescape")


def read_utf8(path: str) -> bytes:
    return as_utf8(_read(path, name=path), name=path)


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
