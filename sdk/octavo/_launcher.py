"""Runs services as child processes on this machine, linked by sockets in a private folder."""

import signal
import sys
import time
from collections.abc import Callable
from typing import Any

from octavo import _flags
from octavo._keeper import Keeper
from octavo._settings import LocalSettings, ServeSettings
from octavo_api.settings import ApiSettings
from octavo_engine.settings import EngineSettings
from octavo_runtime.errors import StartupError
from octavo_runtime.process import REPLICA_VARIABLE, Children
from octavo_runtime.settings import Settings
from octavo_worker.settings import WorkerSettings

ROLES: dict[str, type[Settings]] = {"api": ApiSettings, "engine": EngineSettings, "worker": WorkerSettings}

_EXIT_SECONDS = 0.5


class Launcher:
    def __init__(self, settings: LocalSettings, with_api: bool) -> None:
        self._settings = settings
        self._children = Children()
        replicas = range(settings.data_parallel_size)
        leads = settings.node_rank == 0
        self.engine_addresses = [self._address("engine", index) for index in replicas]
        self._workers = [
            self._keep("worker", index, worker_address=self._address("worker", index)) for index in replicas
        ]
        self._engines = [
            self._keep("engine", index, engine_address=address, worker_address=self._address("worker", index))
            for index, address in enumerate(self.engine_addresses if leads else ())
        ]
        links = {"engine_address": self.engine_addresses, "engine_metrics": True}
        self._apis = [self._keep("api", 0, **links)] if with_api and leads else []

    def failure(self) -> str | None:
        """Why there is no going on: a child never started, or the gateway or every replica was given up."""
        for keeper in (*self._workers, *self._engines, *self._apis):
            if keeper.gave_up_because and (not keeper.was_ready or keeper in self._apis):
                return keeper.gave_up_because
        replicas = zip(self._workers, self._engines or self._workers, strict=True)
        reasons = [worker.gave_up_because or engine.gave_up_because for worker, engine in replicas]
        return reasons[0] if all(reasons) else None

    def stop(self, hurry: Callable[[], bool] = bool) -> None:
        """The gateway goes first, since it needs the others to finish its streams."""
        deadline = time.monotonic() + self._settings.shutdown_timeout - _EXIT_SECONDS
        for keepers in (self._apis, self._engines, self._workers):
            for keeper in keepers:
                keeper.terminate()
            while not all(keeper.wait(0.05) for keeper in keepers) and time.monotonic() < deadline and not hurry():
                pass
            if keepers is self._apis:
                for keeper in keepers:  # a second signal has it tell its clients at once
                    keeper.terminate()
                    keeper.wait(_EXIT_SECONDS if hurry() else 0)
        self._children.kill()

    def _address(self, name: str, index: int) -> str:
        return f"unix:{self._children.folder}/{name}{index}"

    def _keep(self, role: str, index: int, **links: Any) -> Keeper:
        settings = self._settings
        status = self._address(f"{role[0]}s", index)
        values = {name: getattr(settings, name) for name in settings.model_fields_set} | links
        arguments, secrets = _flags.to_arguments(values | {"status_address": status}, ROLES[role])
        environment = _flags.child_environment(ROLES[role], family=ROLES.values()) | secrets
        environment[REPLICA_VARIABLE] = f"{index}/{settings.data_parallel_size}"
        name = role if role == "api" or settings.data_parallel_size == 1 else f"{role} {index}"
        command = [sys.executable, "-P", "-m", "octavo", role, *arguments]  # -P: the working folder shadows no module
        return Keeper(self._children, name, command, environment, status.removeprefix("unix:"), settings.stall_timeout)


def run(settings: ServeSettings) -> None:
    """`octavo serve`: all three services, until a signal comes or one of them is given up."""
    signals: list[int] = []
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signum != signal.SIGHUP or signal.getsignal(signum) != signal.SIG_IGN:  # nohup still works
            signal.signal(signum, lambda number, _: signals.append(number))
    launcher = Launcher(settings, with_api=True)
    failure = None
    try:
        while not signals:
            if failure := launcher.failure():
                raise StartupError(failure)
            time.sleep(0.1)
    finally:
        launcher.stop(hurry=lambda: bool(failure) or signals.count(signal.SIGINT) > 1)
