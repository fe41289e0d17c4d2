"""What a step tells the adapted layers: which adapter lies in which slot, and each token's."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np
import torch

from octavo_proto.steps import AdapterSource
from octavo_runtime.errors import first_line
from octavo_worker.adapters.bank import AdapterBank, Arranged
from octavo_worker.adapters.reading import UnfitAdapterError
from octavo_worker.kernels.interface import Batch, Kernels, RouterSpec
from octavo_worker.kernels.transfers import upload
from octavo_worker.parallel.agreement import Agreement
from octavo_worker.step.resources import Resources, ServerFaultError
from octavo_worker.step.rows import RequestRows, Work

log = logging.getLogger(__name__)


def on_all_ranks(load: Callable[[AdapterSource], Arranged], agreement: Agreement, source: AdapterSource) -> Arranged:
    """It fails on every rank if it does on any, since the engine hears from rank 0 alone."""
    adapter: Arranged = {}
    problem = None
    try:
        adapter = load(source)
    except Exception as error:  # the other ranks wait for an answer, whatever happened
        problem = error
        log.warning("rank %d could not load an adapter: %s", agreement.rank, first_line(error))
    (failed_rank,) = agreement.highest([agreement.rank if problem else -1])
    if failed_rank < 0:
        return adapter
    del adapter  # or the traceback would keep it
    if isinstance(problem, UnfitAdapterError):
        raise ValueError(f"the adapter {problem.problem}")
    raise ServerFaultError(f"rank {failed_rank} of the worker could not load the adapter, and its log says why")


class AdapterInputs:
    """A token's slot is given as a router's logits, with one more column for no adapter."""

    def __init__(
        self, bank: AdapterBank, kernels: Kernels, loads: Resources, rows: RequestRows, max_tokens: int
    ) -> None:
        self._bank = bank
        self._kernels = kernels
        self._loads = loads
        self._rows = rows
        self._slots: dict[int, int] = {}  # by adapter, least recently used first
        self._choices = np.eye(bank.num_slots + 1, dtype=np.float32)
        self._logits = torch.zeros(max_tokens, len(self._choices), device=kernels.device)
        self._spec = RouterSpec(top_k=1, renormalize=True, local_experts=range(bank.num_slots))

    def reset(self) -> None:
        self._slots.clear()

    def stage(self, work: Work) -> bool:
        """Whether any of its rows has an adapter."""
        adapters = dict.fromkeys(row.adapter for row, _ in work if row.adapter)
        if not adapters:
            return False
        for adapter in adapters:
            self._slots[adapter] = self._slots.pop(adapter) if adapter in self._slots else self._install(adapter)
        slots = [self._slots.get(row.adapter, self._bank.num_slots) for row, _ in work]
        logits = self._choices[np.repeat(slots, [count for _, count in work])]
        upload(self._logits[: len(logits)], logits)
        return True

    def routed(self, batch: Batch) -> AbstractContextManager[None]:
        return self._bank.routed(self._kernels.route(self._logits[: len(batch.rows)], batch, self._spec))

    def _install(self, adapter: int) -> int:
        """The engine runs no more adapters than there are slots, so one is free or unused."""
        slot = len(self._slots)
        if slot == self._bank.num_slots:
            in_use = {row.adapter for row in self._rows.by_id.values()}
            slot = self._slots.pop(next(each for each in self._slots if each not in in_use))
        self._bank.install(slot, self._loads[adapter].result())
        return slot
