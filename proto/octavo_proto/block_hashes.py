"""How a block of tokens is named, by the engine to find it and by a gateway to route to it."""

from array import array
from collections.abc import Sequence
from hashlib import sha256

HASH_BYTES = sha256().digest_size


def extend_hashes(hashes: list[bytes], count: int, tokens: Sequence[int], block_size: int, salt: bytes) -> None:
    """Append to `hashes` until there is one for each of the first `count` blocks of `tokens`.

    Each covers its block and all before it. They are cryptographic, because a collision would leak another user's text.
    """
    parent = hashes[-1] if hashes else sha256(sha256(salt).digest()).digest()
    unhashed = array("I", tokens[len(hashes) * block_size : count * block_size])
    data = unhashed.tobytes()
    block_bytes = unhashed.itemsize * block_size
    for start in range(0, len(data), block_bytes):
        parent = sha256(parent + data[start : start + block_bytes]).digest()
        hashes.append(parent)


def short_hash(block_hash: bytes) -> int:
    """Enough for routing, where a collision costs only time."""
    return int.from_bytes(block_hash[:8], "little")


def fork_hash(block_hash: bytes) -> bytes:
    """What an engine reports if it has the window, or the recurrent state, for a start after this block."""
    return block_hash[::-1]
