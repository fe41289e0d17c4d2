import codecs
from pathlib import Path

from octavo_runtime.errors import StartupError


def read_lines(path: str) -> list[tuple[int, bytes]]:
    """The lines that are not blank, with their numbers, in UTF-8, however an editor or a shell saved them."""
    try:
        data = Path(path).expanduser().read_bytes()
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            data = data.decode("utf-16").encode()
    except (OSError, RuntimeError, UnicodeError) as error:
        raise StartupError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    # Files that were joined have a BOM at each seam.
    lines = (line.removeprefix(codecs.BOM_UTF8).strip() for line in data.splitlines())
    return [(number, line) for number, line in enumerate(lines, 1) if line]
