"""Carries out commands on a thread, alike on every rank. One that fails on any rank changes nothing on all."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, get_args

import torch
from msgspec.structs import replace
from torch import Tensor

from octavo_proto.steps import (
    AdapterSource,
    CheckAdapter,
    Command,
    Done,
    DropWeights,
    MemoryTag,
    Sleep,
    StageWeights,
    SwapWeights,
    WakeUp,
    WorkerInfo,
)
from octavo_runtime.errors import StartupError, first_line
from octavo_runtime.resources import available_memory
from octavo_worker.commands.staging import Origin, Stager
from octavo_worker.kernels.memory import Region
from octavo_worker.parallel.collectives import Agreement
from octavo_worker.step.runner import Runner

log = logging.getLogger(__name__)

_EXCLUSIVE = (SwapWeights, Sleep, WakeUp)


class _RefusedError(Exception):
    """Every rank raises it at the same point, with the same message."""


class _Version(NamedTuple):
    origin: Origin
    weights_hash: str
    tensors: dict[str, Tensor]  # in host memory


def is_exclusive(command: Command) -> bool:
    """Nothing else may use the runner until it is done."""
    return isinstance(command.action, _EXCLUSIVE)


@dataclass
class Executor:
    runner: Runner
    info: WorkerInfo
    origin: Origin  # of the weights in use
    stager: Stager
    regions: dict[MemoryTag, Sequence[Region]]
    can_sleep: bool
    check_adapter: Callable[[AdapterSource], object] | None
    ranks_here: int  # that share this node's memory

    _staged: _Version | None = field(default=None, init=False)
    # While the weights are asleep: those that were swapped in meanwhile, or whether they must be read again.
    _unwritten: dict[str, Tensor] = field(default_factory=dict, init=False)
    _are_dropped: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        self._device = self.runner.context.kernels.device
        self._agreement = Agreement(thread="commands")
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="commands")

    def submit(self, command: Command) -> Future[Done]:
        """Every rank must submit the same commands in the same order, and pass each exclusive one's result to `end`."""
        return self._thread.submit(self._run, command)

    def end(self, done: Done) -> Done:
        """On the steps' thread. The result is the answer for the engine."""
        if done.worker is None:
            return done
        self.runner.reset()
        for part in self.runner.parts:
            part.note_weights(done.worker.weights_hash)
        return replace(done, worker=self.describe())

    def attach(self) -> None:
        """A new engine knows of no request, and of no staged weights."""
        self.runner.reset()
        self.submit(Command(id=0, action=DropWeights()))

    def describe(self) -> WorkerInfo:
        return self.runner.describe(self.info)

    def _run(self, command: Command) -> Done:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        done = Done(command.id)
        start = time.monotonic()
        try:
            match command.action:
                case CheckAdapter(adapter):
                    self._check(adapter)
                case StageWeights(source, revision):
                    self._staged = self._read(lambda: self.stager.origin(source, revision))
                    done.weights_hash = self._staged.weights_hash
                case DropWeights():
                    self._staged = None
                case SwapWeights():
                    self._swap()
                case Sleep(level):
                    self._sleep(keeps_weights=level == 1)
                case WakeUp(tags):
                    self._wake([tag for tag in self.info.asleep if tag in tags])
        except _RefusedError as refusal:
            return Done(command.id, error=str(refusal))
        if is_exclusive(command):
            self._wait_for_the_device()
            self._agreement.highest([0])  # rank 0 answers only once all ranks are ready for steps
            done.worker = self.info
        if self._agreement.rank == 0 and not isinstance(command.action, CheckAdapter | DropWeights):
            log.info("%s took %.2f s", command.action, time.monotonic() - start)
        return done

    def _check(self, adapter: AdapterSource) -> None:
        if not self.check_adapter:
            raise _RefusedError("the worker takes no adapters: start it with --enable-lora")
        with self._on_all_ranks():
            self.check_adapter(adapter)

    def _read(self, find: Callable[[], Origin]) -> _Version:
        with self._on_all_ranks():
            origin = find()
            self._check_host_memory(sum(tensor.nbytes for tensor in self.stager.inventory.tensors.values()))
        with self._on_all_ranks():
            tensors, checksum = self.stager.read(origin)
        with self._on_all_ranks():
            weights_hash = origin.agreed_hash(checksum, self._agreement, self.stager.settings.node_rank)
        return _Version(origin, weights_hash, tensors)

    def _swap(self) -> None:
        staged, self._staged = self._staged, None
        if staged is None:
            raise _RefusedError("no weights are staged")
        self.origin = staged.origin
        self.info = replace(self.info, weights_hash=staged.weights_hash)
        if "weights" in self.info.asleep:
            self._release("weights", keep=False)
            self._unwritten |= staged.tensors
            self._are_dropped = False
        else:
            self._write(staged.tensors)

    def _sleep(self, keeps_weights: bool) -> None:
        if not self.can_sleep:
            raise _RefusedError("a GPU's memory can be given back only if the worker starts with --enable-sleep-mode")
        if keeps_weights and self._device.type != "cpu" and "weights" not in self.info.asleep:
            with self._on_all_ranks():
                self._check_host_memory(sum(region.size for region in self.regions["weights"]))
        self._wait_for_the_device()
        self._release("kv_cache", keep=False)
        self._release("weights", keep=keeps_weights)
        if not keeps_weights:
            self._unwritten = {}
            self._are_dropped = True
        self.info = replace(self.info, asleep=list(get_args(MemoryTag)))
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def _wake(self, tags: list[MemoryTag]) -> None:
        tensors = self._unwritten if "weights" in tags else {}
        if "weights" in tags and self._are_dropped:
            _, found_hash, tensors = self._read(lambda: self.origin)
            if found_hash != self.info.weights_hash:
                raise _RefusedError(
                    f"the files of model {self.origin.files.name!r} have changed since they were loaded"
                )
        try:
            with self._on_all_ranks():
                for region in (region for tag in tags for region in self.regions[tag]):
                    region.restore()
        except _RefusedError:
            for tag in tags:
                self._release(tag, keep=tag == "weights" and not tensors)
            raise
        self._write(tensors)
        self._are_dropped &= "weights" not in tags
        self.info = replace(self.info, asleep=[tag for tag in self.info.asleep if tag not in tags])

    def _write(self, tensors: dict[str, Tensor]) -> None:
        """It empties `tensors` as it goes, which frees their memory."""
        self._wait_for_the_device()
        while tensors:
            path, values = tensors.popitem()
            self.stager.inventory.tensors[path].copy_(values)

    def _release(self, tag: MemoryTag, keep: bool) -> None:
        for region in self.regions[tag]:
            region.release(keep)

    def _wait_for_the_device(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def _check_host_memory(self, bytes_on_a_rank: int) -> None:
        needed, free = bytes_on_a_rank * self.ranks_here, available_memory()
        if needed > free:
            raise StartupError(f"the weights need {needed >> 20} MiB of host memory, and {free >> 20} MiB are free")

    @contextmanager
    def _on_all_ranks(self) -> Iterator[None]:
        """If the work fails on any rank, it is refused on all, in the words of the first that failed."""
        problem = ""
        rank = self._agreement.rank
        try:
            yield
        except Exception as error:  # the other ranks wait for an answer, whatever happened
            problem = first_line(error) + (f" (on rank {rank})" if rank else "")
            is_expected = isinstance(error, StartupError | OSError | torch.OutOfMemoryError)
            log.warning("refused a command: %s", problem, exc_info=not is_expected)
        if first := self._agreement.first_text(problem):
            raise _RefusedError(first)
