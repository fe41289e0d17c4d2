"""How large the KV pool is, and so how long a request can be."""

import bisect
import logging
import math
from collections.abc import Sequence

from octavo_proto.steps import CacheSpec
from octavo_runtime.errors import StartupError
from octavo_worker.settings import WorkerSettings

log = logging.getLogger(__name__)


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
