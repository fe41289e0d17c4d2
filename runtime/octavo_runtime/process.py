"""A service's life as a process: its log, how it reports a failed start, and how it ends with its supervisor."""

import contextlib
import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from octavo_runtime.addresses import socket_root

# Set by a supervisor for its children, to its private folder. It also holds their standard input open.
SUPERVISOR_VARIABLE = "_OCTAVO_SUPERVISOR"
# "1/4" tells a worker that it is the second of four on this machine.
REPLICA_VARIABLE = "_OCTAVO_REPLICA"


def configure_logging(role: str, level: str) -> None:
    logging.basicConfig(format=f"%(asctime)s %(levelname)s [{role}] %(message)s", level=logging.WARNING)
    for package in ("octavo", "octavo_api", "octavo_engine", "octavo_runtime", "octavo_worker"):
        logging.getLogger(package).setLevel(level.upper())


def _error_file(folder: Path, pid: int) -> Path:
    return folder / f"{pid}.error"


def report_failure(message: str) -> None:
    """Several services can fail for one cause, so a supervisor collects their reasons and shows one."""
    if folder := os.environ.get(SUPERVISOR_VARIABLE):
        with contextlib.suppress(OSError):  # the supervisor has gone, and its folder with it
            _error_file(Path(folder), os.getpid()).write_text(message)
    else:
        print(f"octavo: error: {message}", file=sys.stderr)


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
        self._owner = os.getpid()
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, name: str, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._processes[name] = subprocess.Popen(
            command,
            env={**environment, SUPERVISOR_VARIABLE: str(self.folder)},
            stdin=subprocess.PIPE,  # its closing tells the child that we have gone
            process_group=0,  # Ctrl-C is ours to handle, and in a notebook must not end the model
        )

    def failure(self) -> str | None:
        """Why a child has ended, if one has. Those started last speak first."""
        for name, child in reversed(self._processes.items()):
            if (status := child.poll()) is not None:
                reason = _error_file(self.folder, child.pid)
                ending = (
                    f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
                )
                return reason.read_text() if reason.exists() else f"the {name} process {ending}"
        return None

    def stop(self, seconds: float) -> None:
        """Stop the children one by one, in the order in which they started."""
        if os.getpid() != self._owner:  # a fork of the user's program is exiting
            return
        deadline = time.monotonic() + seconds
        for child in self._processes.values():
            child.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(max(deadline - time.monotonic(), 0.1))
        self.kill()

    def kill(self) -> None:
        for child in self._processes.values():
            child.kill()
        for child in self._processes.values():
            child.wait()
            if child.stdin:
                child.stdin.close()
        shutil.rmtree(self.folder, ignore_errors=True)
