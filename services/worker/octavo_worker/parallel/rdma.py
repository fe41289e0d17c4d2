"""NCCL registers its buffers with an RDMA adapter, which locks their memory. Containers allow little of that."""

import logging
import os
import re
import resource
from pathlib import Path

log = logging.getLogger(__name__)

_ADAPTERS = Path("/dev/infiniband")
_STATUS = Path("/proc/self/status")
_ENOUGH_BYTES = 1 << 30
_CAP_IPC_LOCK = 14  # a capability that lifts the limit


def allow_locked_memory() -> None:
    """Take all that this process may have, and warn if NCCL will probably need more."""
    _, limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, limit))
    uses_rdma = any(_ADAPTERS.glob("uverbs*")) and os.environ.get("NCCL_IB_DISABLE") != "1"
    is_enough = limit == resource.RLIM_INFINITY or limit >= _ENOUGH_BYTES
    if uses_rdma and not is_enough and not _may_lock_any_amount():
        log.warning(
            "this node has RDMA, but the worker may lock only %g MiB of memory, so NCCL will probably fail to register "
            "its buffers: lift the memlock limit (see docs/gpu.md), or set NCCL_IB_DISABLE=1 to use TCP",
            limit / 2**20,
        )


def _may_lock_any_amount() -> bool:
    (capabilities,) = re.findall(r"CapEff:\s*(\w+)", _STATUS.read_text())
    return bool(int(capabilities, 16) >> _CAP_IPC_LOCK & 1)
