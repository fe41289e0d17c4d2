"""A checksum of every byte of a model's weight files, which is the same for every copy of them."""

import hashlib
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from octavo_runtime.errors import StartupError

_PIECE_BYTES = 64 << 20  # of one task. Replicas agree only if this is the same.
_READ_BYTES = 256 << 10  # which stay in a core's cache until they are summed
_MOST_THREADS = 8  # more would outrun any disk


class Checksum:
    """It is taken on threads while the model loads, so that both find the files in the page cache."""

    def __init__(self, paths: Sequence[Path], threads: int) -> None:
        self._sizes = [path.stat().st_size for path in paths]
        pool = ThreadPoolExecutor(min(threads, _MOST_THREADS), thread_name_prefix="checksum")
        self._pieces = [
            pool.submit(_crc_of_piece, path, start)
            for path, size in zip(paths, self._sizes, strict=True)
            for start in range(0, size, _PIECE_BYTES)
        ]
        pool.shutdown(wait=False)

    def wait(self) -> bytes:
        crcs = [piece.result() for piece in self._pieces]
        return hashlib.sha256(repr([self._sizes, crcs]).encode()).digest()


def _crc_of_piece(path: Path, start: int) -> int:
    """CRC-32 is several times as fast as a cryptographic hash, and whoever could forge one can replace the model."""
    crc = 0
    buffer = memoryview(bytearray(_READ_BYTES))
    try:
        with path.open("rb") as file:
            file.seek(start)
            for _ in range(_PIECE_BYTES // _READ_BYTES):
                crc = zlib.crc32(buffer[: file.readinto(buffer)], crc)
    except OSError as error:
        raise StartupError(f"cannot read {path.name}: {error.strerror}") from None
    return crc
