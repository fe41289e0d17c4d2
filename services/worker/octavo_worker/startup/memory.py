"""What fits in memory: a rank's share of it, the weights, the KV pool, and so the longest request."""

import bisect
import contextlib
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from octavo_proto.steps import CacheSpec
from octavo_runtime.errors import StartupError
from octavo_runtime.resources import available_memory
from octavo_worker.checkpoint.quantization.formats import Quantization, choose_quantization
from octavo_worker.models.base import ModelConfig
from octavo_worker.parallel.shard import Shard
from octavo_worker.settings import WorkerSettings

log = logging.getLogger(__name__)

_ROUNDINGS = ("int8", "int4")  # the more exact first


class MemoryShare:
    """A rank's share of a machine's memory, which stays its own when it is restarted.

    By the time of a restart the other replicas have filled their pools, and what is free is this rank's alone.
    Dividing that again would shrink its pool, or refuse it. So each figure is measured once and kept in `folder`.
    """

    def __init__(self, machine: Shard, folder: Path | None) -> None:
        self._machine = machine
        self._folder = folder
        self.assigned: dict[str, int] = {}  # by purpose, where several models have divided the memory

    def bytes_for(self, purpose: Literal["weights", "pool"]) -> int:
        if self.assigned:
            return self.assigned[purpose]
        if self._folder is None:
            return self._measure()
        note = self._folder / f"memory-for-{purpose}-{self._machine.rank}"
        with contextlib.suppress(OSError, ValueError):
            return int(note.read_text())
        share = self._measure()
        with contextlib.suppress(OSError):
            note.write_text(str(share))
        return share

    def _measure(self) -> int:
        return available_memory() // self._machine.size


def wanted_length(settings: WorkerSettings, model_context: int, usual: int | None = None) -> int:
    """`usual` is a shorter context that the model's files ask for."""
    length = settings.max_model_len or min(usual or model_context, model_context)
    if length > model_context:
        raise StartupError(f"--max-model-len is {length}, but the model's context is {model_context} tokens")
    return length


def plan_pool(
    settings: WorkerSettings,
    length: int,
    block_size: int,
    groups: Sequence[CacheSpec],
    state_blocks: int,
    block_bytes: int,
    default: int,
    limit: int,
    pool_flags: str,
) -> tuple[int, int]:
    """The pool's blocks and the context's length. A request must fit alone, or preemption could not help it.

    A block here is one for each group. `default` and `limit` are the device's usual size for a pool and its largest,
    in bytes. `pool_flags` names what enlarges a pool of the default size on this device.
    """
    wanted_bytes = settings.kv_cache_memory_bytes or default
    blocks = settings.num_gpu_blocks_override or wanted_bytes // block_bytes
    pool_bytes = blocks * block_bytes
    if pool_bytes > limit:
        sizes = f"the KV pool would take {pool_bytes >> 20} MiB, and {limit >> 20} MiB are free"
        raise StartupError(f"{sizes}: lower --kv-cache-memory-bytes or --num-gpu-blocks-override")

    def blocks_for(length: int) -> int:
        of_groups = sum(group.most_blocks(length, block_size) for group in groups)
        of_states = 2 * state_blocks  # its own, and the snapshot that it may start from
        return math.ceil((of_groups + of_states) / len(groups))

    pool_tokens = bisect.bisect_right(range(1, length + 1), blocks, key=blocks_for)
    if pool_tokens >= length:
        return blocks, length
    if settings.max_model_len or not pool_tokens:  # a length that the user asked for is never shortened
        needed = blocks_for(length)
        flag = _flag_that_sized_the_pool(settings) or pool_flags
        raise StartupError(
            f"the KV pool holds {pool_tokens} tokens, too few for a context of {length}, which needs {needed} "
            f"blocks ({needed * block_bytes} bytes): lower --max-model-len or raise {flag}"
        )
    log.warning(
        "shortening the context from %d tokens to the %d that one request can have in the KV pool", length, pool_tokens
    )
    return blocks, pool_tokens


def _flag_that_sized_the_pool(settings: WorkerSettings) -> str | None:
    if settings.num_gpu_blocks_override:
        return "--num-gpu-blocks-override"
    if settings.kv_cache_memory_bytes:
        return "--kv-cache-memory-bytes"
    return None


def check_fit(
    config: ModelConfig,
    quantization: Quantization,
    itemsize: int,
    ranks: int,
    usable: int,
    on_gpu: bool,
    more_memory: str,
) -> None:
    """Refuse weights that do not fit, before they are downloaded, and say what would make them fit."""

    def size(form: Quantization, ranks: int) -> int:
        return form.weight_bytes(config.parameters, itemsize) // ranks

    needed = size(quantization, ranks)
    if needed <= usable:
        return

    options = {}
    if config.quantization_config is None:
        for name in _ROUNDINGS:
            options[f"--quantization {name}"] = size(choose_quantization(name, scheme=None), ranks)
    if on_gpu:  # a CPU's ranks share its memory
        fitting_ranks = (more for more in config.tensor_parallel_sizes if size(quantization, more) <= usable)
        if more := next(fitting_ranks, None):
            options[f"--tensor-parallel-size {more}"] = size(quantization, more)
    fitting = [f"{flag} ({_gib(size)})" for flag, size in options.items() if size <= usable]
    advice = f"they would fit with {' or '.join(fitting)}" if fitting else more_memory
    raise StartupError(f"the weights take {_gib(needed)} on each rank, and {_gib(usable)} are usable: {advice}")


def _gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"
