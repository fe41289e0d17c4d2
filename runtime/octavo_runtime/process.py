"""A service's life as a process: how it reports a failure, and how it ends with its supervisor."""

import contextlib
import gc
import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path

from octavo_runtime.addresses import socket_root
from octavo_runtime.logs import logs_json, printable

# Set by a supervisor for its children, to its private folder. It also holds their standard input open.
SUPERVISOR_VARIABLE = "_OCTAVO_SUPERVISOR"
# "1/4" tells a worker that it is the second of four on this machine.
REPLICA_VARIABLE = "_OCTAVO_REPLICA"
RESTART_VARIABLE = "_OCTAVO_RESTART"  # set for a child whose predecessor was ready
# A file that also gets a failure's one line, such as a pod's /dev/termination-log.
_TERMINATION_LOG_VARIABLE = "OCTAVO_TERMINATION_LOG"


def _error_file(folder: Path, pid: int) -> Path:
    return folder / f"{pid}.error"


def _ready_file(folder: Path, pid: int) -> Path:
    return folder / f"{pid}.ready"


def report_ready() -> None:
    """Call it before taking a request. Polls of /readyz could miss a child that its first request crashes."""
    if folder := os.environ.get(SUPERVISOR_VARIABLE):
        with contextlib.suppress(OSError):  # the supervisor has gone, and its folder with it
            _ready_file(Path(folder), os.getpid()).touch()


def report_failure(message: str) -> None:
    """Several services can fail for one cause, so a supervisor collects their reasons and shows one."""
    if folder := os.environ.get(SUPERVISOR_VARIABLE):
        with contextlib.suppress(OSError):  # the supervisor has gone, and its folder with it
            _error_file(Path(folder), os.getpid()).write_text(message)
    else:
        if logs_json():
            logging.getLogger(__name__).error("%s", message)
        else:
            print(f"octavo: error: {printable(message)}", file=sys.stderr)
        if path := os.environ.get(_TERMINATION_LOG_VARIABLE):
            with contextlib.suppress(OSError):
                Path(path).write_text(message)


def settle_memory() -> None:
    """For a service that has loaded: by default the collector would walk every open request every few steps."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


def end_with_supervisor() -> None:
    """Exit when the supervisor does. The kernel closes its end of the pipe even after SIGKILL."""
    folder = os.environ.get(SUPERVISOR_VARIABLE)
    if not folder:
        return

    def watch() -> None:
        while os.read(0, 1):
            pass
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)

    threading.Thread(target=watch, name="lifeline", daemon=True).start()


class Children:
    """Child processes that end when this one does, with a private folder for their sockets and last words."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="octavo-", dir=socket_root()))
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        _FAMILIES.add(self)

    def start(self, name: str, command: Sequence[str], environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
        """Takes the place of an earlier child of that name, which must have ended."""
        if earlier := self._processes.get(name):
            for file in (_ready_file, _error_file):  # a later child may get the same process id
                file(self.folder, earlier.pid).unlink(missing_ok=True)
            if earlier.stdin:
                earlier.stdin.close()
        self._processes[name] = child = subprocess.Popen(
            command,
            env={**environment, SUPERVISOR_VARIABLE: str(self.folder)},
            stdin=subprocess.PIPE,  # its closing tells the child that we have gone
            bufsize=0,
            process_group=0,  # Ctrl-C is ours to handle, and in a notebook must not end the model
        )
        return child

    def has_been_ready(self, name: str) -> bool:
        return _ready_file(self.folder, self._processes[name].pid).exists()

    def ending(self, name: str) -> str | None:
        """Why a child has ended, if it has."""
        child = self._processes[name]
        if (status := child.poll()) is None:
            return None
        if (last_words := _error_file(self.folder, child.pid)).exists():
            return last_words.read_text()
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        return f"the {name} process {how}"

    def failure(self) -> str | None:
        return next(filter(None, map(self.ending, list(self._processes))), None)

    def kill(self) -> None:
        for child in self._processes.values():
            child.kill()
        for child in self._processes.values():
            child.wait()
        self.let_go()
        shutil.rmtree(self.folder, ignore_errors=True)

    def let_go(self) -> None:
        for child in self._processes.values():
            if child.stdin:
                child.stdin.close()


_FAMILIES: weakref.WeakSet[Children] = weakref.WeakSet()


def _let_go_after_fork() -> None:
    """A fork of the user's program must not keep the children alive."""
    for children in _FAMILIES:
        children.let_go()


os.register_at_fork(after_in_child=_let_go_after_fork)
