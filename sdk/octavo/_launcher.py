"""Runs services as child processes on this machine, linked by sockets in a private folder."""

import os
import sys
from collections.abc import Sequence

from octavo import _flags
from octavo._settings import LocalSettings
from octavo_api.settings import ApiSettings
from octavo_engine.settings import EngineSettings
from octavo_runtime.process import Children
from octavo_runtime.settings import Settings
from octavo_worker.settings import WorkerSettings

ROLES: dict[str, type[Settings]] = {"api": ApiSettings, "engine": EngineSettings, "worker": WorkerSettings}

_STOP_SECONDS = 5


class Launcher:
    def __init__(self, settings: LocalSettings, roles: Sequence[str]) -> None:
        self._children = Children()
        self.engine_address = f"unix:{self._children.folder}/engine"
        links = {"engine_address": self.engine_address, "worker_address": f"unix:{self._children.folder}/worker"}
        self._settings = settings.model_copy(update=links)
        for role in roles:
            self._spawn(role)

    def failure(self) -> str | None:
        return self._children.failure()

    def stop(self) -> None:
        self._children.stop(_STOP_SECONDS)

    def _spawn(self, role: str) -> None:
        arguments, secrets = _flags.to_arguments(self._settings, ROLES[role])
        # Whatever the variables had to say is in the arguments by now.
        known = {_flags.variable(name) for name in ROLES[role].model_fields}
        environment = {name: value for name, value in os.environ.items() if name not in known}
        # -P: a file in the working folder must not shadow a module.
        self._children.start(role, [sys.executable, "-P", "-m", "octavo", role, *arguments], environment | secrets)
