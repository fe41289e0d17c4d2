"""Runs services as child processes on this machine, linked by sockets in a private folder."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from octavo import _flags
from octavo._settings import LocalSettings
from octavo_api.settings import ApiSettings
from octavo_engine.settings import EngineSettings
from octavo_runtime.addresses import socket_root
from octavo_runtime.process import SUPERVISOR_VARIABLE, error_file
from octavo_runtime.settings import Settings
from octavo_worker.settings import WorkerSettings

ROLES: dict[str, type[Settings]] = {"api": ApiSettings, "engine": EngineSettings, "worker": WorkerSettings}

_STOP_SECONDS = 5


class Launcher:
    def __init__(self, settings: LocalSettings, roles: Sequence[str]) -> None:
        self._owner = os.getpid()
        self._folder = Path(tempfile.mkdtemp(prefix="octavo-", dir=socket_root()))
        self.engine_address = f"unix:{self._folder}/engine"
        links = {"engine_address": self.engine_address, "worker_address": f"unix:{self._folder}/worker"}
        self._settings = settings.model_copy(update=links)
        self._children = {role: self._spawn(role) for role in roles}

    def failure(self) -> str | None:
        """Why a child has ended, if one has. The worker's reason comes first, as it knows the model best."""
        for role, child in reversed(self._children.items()):
            if (status := child.poll()) is not None:
                reason = error_file(self._folder, child.pid)
                ending = (
                    f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
                )
                return reason.read_text() if reason.exists() else f"the {role} process {ending}"
        return None

    def stop(self) -> None:
        """Stop the children in order, so that the gateway can still tell its clients."""
        if os.getpid() != self._owner:  # a fork of the user's program is exiting
            return
        deadline = time.monotonic() + _STOP_SECONDS
        for child in self._children.values():
            child.terminate()
            try:
                child.wait(max(deadline - time.monotonic(), 0.1))
            except subprocess.TimeoutExpired:
                child.kill()
                child.wait()
            if child.stdin:
                child.stdin.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _spawn(self, role: str) -> subprocess.Popen[bytes]:
        arguments, secrets = _flags.to_arguments(self._settings, ROLES[role])
        # Whatever the variables had to say is in the arguments by now.
        known = {_flags.variable(name) for name in ROLES[role].model_fields}
        environment = {name: value for name, value in os.environ.items() if name not in known}
        return subprocess.Popen(
            # -P: a file in the working folder must not shadow a module.
            [sys.executable, "-P", "-m", "octavo", role, *arguments],
            env=environment | secrets | {SUPERVISOR_VARIABLE: str(self._folder)},
            stdin=subprocess.PIPE,  # its closing tells the child that we have gone
            process_group=0,  # Ctrl-C is ours to handle, and in a notebook must not end the model
        )
