"""A worker's health, which follows its progress, and the watchdog that acts on it."""

import faulthandler
import itertools
import time
from collections.abc import Callable
from typing import NoReturn

from octavo_runtime.settings import Service

_TICK_SECONDS = 0.25
_TICKS_BETWEEN_SIGNS = 40
_OPAQUE_STEP_SECONDS = 120  # a GPU shows nothing until a step ends, and a long prompt's step can take many seconds


class Vitals:
    """The serving loop counts its `turns`; other threads read."""

    def __init__(self, settings: Service) -> None:
        self._settings = settings
        self.loaded = False
        self.hung = False
        self.turns = 0
        self._drain_deadline: float | None = None

    @property
    def draining(self) -> bool:
        return self._drain_deadline is not None

    def is_live(self) -> bool:
        return not self.hung

    def is_ready(self) -> bool:
        return self.loaded and not (self.draining or self.hung)

    def drain(self) -> None:
        self._drain_deadline = self._drain_deadline or time.monotonic() + self._settings.drain_seconds

    def watch(self, progress: Callable[[], int | None] | None, end: Callable[[str, int], NoReturn]) -> None:
        """End the worker when its drain runs out of time or, given `progress`, when neither it nor the loop moves.

        Time is counted in ticks, so that a pause of the whole machine is not taken for a hang.
        """
        limit = self._settings.stall_timeout
        if progress and progress() is None:
            limit = max(limit, _OPAQUE_STEP_SECONDS)
        last = None
        still = 0.0
        for tick in itertools.count():
            if tick % _TICKS_BETWEEN_SIGNS == 0:  # native code that hangs with the GIL would stop this thread too
                faulthandler.dump_traceback_later(max(limit, _OPAQUE_STEP_SECONDS), exit=True)
            time.sleep(_TICK_SECONDS)
            if self._drain_deadline and time.monotonic() > self._drain_deadline:
                end("the worker was told to stop", 0)
            if progress:
                now = self.turns, progress()
                still = still + _TICK_SECONDS if now == last else 0
                last = now
                if still >= limit:
                    self.hung = True
                    end(f"a step made no progress for {limit:g} s", 1)
