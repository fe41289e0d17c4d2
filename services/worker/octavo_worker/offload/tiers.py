"""How large the tiers behind the KV pool are, and what a disk tier's bytes depend on."""

import hashlib
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
from msgspec.structs import replace
from torch import Tensor

import octavo_worker
from octavo_proto.steps import Capacity, WorkerInfo
from octavo_runtime.errors import StartupError
from octavo_runtime.resources import available_memory
from octavo_worker.offload.copier import Copier
from octavo_worker.offload.disk import DIGEST_BYTES, DiskTier, claim_lane, remove_higher_ranks
from octavo_worker.parallel import collectives
from octavo_worker.parallel.group import Group
from octavo_worker.parallel.shard import Shard
from octavo_worker.settings import WorkerSettings
from octavo_worker.step.runner import Runner

log = logging.getLogger(__name__)
_T = TypeVar("_T")

_CLAIM_SECONDS = 10
_OPEN_SECONDS = 120  # to list a full lane, or to delete another identity's files
_FETCHED_BYTES = 64 << 20  # in one step
_FILE_BYTES = 4096  # that a file system rounds a file's size up to


def host_bytes(settings: WorkerSettings) -> int:
    """Of one rank."""
    return int((settings.kv_offloading_size or 0) * 2**30) // settings.tensor_parallel_size


def add_tiers(
    runner: Runner, info: WorkerInfo, settings: WorkerSettings, group: Group, blocks: Tensor, drafter: str
) -> WorkerInfo:
    """Once the pool is final. `blocks` is it, as [blocks, slabs, bytes]. `drafter` tells who else writes there."""
    if not settings.kv_offloading_size:
        return info
    capacity = _with_tiers(info.capacity, settings, block_bytes=blocks[0].numel(), ranks_here=group.machine.size)
    disk = _open_disk(settings, replace(info, capacity=capacity), blocks, group.shard, drafter)
    # First, so that a block is saved before any other part writes to it.
    runner.add_first(Copier(blocks, num_slots=capacity.host_blocks, disk=disk))
    return replace(info, capacity=capacity if disk else replace(capacity, disk_blocks=0))


def _with_tiers(capacity: Capacity, settings: WorkerSettings, block_bytes: int, ranks_here: int) -> Capacity:
    size = f"--kv-offloading-size is {settings.kv_offloading_size:g} GiB"
    if host_bytes(settings) < 2 * block_bytes:
        raise StartupError(f"{size}, which holds fewer than two blocks of {block_bytes} bytes on each rank")
    if host_bytes(settings) * ranks_here > available_memory():
        raise StartupError(f"{size}, and this machine has {available_memory() / 2**30:.1f} GiB free for its replicas")
    disk_bytes = int(settings.kv_offloading_disk_size * 2**30) // settings.tensor_parallel_size
    file_bytes = -(-(block_bytes + DIGEST_BYTES) // _FILE_BYTES) * _FILE_BYTES
    if settings.kv_offloading_dir and disk_bytes < file_bytes:
        raise StartupError(f"--kv-offloading-disk-size holds no block of {file_bytes} bytes on each rank")
    return replace(
        capacity,
        host_blocks=host_bytes(settings) // block_bytes,
        disk_blocks=disk_bytes // file_bytes if settings.kv_offloading_dir else 0,
        fetched_blocks=max(_FETCHED_BYTES // block_bytes, 1),
    )


def _open_disk(
    settings: WorkerSettings, info: WorkerInfo, blocks: Tensor, shard: Shard, drafter: str
) -> DiskTier | None:
    """None on every rank if any cannot use the folder. It is only a cache, so that stops no worker."""
    if not (info.capacity.disk_blocks and settings.kv_offloading_dir):
        return None
    folder = Path(settings.kv_offloading_dir).expanduser()
    claimed = _unless_it_fails(partial(claim_lane, folder), _CLAIM_SECONDS) if shard.rank == 0 else 0
    shared = torch.tensor([-1 if claimed is None else claimed], device=blocks.device)
    collectives.from_first_rank(shared)
    lane = int(shared)
    if lane < 0:
        return None
    identity = _identity(info, blocks) + drafter

    def open_tier() -> DiskTier:
        tier = DiskTier(
            folder,
            lane=lane,
            rank=shard.rank,
            identity=identity,
            max_blocks=info.capacity.disk_blocks,
            block_bytes=blocks[0].numel(),
            weights_hash=info.weights_hash,
        )
        remove_higher_ranks(folder, lane=lane, num_ranks=shard.size)
        return tier

    disk = _unless_it_fails(open_tier, _OPEN_SECONDS)
    return disk if collectives.smallest(int(disk is not None), blocks.device) else None


def _unless_it_fails(work: Callable[[], _T], seconds: float) -> _T | None:
    """On a thread that is left behind if the disk hangs."""
    outcome: Future[_T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="kv-open", daemon=True).start()
    try:
        return outcome.result(timeout=seconds)
    except TimeoutError:
        problem = f"--kv-offloading-dir has not answered in {seconds:g} s"
    except (OSError, StartupError) as error:
        problem = str(error)
    log.error("%s; running without the disk tier", problem)
    return None


def _identity(info: WorkerInfo, blocks: Tensor) -> str:
    code = hashlib.sha256()
    for source in sorted(Path(octavo_worker.__file__).parent.rglob("*.py")):
        code.update(source.read_bytes())
    facts = [
        code.hexdigest(),
        torch.cuda.get_device_name(blocks.device) if blocks.is_cuda else torch.backends.cpu.get_cpu_capability(),
        (info.config_hash, info.dtype, info.quantization),
        (info.image_settings, info.image_arithmetic),
        (info.capacity.block_size, info.capacity.groups, info.capacity.state_blocks, blocks.shape[1:]),
        (info.build, info.experts_shape),
    ]
    return repr(facts)
