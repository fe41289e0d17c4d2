"""How much a JSON text would build, found without building it. Parsing holds the GIL, so no thread could do that."""

from octavo_api.loop_budget import yield_if_busy

MAX_VALUES = 1 << 21
CONTAINER_VALUES = 8  # what a list, an object or a key counts as, since each costs that much more than a number
_BYTES_A_NUMBER = 8  # a longer one counts as several
_SLICE_BYTES = 64 << 10


async def count_values(text: bytes) -> int:
    """It stops once past MAX_VALUES. Of a text that is not JSON, it covers all that a parser would read."""
    count = 0
    is_in_string = False
    escape = b""  # a backslash that ended the last slice
    for start in range(0, len(text), _SLICE_BYTES):
        await yield_if_busy(size=len(text))
        unescaped = (escape + text[start : start + _SLICE_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if unescaped.endswith(b"\\") else b""
        parts = unescaped.split(b'"')
        structure = b"".join(parts[is_in_string::2]).translate(None, b" \t\r\n")
        is_in_string ^= len(parts) % 2 == 0
        count += max(structure.count(b","), len(structure) // _BYTES_A_NUMBER)
        count += CONTAINER_VALUES * sum(map(structure.count, b"[{:"))
        if count > MAX_VALUES:
            break
    return count


def too_many_values(subject: str) -> str:
    return f"{subject} more than {MAX_VALUES} JSON values, a list, object or key counting as {CONTAINER_VALUES}"
