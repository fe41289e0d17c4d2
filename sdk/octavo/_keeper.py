"""Keeps one child process running: it is restarted when it ends, and killed when it hangs."""

import contextlib
import logging
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from octavo_runtime.process import RESTART_VARIABLE, Children
from octavo_runtime.status import probe

log = logging.getLogger(__name__)

MAX_RESTARTS = 10  # in a row that never became ready; a child that did may have been crashed by a request
_HEALTHY_SECONDS = 10  # of being ready, after which the backoff starts afresh
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.1, 10.0
_POLL_SECONDS = 0.1
_LOADING_PATIENCE = 120  # seconds; loading libraries can keep a process from answering


@dataclass(eq=False)
class Keeper:
    children: Children
    name: str
    command: Sequence[str]
    environment: Mapping[str, str] = field(repr=False)  # it holds secrets
    status_path: str
    stall_timeout: float

    def __post_init__(self) -> None:
        self.was_ready = False
        self.gave_up_because: str | None = None
        self._stopping = threading.Event()
        self._starting = threading.Lock()
        self._process = self._start()
        threading.Thread(target=self._keep, name=f"keep {self.name}", daemon=True).start()

    def terminate(self) -> None:
        with self._starting:
            self._stopping.set()
            self._process.terminate()

    def wait(self, seconds: float) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        return self._process.returncode is not None

    def _start(self) -> "subprocess.Popen[bytes]":
        restart = {RESTART_VARIABLE: "1"} if self.was_ready else {}
        return self.children.start(self.name, self.command, {**self.environment, **restart})

    def _keep(self) -> None:
        failures = 0
        failed_starts = 0
        while (ready_seconds := self._watch()) is not None:
            reason = self.children.ending(self.name)
            status = self._process.returncode
            failures = (0 if ready_seconds >= _HEALTHY_SECONDS else failures) + bool(status)
            has_started = self.children.has_been_ready(self.name)
            failed_starts = 0 if has_started else failed_starts + bool(status)
            if not self.was_ready and status > 0:  # it refused to start, and would again
                self.gave_up_because = reason
                return
            if failed_starts > MAX_RESTARTS:
                self.gave_up_because = f"{reason}; giving up after {MAX_RESTARTS} restarts"
                log.error("%s", self.gave_up_because)
                return
            log.warning("%s; restarting it", reason)
            self._stopping.wait(min(_FIRST_BACKOFF * 2 ** min(failures - 1, MAX_RESTARTS), _LONGEST_BACKOFF))
            with self._starting:
                try:
                    self._process = self._process if self._stopping.is_set() else self._start()
                except OSError as error:
                    self.gave_up_because = f"cannot restart the {self.name} process: {error}"
                    return

    def _watch(self) -> float | None:
        """Wait for the process to end, and return how long it had been ready. None if we ended it."""
        interval = self.stall_timeout / 4
        ready_since = None
        next_probe = silence = 0.0
        while not self._stopping.wait(_POLL_SECONDS):
            now = time.monotonic()
            has_ended = self._process.poll() is not None  # asked first, so that no report comes after the look for one
            if ready_since is None and self.children.has_been_ready(self.name):
                ready_since = now
                self.was_ready = True
                silence = 0
            if has_ended:
                return now - (ready_since or now)
            if now >= next_probe:
                next_probe = now + interval
                silence = 0 if probe(self.status_path, "/livez", interval) else silence + interval
                if silence > max(self.stall_timeout, 0 if ready_since else _LOADING_PATIENCE):
                    log.warning("the %s process has hung; killing it", self.name)
                    self._process.kill()
        return None
