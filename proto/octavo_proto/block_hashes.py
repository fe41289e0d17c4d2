"""How a block of tokens is named, by the engine to find it and by a gateway to route to it."""

from array import array
from collections.abc import Sequence
from hashlib import sha256

from octavo_proto import engine_pb2 as pb

HASH_BYTES = sha256().digest_size

# What changes the keys and values from some position on, though the tokens do not show it: the position and a digest.
Marks = Sequence[tuple[int, bytes]]


def marks_of(request: pb.Request) -> Marks:
    of_adapter = [(0, request.adapter.digest)] if request.HasField("adapter") else []
    return of_adapter + [(image.starts[0], image.digest) for image in request.images]


def extend_hashes(
    hashes: list[bytes], count: int, tokens: Sequence[int], block_size: int, salt: bytes, marks: Marks = ()
) -> None:
    """Append to `hashes` until there is one for each of the first `count` blocks of `tokens`.

    Each covers its block and all before it. They are cryptographic, because a collision would leak another user's text.
    """
    parent = hashes[-1] if hashes else sha256(sha256(salt).digest()).digest()
    unhashed = array("I", tokens[len(hashes) * block_size : count * block_size])
    data = unhashed.tobytes()
    block_bytes = unhashed.itemsize * block_size
    marked: dict[int, bytes] = {}
    for position, digest in marks:
        block, offset = divmod(position, block_size)
        marked[block] = marked.get(block, b"") + offset.to_bytes(4) + digest
    for start in range(0, len(data), block_bytes):
        parent = sha256(parent + data[start : start + block_bytes] + marked.get(len(hashes), b"")).digest()
        hashes.append(parent)


def short_hash(block_hash: bytes) -> int:
    """Enough for routing, where a collision costs only time."""
    return int.from_bytes(block_hash[:8], "little")


def snapshot_hash(block_hash: bytes) -> bytes:
    """What an engine reports if it has the window, or the recurrent state, for a start after this block."""
    return block_hash[::-1]
