"""What a worker has beside its model if the model and the flags ask for it: a vision tower, and room for adapters."""

import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from msgspec.structs import replace

from octavo_proto.steps import AdapterSource, Capacity, ImageSource, WorkerInfo
from octavo_runtime.adapters import AbsentAdapterError, AdapterFiles
from octavo_runtime.errors import StartupError
from octavo_runtime.images import largest_image
from octavo_runtime.process import RESTART_VARIABLE
from octavo_worker.adapters.bank import AdapterBank
from octavo_worker.adapters.reading import OpenBase, load_adapter, read_pairs
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.parallel.agreement import Agreement
from octavo_worker.settings import WorkerSettings
from octavo_worker.step.adapters import on_all_ranks
from octavo_worker.step.images import ImageInputs, encode_image
from octavo_worker.step.resources import Loader, Resources
from octavo_worker.vision.description import Vision
from octavo_worker.vision.tower import Tower

log = logging.getLogger(__name__)


def _check_adapter(source: str, settings: WorkerSettings, bank: AdapterBank, open_base: OpenBase) -> None:
    """At the start, so that no request finds a fault or waits for the Hub.

    What has happened to one adapter's files must not keep the model and the others from being served. So an adapter
    refuses only a first start, and only if its files are here: whether they exist is for the gateway to check.
    """
    try:
        read_pairs(AdapterFiles.open(source, settings), bank, open_base)
    except StartupError as error:
        if not (isinstance(error, AbsentAdapterError) or os.environ.get(RESTART_VARIABLE)):
            raise
        log.error("%s; its requests fail until that is mended", error)


class Extras:
    def __init__(
        self,
        settings: WorkerSettings,
        builder: LayerBuilder,
        vision: Vision | None,
        adapters: AdapterBank | None,
        open_base: OpenBase,
        threads: int,
    ) -> None:
        """Once the text model is built, and while the checkpoint is still open."""
        self.adapters = adapters
        self._settings = settings
        self._kernels = builder.kernels
        self._hidden_size = builder.config.hidden_size
        self._rotary_tables = list(builder.rotary_tables.values())
        self._vision = vision
        self._tower = None
        self.loads = Resources()
        if vision and builder.shard.rank == 0:
            self._tower = Tower(
                vision,
                builder.weights,
                device=self._kernels.device,
                dtype=self._kernels.dtype,
                threads=max(threads // 2, 1),  # the other cores keep the streams going
            )
            self.loads.loaders[ImageSource] = Loader(partial(ThreadPoolExecutor(1).submit, encode_image, self._tower))
        if adapters:
            for source in settings.adapter_sources.values():
                _check_adapter(source, settings, adapters, open_base)
            load = partial(load_adapter, bank=adapters, settings=settings, open_base=open_base)
            start = partial(ThreadPoolExecutor(1).submit, on_all_ranks, load, Agreement(thread="adapters"))
            self.loads.loaders[AdapterSource] = Loader(start, may_cancel=False)

    def image_inputs(self, num_positions: int) -> Callable[[int], ImageInputs] | None:
        if not self._vision:
            return None
        return partial(
            ImageInputs,
            self._vision,
            self._kernels,
            self.loads,
            hidden_size=self._hidden_size,
            rotary_table=self._rotary_tables[0],
            num_positions=num_positions,
        )

    def rehearse(self) -> None:
        """On a GPU, so that the largest image's memory counts before the KV pool is sized."""
        if self._tower and self._kernels.device.type == "cuda":
            self._tower.encode(largest_image())

    def in_capacity(self, capacity: Capacity) -> Capacity:
        if self.adapters:
            capacity = replace(capacity, max_adapters=self.adapters.num_slots)
        if self._vision:
            token_bytes = self._vision.num_planes * self._hidden_size * self._kernels.dtype.itemsize
            image_tokens = int(self._settings.mm_processor_cache_gb * 2**30) // token_bytes
            capacity = replace(capacity, image_tokens=image_tokens, longest_run=self._vision.longest_run)
        return capacity

    def in_info(self, info: WorkerInfo) -> WorkerInfo:
        if not (self._vision and self._tower):
            return info
        return replace(
            info, image_settings=self._vision.processor.settings_hash, image_arithmetic=self._tower.arithmetic
        )
