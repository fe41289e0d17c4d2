"""Lanes that no worker holds. Their files wait for a successor, but only while a running replica has room to spare."""

import contextlib
import fcntl
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

_SECONDS_BETWEEN_LOOKS = 600


class IdleLanes:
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
