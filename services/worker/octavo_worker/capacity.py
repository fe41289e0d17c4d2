"""How large the KV pool is, and so how long a request can be."""

import logging

from octavo_proto.steps import Capacity
from octavo_runtime.errors import StartupError
from octavo_worker.settings import WorkerSettings

log = logging.getLogger(__name__)


def wanted_length(settings: WorkerSettings, model_context: int) -> int:
    length = settings.max_model_len or model_context
    if length > model_context:
        raise StartupError(f"--max-model-len is {length}, but the model's context is {model_context} tokens")
    return length


def plan_capacity(settings: WorkerSettings, length: int, block_bytes: int, default_pool_bytes: int) -> Capacity:
    """Any one request must fit the pool alone: that is what lets preemption always make progress."""
    blocks = settings.num_gpu_blocks_override or (settings.kv_cache_memory_bytes or default_pool_bytes) // block_bytes
    pool_tokens = blocks * settings.block_size
    if pool_tokens < length:
        if settings.max_model_len or not blocks:
            flag = "--num-gpu-blocks-override" if settings.num_gpu_blocks_override else "--kv-cache-memory-bytes"
            needed = -(-length // settings.block_size)
            raise StartupError(
                f"the KV pool holds {pool_tokens} tokens, too few for a context of {length}, which needs {needed} "
                f"blocks ({needed * block_bytes} bytes): lower --max-model-len or raise {flag}"
            )
        log.warning("shortening the context from %d tokens to the %d that the KV pool holds", length, pool_tokens)
        length = pool_tokens
    return Capacity(blocks, settings.block_size, length, settings.max_num_seqs, settings.max_num_batched_tokens)
