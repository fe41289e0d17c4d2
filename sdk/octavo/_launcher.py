"""Runs services as child processes on this machine, linked by sockets in a private folder."""

import logging
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

from pydantic_core import to_json

from octavo import _flags
from octavo._keeper import Keeper
from octavo._settings import LocalSettings, ServeSettings
from octavo_api.catalog import check_names
from octavo_api.settings import ApiSettings, ModelSettings
from octavo_engine.settings import EngineSettings
from octavo_runtime import memory_ledger
from octavo_runtime.errors import StartupError
from octavo_runtime.logs import MODEL_VARIABLE
from octavo_runtime.process import REPLICA_VARIABLE, Children
from octavo_runtime.settings import Settings
from octavo_worker.settings import WorkerSettings

log = logging.getLogger(__name__)

ROLES: dict[str, type[Settings]] = {"api": ApiSettings, "engine": EngineSettings, "worker": WorkerSettings}

_EXIT_SECONDS = 0.5


class _Replicas(NamedTuple):
    """Those of one model."""

    settings: LocalSettings
    engine_addresses: list[str]
    engines: list[Keeper]
    workers: list[Keeper]

    def failure(self) -> str | None:
        """A child never started, or every replica was given up."""
        for keeper in (*self.workers, *self.engines):
            if keeper.gave_up_because and not keeper.was_ready:
                return keeper.gave_up_because
        replicas = zip(self.workers, self.engines or self.workers, strict=True)
        reasons = [worker.gave_up_because or engine.gave_up_because for worker, engine in replicas]
        return reasons[0] if all(reasons) else None


class Launcher:
    def __init__(self, settings: LocalSettings, models: Sequence[LocalSettings] = ()) -> None:
        """Starts the replicas of each of `models`, or else of the model that `settings` has."""
        self._settings = settings
        self._children = Children()
        self._replica_numbers = count()
        self._models = [
            self._start_replicas(model, self._variables(place, models))
            for place, model in enumerate(models or [settings])
        ]
        self.engine_addresses = self._models[0].engine_addresses
        self._apis: list[Keeper] = []
        self._aliases: Mapping[str, Any] = {}
        self._failures: dict[str, str] = {}  # by model
        self._models_file = self._children.folder / "models.json"

    def start_gateway(self, aliases: Mapping[str, Any]) -> None:
        self._aliases = aliases
        self._write_models_file()
        links = {"model": None, "models_file": str(self._models_file), "engine_metrics": True}
        self._apis.append(self._keep("api", "api", 0, self._settings, variables={}, **links))

    def failure(self) -> str | None:
        """Why there is no going on: the gateway or every model was given up. The others outlive a model that is."""
        reasons = [model.failure() for model in self._models]
        if all(reasons):
            return "; ".join(dict.fromkeys(map(str, reasons)))
        for place, reason in enumerate(reasons):
            if reason and self._models[place].settings.names[0] not in self._failures:
                self._give_up(place, reason)
        return next((keeper.gave_up_because for keeper in self._apis), None)

    def stop(self, hurry: Callable[[], bool] = bool) -> None:
        """The gateway goes first, since it needs the others to finish its streams."""
        deadline = time.monotonic() + self._settings.shutdown_timeout - _EXIT_SECONDS
        engines = [keeper for model in self._models for keeper in model.engines]
        workers = [keeper for model in self._models for keeper in model.workers]
        for keepers in (self._apis, engines, workers):
            for keeper in keepers:
                keeper.terminate()
            while not all(keeper.wait(0.05) for keeper in keepers) and time.monotonic() < deadline and not hurry():
                pass
            if keepers is self._apis:
                for keeper in keepers:  # a second signal has it tell its clients at once
                    keeper.terminate()
                    keeper.wait(_EXIT_SECONDS if hurry() else 0)
        self._children.kill()

    def _give_up(self, place: int, reason: str) -> None:
        model = self._models[place]
        name = model.settings.names[0]
        log.error("the model %r cannot be served: %s", name, reason)
        self._failures[name] = reason
        self._write_models_file()
        memory_ledger.waive(self._children.folder, place)
        for keeper in (*model.engines, *model.workers):
            keeper.terminate()
        for keeper in (*model.engines, *model.workers):
            keeper.wait(2 * _EXIT_SECONDS)  # so that it leaves no zombie

    def _write_models_file(self) -> None:
        """An entry has what differs from the gateway's own flags."""
        shared = dict(self._settings) | {"model": None}
        entries = []
        for model in self._models:
            own = {name: value for name, value in model.settings if value != shared[name]}
            entry = {name: value for name, value in own.items() if name in ModelSettings.model_fields}
            entries.append(entry | {"engine_address": model.engine_addresses})
        draft = self._models_file.with_suffix(".new")
        draft.write_bytes(to_json({"models": entries, "aliases": self._aliases, "failures": self._failures}))
        draft.replace(self._models_file)

    def _variables(self, place: int, models: Sequence[LocalSettings]) -> dict[str, str]:
        """What a model's processes must know of the others."""
        if len(models) < 2:
            return {}
        member = memory_ledger.Member(place, len(models), self._settings.gpu_memory_utilization)
        return {MODEL_VARIABLE: models[place].names[0], memory_ledger.VARIABLE: to_json(member).decode()}

    def _start_replicas(self, settings: LocalSettings, variables: dict[str, str]) -> _Replicas:
        replicas = _Replicas(settings, engine_addresses=[], engines=[], workers=[])
        for index in range(settings.data_parallel_size):
            number = next(self._replica_numbers)
            suffix = f" {number}" if variables or settings.data_parallel_size > 1 else ""
            own = variables | {REPLICA_VARIABLE: f"{index}/{settings.data_parallel_size}"}
            links = {f"{role}_address": self._address(role, number) for role in ("engine", "worker")}
            replicas.engine_addresses.append(links["engine_address"])
            replicas.workers.append(self._keep("worker", f"worker{suffix}", number, settings, own, **links))
            if settings.node_rank == 0:
                replicas.engines.append(self._keep("engine", f"engine{suffix}", number, settings, own, **links))
        return replicas

    def _address(self, name: str, number: int) -> str:
        return f"unix:{self._children.folder}/{name}{number}"

    def _keep(
        self, role: str, name: str, number: int, settings: LocalSettings, variables: dict[str, str], **links: Any
    ) -> Keeper:
        status = self._address(f"{role[0]}s", number)
        values = {name: getattr(settings, name) for name in settings.model_fields_set} | links
        arguments, secrets = _flags.to_arguments(values | {"status_address": status}, ROLES[role])
        environment = _flags.child_environment(ROLES[role], family=ROLES.values()) | secrets | variables
        command = [sys.executable, "-P", "-m", "octavo", role, *arguments]  # -P: the working folder shadows no module
        return Keeper(self._children, name, command, environment, status.removeprefix("unix:"), settings.stall_timeout)


def models_of(settings: ServeSettings) -> list[LocalSettings]:
    models = _flags.each_model(LocalSettings, settings, settings.models)
    check_names(models, settings.aliases)
    if len(models) > 1 and any(model.nnodes > 1 for model in models):
        raise StartupError("several models need --nnodes 1: run the services apart for more")
    return models


def run(settings: ServeSettings) -> None:
    """`octavo serve`: all three services, until a signal comes or they are given up."""
    models = models_of(settings)
    signals: list[int] = []
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signum != signal.SIGHUP or signal.getsignal(signum) != signal.SIG_IGN:  # nohup still works
            signal.signal(signum, lambda number, _: signals.append(number))
    launcher = Launcher(settings, models)
    failure = None
    try:
        if models[0].node_rank == 0:
            launcher.start_gateway(settings.aliases)
        while not signals:
            if failure := launcher.failure():
                raise StartupError(failure)
            time.sleep(0.1)
    finally:
        launcher.stop(hurry=lambda: bool(failure) or signals.count(signal.SIGINT) > 1)
