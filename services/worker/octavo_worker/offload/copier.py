"""Carries out a step's copies. Each rank keeps its share of a block, and all agree on what the disk has done."""

import threading
import time
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from octavo_proto.steps import Copy, Step, WorkerInfo
from octavo_worker.kernels.transfers import Event, upload
from octavo_worker.offload.breaker import Breaker
from octavo_worker.offload.disk import DiskTier
from octavo_worker.parallel.collectives import Agreement, Status
from octavo_worker.step.parts import PendingResult, StepPart, Work

_READ_SECONDS = 5  # after which computing the tokens again is the better bet
# A step that does nothing else waits this long for the disk, or the engine would send step after step.
_IDLE_SECONDS = 0.005
_PIECE_BYTES = 256 << 20
_MOST_ASKED = 64  # of the writes, which end in order, in one step


class _Transfer(NamedTuple):
    copy: Copy
    outcome: Future[object]  # falsy if it failed
    given_up: threading.Event  # its host slot or block is the engine's again
    deadline: float = float("inf")  # by time.monotonic

    def give_up(self) -> None:
        self.given_up.set()
        self.outcome.cancel()

    def status(self, may_wait: bool) -> Status:
        if self.outcome.done():
            return Status.DONE if self.outcome.result() else Status.FAILED
        return Status.RUNNING if may_wait else Status.FAILED

    @property
    def is_late(self) -> bool:
        return not self.outcome.done() and time.monotonic() > self.deadline


def _host_slots(count: int, like: Tensor) -> list[Tensor]:
    """In pieces of just under a power of two, to which torch rounds up whatever it pins."""
    in_a_piece = max(_PIECE_BYTES // like.numel(), 1)
    sizes = [min(in_a_piece, count - first) for first in range(0, count, in_a_piece)]
    pieces = (torch.empty(size, *like.shape, dtype=torch.uint8, pin_memory=like.is_cuda) for size in sizes)
    return [slot for piece in pieces for slot in piece]


class Copier(StepPart):
    def __init__(self, blocks: Tensor, num_slots: int, disk: DiskTier | None) -> None:
        """`blocks` is the pool, as bytes: [blocks, slabs, bytes]."""
        self._disk = disk
        self._blocks = blocks
        self._host_slots = _host_slots(num_slots, like=blocks[0])
        self._agreement = Agreement()
        self._writer = ThreadPoolExecutor(max_workers=1, thread_name_prefix="kv-write")
        self._reader = ThreadPoolExecutor(max_workers=1, thread_name_prefix="kv-read")
        self._writes: dict[int, _Transfer] = {}  # by id
        self._reads: dict[int, _Transfer] = {}
        self._breaker = Breaker()

    def reset(self) -> None:
        for transfers in (self._writes, self._reads):
            while transfers:
                transfers.popitem()[1].give_up()

    def note_weights(self, weights_hash: str) -> None:
        if self._disk and self._disk.weights_hash != weights_hash:
            self._writer.submit(self._disk.remove)  # after any write that is under way
            self._disk = self._disk.for_weights(weights_hash)

    def describe(self, info: WorkerInfo) -> WorkerInfo:
        return replace(info, on_disk=self._disk.keys()) if self._disk else info

    def prepare(self, step: Step, work: Work, pending: PendingResult) -> None:
        pending.result.copied = self.run(step)

    def run(self, step: Step) -> dict[int, bool]:
        """Returns the step's `copied`."""
        for copy in step.copies:
            if copy.kind == "save":
                self._host_slots[copy.slot].copy_(self._blocks[copy.block], non_blocking=True)
            elif copy.kind == "restore":
                self._blocks[copy.block].copy_(self._host_slots[copy.slot], non_blocking=True)
        if not self._disk:
            return {}
        self._start_transfers(step, self._disk)
        asked = [*self._reads.values(), *list(self._writes.values())[:_MOST_ASKED]]
        if not asked:
            return {}
        if not step.counts:
            futures.wait([transfer.outcome for transfer in self._reads.values() or asked], timeout=_IDLE_SECONDS)
        if any(transfer.is_late for transfer in self._reads.values()):
            self._breaker.trip()
        may_wait = self._breaker.allows_calls()
        statuses = self._agreement.highest([transfer.status(may_wait) for transfer in asked])
        return {
            transfer.copy.id: self._end(transfer, succeeded=status == Status.DONE)
            for transfer, status in zip(asked, statuses, strict=True)
            if status != Status.RUNNING
        }

    def _start_transfers(self, step: Step, disk: DiskTier) -> None:
        saved = Event(self._blocks.device) if step.copies else None
        is_usable = self._breaker.allows_calls()
        for copy in step.copies:
            if copy.kind not in ("write", "read"):
                continue
            assert saved
            given_up = threading.Event()
            outcome: Future[object] = Future()
            if not is_usable:
                outcome.set_result(None)
            elif copy.kind == "write":
                outcome = self._writer.submit(self._write, disk, copy, saved, given_up)
            else:
                outcome = self._reader.submit(self._read, disk, copy)
            if copy.kind == "write":
                self._writes[copy.id] = _Transfer(copy, outcome, given_up)
            else:
                self._reads[copy.id] = _Transfer(copy, outcome, given_up, deadline=time.monotonic() + _READ_SECONDS)

    def _write(self, disk: DiskTier, copy: Copy, saved: Event, given_up: threading.Event) -> bool:
        saved.wait()
        data = self._host_slots[copy.slot].numpy().tobytes()
        if given_up.is_set():  # the host slot may hold another block by now
            return False
        with self._breaker.watching():
            return disk.write(copy.key, data)

    def _read(self, disk: DiskTier, copy: Copy) -> bytearray | None:
        with self._breaker.watching():
            return disk.read(copy.key)

    def _end(self, transfer: _Transfer, succeeded: bool) -> bool:
        copy = transfer.copy
        del (self._writes if copy.kind == "write" else self._reads)[copy.id]
        if succeeded and copy.kind == "read":
            block = self._blocks[copy.block]
            upload(block, torch.frombuffer(transfer.outcome.result(), dtype=torch.uint8).view(block.shape))
        transfer.give_up()
        return succeeded
