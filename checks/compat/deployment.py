"""Gateways, engines and workers, each of either tree, linked as an operator would link them."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from checks.compat.client import Client
from checks.compat.processes import Command, free_port, wait_until
from checks.compat.trees import PATIENCE, Tree

_VARIABLES = {
    "OCTAVO_LINK_SECRET": "shared by both trees",
    "OCTAVO_STALL_TIMEOUT": str(PATIENCE),
    "OCTAVO_HOLD_TIMEOUT": str(PATIENCE),
    "OCTAVO_DEVICE": "cpu",
    "OCTAVO_CPU_THREADS": "1",
    "OCTAVO_NUM_GPU_BLOCKS_OVERRIDE": "512",
    # Prompts take several steps, and share them with other requests' decoding.
    "OCTAVO_MAX_NUM_BATCHED_TOKENS": "96",
    "OCTAVO_MAX_NUM_SEQS": "16",
}


class Replica(NamedTuple):
    engine: Command
    ranks: list[Command]


class Deployment:
    """Its processes end with it."""

    def __init__(self, model: Path) -> None:
        self._model = model
        self._commands: list[Command] = []
        self._folder = tempfile.TemporaryDirectory(prefix="compat-")  # pytest's are too long for a socket's name

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type | None, *_: object) -> None:
        for command in reversed(self._commands):
            command.kill()
            if failure:
                print(f"--- {command.name} logged:\n{command.log()}")
        self._folder.cleanup()

    def start(self, tree: Tree, *arguments: object, **variables: str) -> Command:
        log = Path(self._folder.name) / f"{len(self._commands)}.log"
        command = Command(tree, arguments=list(arguments), log=log, **_VARIABLES | variables)
        self._commands.append(command)
        return command

    def start_replica(
        self,
        engine: Tree,
        worker: Tree,
        index: int = 0,
        ranks: int = 1,
        worker_flags: Sequence[object] = (),
        engine_flags: Sequence[object] = (),
    ) -> Replica:
        link = ["--worker-address", self._address("worker", index)]
        flags = [*link, *worker_flags]
        if ranks > 1:
            # Each rank is a node, since the ranks that a node starts itself would import torch anew.
            flags += ["--tensor-parallel-size", ranks, "--nnodes", ranks, "--master-port", free_port()]
        nodes = [self.start(worker, "worker", self._model, "--node-rank", rank, *flags) for rank in range(ranks)]
        core = self.start(engine, "engine", "--engine-address", self._address("engine", index), *link, *engine_flags)
        return Replica(engine=core, ranks=nodes)

    def start_gateway(self, tree: Tree, replicas: int = 1, flags: Sequence[object] = ()) -> Client:
        """Returns once it can generate."""
        client = Client(free_port())
        engines = [self._address("engine", index) for index in range(replicas)]
        self.start(tree, "api", self._model, "--port", client.port, "--engine-address", *engines, *flags)
        self.wait_until(client.is_healthy)
        return client

    def wait_until(self, condition: Callable[[], object]) -> None:
        """Fails at once if a process ends meanwhile."""

        def holds() -> object:
            for command in self._commands:
                assert command.is_running(), f"{command.name} has ended:\n{command.log()}"
            return condition()

        wait_until(holds)

    def _address(self, role: str, index: int) -> str:
        return f"unix:{self._folder.name}/{role}{index}"
