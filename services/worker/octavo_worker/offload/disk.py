"""The disk tier of one rank: a file for each block, named by its key. It is a cache, so any fault is only a miss.

Format 1: `octavo-kv-LANE/RANK/IDENTITY/KEY`, in hexadecimal. A file holds the SHA-256 of the identity, the key and the
block's bytes, and then those bytes. The identity covers the format's number and all that decides the bytes.
Replicas may share the folder: each locks a numbered part of it, its lane.
"""

import contextlib
import copy
import fcntl
import hashlib
import itertools
import logging
import os
import shutil
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from octavo_runtime.errors import StartupError

log = logging.getLogger(__name__)

FORMAT = 1
DIGEST_BYTES = hashlib.sha256().digest_size
_SECONDS_BETWEEN_COMPLAINTS = 60
_SECONDS_BETWEEN_LOOKS = 600  # at the idle lanes


def claim_lane(folder: Path) -> int:
    """The first lane that no running worker has. It is ours until this process ends, and then a successor's."""
    try:
        for lane in itertools.count():
            (folder / f"octavo-kv-{lane}").mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = os.open(folder / f"octavo-kv-{lane}/lock", os.O_CREAT | os.O_RDWR, 0o600)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                os.close(lock)
    except OSError as error:
        raise StartupError(f"--kv-offloading-dir: cannot write to {folder}: {error.strerror}") from None
    return lane


def remove_higher_ranks(folder: Path, lane: int, num_ranks: int) -> None:
    """Left by a replica that had more."""
    for path in (folder / f"octavo-kv-{lane}").iterdir():
        if path.name.isdecimal() and int(path.name) >= num_ranks:
            shutil.rmtree(path, ignore_errors=True)


class _IdleLanes:
    """Those that no worker holds. Their files wait for a successor, but only while a replica has room to spare."""

    def __init__(self, folder: Path, ours: int) -> None:
        self._folder = folder
        self._ours = folder / f"octavo-kv-{ours}"
        self._bytes = 0
        self._next_look = 0.0  # by time.monotonic

    def fit_in(self, room: int) -> None:
        """Empty them if they hold more than `room` bytes."""
        if time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
            lanes = list(self._each_locked())  # measured unlocked, so that a successor can take one meanwhile
            self._bytes = sum(map(_size_of, lanes))
        if self._bytes > max(room, 0):
            self._bytes = 0
            for lane in self._each_locked():
                for rank in lane.glob("[0-9]*"):  # the lock stays, since another worker may have it open
                    shutil.rmtree(rank, ignore_errors=True)

    def _each_locked(self) -> Iterator[Path]:
        """Each is ours until the next is asked for."""
        for lane in self._folder.glob("octavo-kv-*"):
            if lane != self._ours:
                with contextlib.suppress(OSError), (lane / "lock").open("r+b") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    yield lane


def _size_of(lane: Path) -> int:
    size = 0
    with contextlib.suppress(OSError):  # a successor may be deleting files
        for path in lane.glob("*/*/*"):
            size += path.stat().st_size
    return size


class DiskTier:
    def __init__(
        self,
        folder: Path,
        lane: int,
        rank: int,
        identity: str,
        max_blocks: int,
        block_bytes: int,
        weights_hash: str = "",
    ) -> None:
        """`identity` is all that decides a block's bytes besides the weights."""
        self._facts = f"{FORMAT} {identity}"
        self._rank_folder = folder / f"octavo-kv-{lane}" / str(rank)
        self._begin(weights_hash)
        self._max_blocks = max_blocks
        self._block_bytes = block_bytes
        self._idle_lanes = _IdleLanes(folder, ours=lane) if rank == 0 else None
        self._next_complaint = 0.0  # by time.monotonic
        self._lock = threading.Lock()
        try:
            self._open()
        except OSError as error:
            raise StartupError(f"--kv-offloading-dir: cannot use {error.filename}: {error.strerror}") from None

    def for_weights(self, weights_hash: str) -> Self:
        """An empty tier in this one's lane. Making it does not touch the disk."""
        successor = copy.copy(self)
        successor._begin(weights_hash)
        return successor

    def remove(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def keys(self) -> list[bytes]:
        with self._lock:
            return list(self._keys)

    def write(self, key: bytes, data: bytes) -> bool:
        """One thread writes. A file that is there already only becomes the newest."""
        path = self._folder / key.hex()
        try:
            if key in self._keys and path.exists():
                path.touch()
            else:
                self._trim(self._max_blocks - 1)
                self._make_room_in_the_folder()
                self._make_folder()  # someone may have cleared the cache
                with path.open("wb") as file:
                    file.write(self._digest(key, data))
                    file.write(data)
        except OSError as error:
            self._drop(key)
            self._complain(
                f"cannot write to {self._folder.parents[2]} ({error.strerror}), so blocks are not kept there"
            )
            return False
        with self._lock:
            self._keys[key] = None
            self._keys.move_to_end(key)
        return True

    def read(self, key: bytes) -> bytearray | None:
        data = bytearray(self._block_bytes)
        try:
            with (self._folder / key.hex()).open("rb") as file:
                digest = file.read(DIGEST_BYTES)
                is_whole = file.readinto(data) == len(data)
        except OSError:
            is_whole = False
        if is_whole and digest == self._digest(key, data):
            return data
        if key in self._keys:  # or a trim removed it before the engine could know
            self._drop(key)
            self._complain(
                f"a file in {self._folder.parents[2]} is missing or damaged, so its tokens are computed again"
            )
        return None

    def _begin(self, weights_hash: str) -> None:
        self.weights_hash = weights_hash
        self._identity = hashlib.sha256(f"{self._facts} {weights_hash}".encode()).digest()
        self._folder = self._rank_folder / self._identity.hex()
        self._keys: OrderedDict[bytes, None] = OrderedDict()  # least recently written first

    def _open(self) -> None:
        self._make_folder()
        for other in self._rank_folder.iterdir():  # left by another model, release or setting
            if other != self._folder:
                shutil.rmtree(other, ignore_errors=True)
        for path in sorted(self._folder.iterdir(), key=lambda path: path.lstat().st_mtime_ns):
            with contextlib.suppress(ValueError):  # not a file of ours
                self._keys[bytes.fromhex(path.name)] = None
        self._trim(self._max_blocks)

    def _make_folder(self) -> None:
        self._folder.parents[1].mkdir(mode=0o700, parents=True, exist_ok=True)  # keys and values reveal their prompts
        self._folder.mkdir(parents=True, exist_ok=True)

    def _make_room_in_the_folder(self) -> None:
        if self._idle_lanes:
            self._idle_lanes.fit_in((self._max_blocks - len(self._keys) - 1) * self._block_bytes)

    def _trim(self, count: int) -> None:
        with self._lock:
            oldest = list(itertools.islice(self._keys, max(len(self._keys) - count, 0)))
        for key in oldest:
            self._drop(key)

    def _drop(self, key: bytes) -> None:
        with self._lock:
            self._keys.pop(key, None)
        with contextlib.suppress(OSError):
            (self._folder / key.hex()).unlink()

    def _digest(self, key: bytes, data: bytes | bytearray) -> bytes:
        digest = hashlib.sha256(self._identity + key)
        digest.update(data)
        return digest.digest()

    def _complain(self, problem: str) -> None:
        if time.monotonic() >= self._next_complaint:
            self._next_complaint = time.monotonic() + _SECONDS_BETWEEN_COMPLAINTS
            log.warning("KV offload: %s", problem)
