"""A worker's part in sharing a device with the other models of `octavo serve`."""

import contextlib
from collections.abc import Iterator

from octavo_runtime.memory_ledger import Claim, Ledger
from octavo_worker.parallel import collectives
from octavo_worker.parallel.group import Group
from octavo_worker.settings import WorkerSettings
from octavo_worker.startup.devices import Device

# Of the memory that the weights leave. An embedder's or a reranker's request holds its KV blocks for one step.
_PARTS_TO_GENERATE = 8
_PARTS_TO_POOL = 1


class Sharing:
    """It does nothing for a model that has the machine to itself."""

    def __init__(self, settings: WorkerSettings, group: Group, device: Device) -> None:
        self._settings = settings
        self._group = group
        self._device = device
        self._ledger = Ledger.of_this_process(group.lasting_folder)
        self._is_on_gpu = device.where.type == "cuda"

    def claim(self, weight_bytes: int, generates: bool) -> None:
        """Confine the device to this model's share. `weight_bytes` are one rank's."""
        if not self._ledger:
            return
        settings, device = self._settings, self._device
        utilization = self._ledger.member.gpu_memory_utilization
        ranks = 1 if self._is_on_gpu else self._group.machine.size  # that use the same memory
        fixed_bytes = ranks * (weight_bytes + (settings.kv_cache_memory_bytes or 0))
        parts = _PARTS_TO_GENERATE if generates and not settings.kv_cache_memory_bytes else _PARTS_TO_POOL
        if self._is_on_gpu and settings.gpu_memory_utilization != utilization:  # its own entry has given one
            fixed_bytes = device.shared_bytes(settings.gpu_memory_utilization)
            parts = 0
        claim = Claim(device.where.type, fixed_bytes, parts)
        self._share = self._ledger.share(claim, measure=lambda: device.shared_bytes(utilization)) // ranks
        self._weight_bytes = weight_bytes
        device.confine(self._share, weight_bytes)

    @contextlib.contextmanager
    def turn_to_load(self) -> Iterator[None]:
        """A worker finds what it uses of a GPU from the GPU's free memory, so models load there one at a time."""
        with contextlib.ExitStack() as stack:
            if self._ledger and self._is_on_gpu:
                if self._group.local_rank == 0:
                    stack.enter_context(self._ledger.turn(f"cuda-{self._device.where.index}"))
                collectives.smallest(0, self._device.where)  # the other ranks wait for rank 0's turn
                self._device.confine(self._share, self._weight_bytes)
            yield
