"""`octavo` commands as processes of either tree.

Importing torch, Numba and transformers takes longer than all else that a tiny model's services do. So a command is
forked from a server that has those libraries and nothing of Octavo's, and then runs as `python -m octavo` would.
"""

import multiprocessing
import os
import runpy
import socket
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from checks.compat.trees import HERE, PATIENCE, Tree

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["checks.compat.preload", __name__])
_LOCK = threading.Lock()
_GIVEN_PORTS: set[int] = set()


def free_port() -> int:
    """Never the same twice, since the process that got it before may not have bound it yet."""
    while True:
        with _LOCK, socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
            if port not in _GIVEN_PORTS:
                _GIVEN_PORTS.add(port)
                return port


def wait_until(condition: Callable[[], object], seconds: float = PATIENCE) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.05)


def _become_octavo(arguments: list[str], environment: dict[str, str], log: Path) -> None:
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    assert not [name for name in sys.modules if name.startswith("octavo")], "the fork server has imported Octavo"
    for name in [name for name in os.environ if name.startswith("OCTAVO_")]:
        del os.environ[name]
    os.environ.update(environment)
    sys.path[:0] = environment["PYTHONPATH"].split(os.pathsep)
    runpy.run_path(str(HERE / "hook" / "sitecustomize.py"))
    sys.argv = ["octavo", *arguments]
    runpy.run_module("octavo", run_name="__main__", alter_sys=True)


class Command:
    def __init__(self, tree: Tree, arguments: list[object], log: Path, **variables: str) -> None:
        self.name = f"the {tree.name} {arguments[0]}"
        self._log = log
        self._process = _FORKS.Process(
            target=_become_octavo,
            kwargs={"arguments": list(map(str, arguments)), "environment": tree.environment(**variables), "log": log},
            daemon=True,
        )
        with _LOCK:  # multiprocessing polls every child as it starts one, and is not safe among threads
            self._process.start()
        self.pid = self._process.pid

    def log(self) -> str:
        return self._log.read_text() if self._log.exists() else ""

    def is_running(self) -> bool:
        with _LOCK:
            return self._process.is_alive()

    def kill(self) -> None:
        if self.is_running():
            self._process.kill()
        wait_until(lambda: not self.is_running())
