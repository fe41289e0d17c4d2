"""From a model's files to a runner that is ready for steps."""

import logging
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from octavo_proto.steps import Capacity, WorkerInfo
from octavo_runtime.errors import StartupError, first_line
from octavo_runtime.model_files import ModelFiles
from octavo_worker.checkpoint.loader import DTYPES, Checkpoint, RandomWeights
from octavo_worker.checkpoint.matrices import MatrixLoader
from octavo_worker.checkpoint.quantization.formats import Quantization, choose_quantization
from octavo_worker.kernels.interface import PAGE, Kernels
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.decoder import Decoder
from octavo_worker.models import FAMILIES
from octavo_worker.models.base import ModelConfig
from octavo_worker.parallel import collectives
from octavo_worker.parallel.group import Group
from octavo_worker.settings import WorkerSettings
from octavo_worker.startup.capacity import plan_pool, wanted_length
from octavo_worker.startup.devices import Device, choose_device
from octavo_worker.startup.identity import describe
from octavo_worker.step.runner import ModelRunner

log = logging.getLogger(__name__)


class _Loaded(NamedTuple):
    model: Decoder
    kernels: Kernels
    dtype: torch.dtype
    weight_files: list[Path]


def load(
    settings: WorkerSettings, files: ModelFiles, config: ModelConfig, group: Group, threads: int
) -> tuple[ModelRunner, WorkerInfo]:
    length = wanted_length(settings, config.context_length)
    dummy = settings.load_format == "dummy" or files.is_shape
    quantization = choose_quantization(settings.quantization, config.quantization_config, dummy)
    device = choose_device(settings, group.machine.rank, group.machine.size, threads)
    if group.shard.size > 1:
        collectives.connect(group, device.where)
    torch.set_num_threads(1)  # its pool would compete with the kernels'
    try:
        model, kernels, dtype, paths = _load_model(settings, files, config, quantization, dummy, group, device, length)
        runner, capacity = _start_runner(settings, config, model, kernels, dtype, device, length)
    except torch.OutOfMemoryError as error:
        cause = ". ".join(first_line(error).split(". ")[:3])
        raise StartupError(f"{cause}: lower --max-num-batched-tokens, or {device.more_memory}") from None
    dtype_name = str(dtype).removeprefix("torch.")
    if group.shard.rank == 0:
        tokens = capacity.num_blocks * capacity.block_size
        if settings.cpu_bfloat16:
            log.info("multiplying in bfloat16")
        log.info(
            "ready on %d x %s; the KV pool holds %d tokens in %s",
            group.shard.size,
            device.where.type,
            tokens,
            dtype_name,
        )
    arithmetic = f"{dtype_name} products" if settings.cpu_bfloat16 else dtype_name  # streams move only among equals
    return runner, describe(files, paths, arithmetic, quantization.name, config.vocab_size, capacity)


def _load_model(
    settings: WorkerSettings,
    files: ModelFiles,
    config: ModelConfig,
    quantization: Quantization,
    dummy: bool,
    group: Group,
    device: Device,
    length: int,
) -> _Loaded:
    stored = DTYPES.get(config.dtype or "")
    fetch = partial(Checkpoint, files, safetensors_only=settings.load_format == "safetensors")
    checkpoint = None if stored or dummy else fetch()  # otherwise, download only once the weights will fit
    stored = stored or (checkpoint.stored_dtype() if checkpoint else torch.float32)
    dtype = DTYPES.get(settings.dtype) or device.default_dtype(stored)
    itemsize = device.weight_itemsize(stored, dtype)
    needed = quantization.weight_bytes(config.layer_parameters, config.table_parameters, itemsize) // group.shard.size
    if needed > (usable := device.usable_bytes()):
        sizes = f"the weights take {needed / 2**30:.1f} GiB on each rank, and {usable / 2**30:.1f} GiB are usable"
        raise StartupError(f"{sizes}: {'' if quantization.name else 'set --quantization, or '}{device.more_memory}")
    if group.shard.rank == 0:
        log.info("loading %s (the first start also compiles kernels)", files.name)
    checkpoint = None if dummy else checkpoint or fetch()
    weights = checkpoint or RandomWeights(config, stored, device.where)
    kernels, in_order = device.kernels(dtype), device.always_invariant or settings.batch_invariant
    matrices = MatrixLoader(weights, kernels, dtype, quantization)
    model = FAMILIES[type(config)](
        config, LayerBuilder(config, weights, matrices, kernels, group.shard, in_order, length)
    )
    if group.shard.rank == 0:
        log.info("the weights take %.1f MiB on each rank, as %s", matrices.bytes / 2**20, quantization.name or "stored")
        if checkpoint and (unused := checkpoint.unused()):
            log.warning("config.json has no use for %d stored tensors, such as %s", len(unused), unused[0])
    weights.close()
    return _Loaded(model, kernels, dtype, checkpoint.paths if checkpoint else [])


def _start_runner(
    settings: WorkerSettings,
    config: ModelConfig,
    model: Decoder,
    kernels: Kernels,
    dtype: torch.dtype,
    device: Device,
    length: int,
) -> tuple[ModelRunner, Capacity]:
    layers, pages_per_block = [block.attention for block in model.blocks], settings.block_size // PAGE
    step_tokens = settings.max_num_batched_tokens or device.step_tokens

    speculation = settings.speculative_config
    max_draft_tokens = speculation.num_speculative_tokens if speculation else 0

    def start(blocks: int, length: int, largest_step: bool) -> tuple[ModelRunner, Capacity]:
        for layer in layers:
            layer.cache = kernels.new_cache(blocks * pages_per_block, layer.heads, dtype)
        capacity = Capacity(blocks, settings.block_size, length, settings.max_num_seqs, step_tokens, max_draft_tokens)
        runner = ModelRunner(model, kernels, capacity, config.hidden_size, config.vocab_size, speculation)
        runner.warm_up(largest_step)
        return runner, capacity

    collectives.smallest(0, device.where)  # measure only when every rank has its weights
    measured = device.pool_bytes(rehearse=lambda: start(1, length, largest_step=True))
    default, limit = (collectives.smallest(size, device.where) for size in measured)
    block_bytes = pages_per_block * sum(kernels.page_bytes(layer.heads, dtype) for layer in layers)
    return start(*plan_pool(settings, length, block_bytes, default, limit, device.pool_flags), largest_step=False)
