"""Tokenizes a text only if it is small enough: the Rust core takes some 80 bytes for a byte, and 300 for a token."""

from typing import Any

from octavo_api.errors import InvalidRequestError
from octavo_api.threads import check_wanted

MAX_BYTES = 12 << 20
MAX_TOKENS = 1 << 21
_PIECE = 1 << 16  # characters


def encode(core: Any, text: str, add_special_tokens: bool) -> list[int]:
    size = len(text.encode())
    if size > MAX_BYTES:
        raise InvalidRequestError(None, f"a text to tokenize may have at most {MAX_BYTES} bytes")
    if size > MAX_TOKENS:  # a token has at least a byte
        _check_count(core, text)
    ids: list[int] = _encoding(core, text, add_special_tokens).ids
    return ids


def _check_count(core: Any, text: str) -> None:
    """Pieces serve only for counting, since a cut can change the tokens around it."""
    count = 0
    for start in range(0, len(text), _PIECE):
        count += len(_encoding(core, text[start : start + _PIECE], add_special_tokens=False))
        if count > MAX_TOKENS:
            raise InvalidRequestError(None, f"a text to tokenize may have at most {MAX_TOKENS} tokens")


def _encoding(core: Any, text: str, add_special_tokens: bool) -> Any:
    check_wanted()
    # Only the batch call releases the GIL.
    return core.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0]
