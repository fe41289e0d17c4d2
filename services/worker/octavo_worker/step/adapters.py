"""LoRA adapters in a step: loading them, which one lies in which LoRA slot, and each token's."""

import logging
import os
from collections import OrderedDict
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from msgspec.structs import replace

from octavo_proto.steps import AdapterSource, NewRequest, Step, WorkerInfo
from octavo_runtime.adapters import AbsentAdapterError, AdapterFiles
from octavo_runtime.errors import StartupError, first_line
from octavo_runtime.process import RESTART_VARIABLE
from octavo_worker.adapters.bank import AdapterBank, Arranged
from octavo_worker.adapters.reading import OpenBase, UnfitAdapterError, load_adapter, read_pairs
from octavo_worker.kernels.interface import Recordable, Results, RouterSpec
from octavo_worker.kernels.transfers import upload
from octavo_worker.parallel.collectives import Agreement
from octavo_worker.settings import WorkerSettings
from octavo_worker.step.parts import StepPart
from octavo_worker.step.resources import Loader, ServerFaultError
from octavo_worker.step.rows import Row, StepPlan
from octavo_worker.step.runner import MakePart, StepContext

log = logging.getLogger(__name__)

_Read = Callable[[AdapterSource], Arranged]


def load_adapters(settings: WorkerSettings, bank: AdapterBank, open_base: OpenBase) -> MakePart:
    """Those that the flags name are checked now, so that no request finds a fault or waits for the Hub.

    What has happened to one adapter's files must not keep the model and the others from being served. So an adapter
    refuses only a first start, and only if its files are here: whether they exist is for the gateway to check.
    """
    for source in settings.adapter_sources.values():
        try:
            read_pairs(AdapterFiles.open(source, settings), bank, open_base)
        except StartupError as error:
            if not (isinstance(error, AbsentAdapterError) or os.environ.get(RESTART_VARIABLE)):
                raise
            log.error("%s; its requests fail until that is mended", error)
    loader = adapter_loader(partial(load_adapter, bank=bank, settings=settings, open_base=open_base))
    return partial(AdapterInputs, bank, loader)


def adapter_loader(read: _Read) -> Loader:
    read_everywhere = partial(_read_on_all_ranks, read, Agreement(thread="adapters"))
    # Another rank may have begun a load, and would wait for this one.
    return Loader.on_thread("adapters", read_everywhere, may_cancel=False)


def _read_on_all_ranks(read: _Read, agreement: Agreement, source: AdapterSource) -> Arranged:
    """It fails on every rank if it does on any, since the engine hears from rank 0 alone."""
    adapter: Arranged = {}
    problem = None
    try:
        adapter = read(source)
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


class AdapterInputs(StepPart):
    """A token's LoRA slot is given as a router's logits, with one more column for no adapter."""

    def __init__(self, bank: AdapterBank, loader: Loader, context: StepContext) -> None:
        context.resources.loaders[AdapterSource] = loader
        self._bank = bank
        self._context = context
        self._adapters: dict[Row, int] = {}  # of the rows that have one
        self._lora_slots: OrderedDict[int, int] = OrderedDict()  # by adapter, least recently used first
        self._is_in_step = False
        self._choices = np.eye(bank.num_slots + 1, dtype=np.float32)
        self._logits = torch.zeros(context.inputs.max_tokens, len(self._choices), device=context.kernels.device)

    def add(self, row: Row, request: NewRequest) -> None:
        if request.adapter:
            self._adapters[row] = request.adapter

    def release(self, row: Row) -> None:
        self._adapters.pop(row, None)

    def stage(self, step: Step, plan: StepPlan[Row]) -> None:
        self._is_in_step = not self._adapters.keys().isdisjoint(plan.rows)
        if not self._is_in_step:
            return
        adapters = [self._adapters.get(row, 0) for row in plan.rows]
        for adapter in dict.fromkeys(filter(None, adapters)):
            if adapter not in self._lora_slots:
                self._lora_slots[adapter] = self._install(adapter)
            self._lora_slots.move_to_end(adapter)
        lora_slots = [self._lora_slots.get(adapter, self._bank.num_slots) for adapter in adapters]
        upload(self._logits[: plan.num_tokens], self._choices[np.repeat(lora_slots, plan.counts)])

    def wrap(self, forward: Recordable, unrecorded: Recordable) -> Recordable:
        """A recording of its own, so that a step with no adapter pays nothing for them."""
        kernels = self._context.kernels
        spec = RouterSpec(top_k=1, renormalize=True, local_experts=range(self._bank.num_slots))

        def run_adapted(count: int) -> Results:
            with self._bank.routed(kernels.route(self._logits[:count], self._context.inputs.tokens(count), spec)):
                return unrecorded(count)

        adapted = kernels.record(run_adapted, max_rows=len(self._logits))
        return lambda count: adapted(count) if self._is_in_step else forward(count)

    def rehearse(self) -> None:
        self._is_in_step = True

    def describe(self, info: WorkerInfo) -> WorkerInfo:
        capacity = replace(info.capacity, max_adapters=self._bank.num_slots, max_lora_rank=self._bank.max_rank)
        return replace(info, capacity=capacity)

    def reset(self) -> None:
        self._lora_slots.clear()

    def _install(self, adapter: int) -> int:
        """The engine runs no more adapters than there are LoRA slots, so one is free or unused."""
        lora_slot = len(self._lora_slots)
        if lora_slot == self._bank.num_slots:
            in_use = set(self._adapters.values())
            lora_slot = self._lora_slots.pop(next(each for each in self._lora_slots if each not in in_use))
        self._bank.install(lora_slot, self._context.resources[adapter].result())
        return lora_slot
