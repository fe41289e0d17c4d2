"""From a model's files to a runner that is ready for steps."""

import logging

import torch

from octavo_proto import PROTOCOL_VERSION
from octavo_proto.steps import WorkerInfo
from octavo_runtime.errors import StartupError
from octavo_runtime.model_files import ModelFiles
from octavo_runtime.resources import available_memory
from octavo_worker.capacity import plan_capacity, wanted_length
from octavo_worker.config import ModelConfig
from octavo_worker.kernels.cpu.backend import CpuKernels
from octavo_worker.kernels.interface import PAGE
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.loader import DTYPES, Checkpoint
from octavo_worker.models import FAMILIES
from octavo_worker.runner import ModelRunner
from octavo_worker.settings import WorkerSettings

log = logging.getLogger(__name__)


def load(
    settings: WorkerSettings, files: ModelFiles, config: ModelConfig, threads: int
) -> tuple[ModelRunner, WorkerInfo]:
    length = wanted_length(settings, config.max_position_embeddings)
    checkpoint = Checkpoint(files)
    dtype = DTYPES.get(settings.dtype) or DTYPES.get(config.dtype or "") or checkpoint.stored_dtype()
    dtype_name = str(dtype).removeprefix("torch.")
    kernels = CpuKernels(threads)
    log.info("loading %s (the first start also compiles kernels)", files.name)
    torch.set_num_threads(1)  # its pool would compete with the kernels'
    model = FAMILIES[type(config)](config, LayerBuilder(config, checkpoint, kernels, dtype))

    layers, pages_per_block = [block.attention for block in model.blocks], settings.block_size // PAGE
    block_bytes = pages_per_block * sum(kernels.page_bytes(layer.heads, dtype) for layer in layers)
    available = available_memory()
    capacity = plan_capacity(settings, length, block_bytes, available // 2)
    if (pool_bytes := capacity.num_blocks * block_bytes) > available:
        raise StartupError(f"the KV pool would take {pool_bytes >> 20} MiB, but {available >> 20} MiB are available")
    for layer in layers:
        layer.cache = kernels.new_cache(capacity.num_blocks * pages_per_block, layer.heads, dtype)

    runner = ModelRunner(model, kernels, capacity, config.hidden_size)
    runner.warm_up()
    tokens = capacity.num_blocks * capacity.block_size
    log.info(
        "ready on %d threads; the KV pool holds %d tokens in %s (%d MiB)", threads, tokens, dtype_name, pool_bytes >> 20
    )
    identity = files.name, files.commit, files.tokenizer_hash(), dtype_name
    return runner, WorkerInfo(PROTOCOL_VERSION, *identity, config.vocab_size, capacity)
