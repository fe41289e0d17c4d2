"""A rank's share of a machine's memory, which stays its own when it is restarted."""

import contextlib
from pathlib import Path
from typing import Literal

from octavo_runtime.resources import available_memory
from octavo_worker.parallel.shard import Shard


class MemoryShare:
    """By the time of a restart the other replicas have filled their pools, and what is free is this rank's alone.

    Dividing that again would shrink its pool, or refuse it. So each figure is measured once and kept in `folder`.
    """

    def __init__(self, machine: Shard, folder: Path | None) -> None:
        self._machine = machine
        self._folder = folder

    def bytes_for(self, purpose: Literal["weights", "pool"]) -> int:
        if self._folder is None:
            return self._measure()
        note = self._folder / f"memory-for-{purpose}-{self._machine.rank}"
        with contextlib.suppress(OSError, ValueError):
            return int(note.read_text())
        share = self._measure()
        with contextlib.suppress(OSError):
            note.write_text(str(share))
        return share

    def _measure(self) -> int:
        return available_memory() // self._machine.size
