"""What ranks compute together, over torch.distributed. Only tensors cross it, never pickles."""

import datetime
import os
import socket
from collections.abc import Sequence
from enum import IntEnum
from functools import cache

import psutil
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from octavo_worker.kernels.backend import Kernels
from octavo_worker.parallel.group import Group

# A rank may wait here while another downloads the weights. A rank that dies is noticed by the group, and at once.
_TIMEOUT = datetime.timedelta(hours=6)
_MOST_GATHERED_ROWS = 512
_NO_RANK = 2**30
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # torch 2.13 renamed it


def _interface_of(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if any(entry.address == address for entry in entries)), None)


def connect(group: Group, device: torch.device) -> None:
    """torch.distributed has no authentication, so keep it to the interface over which the ranks met."""
    if interface := _interface_of(group.own_host):
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, interface)
    rank = group.shard.rank
    size = group.shard.size
    if rank == 0:
        family = socket.AF_INET6 if ":" in group.own_host else socket.AF_INET
        listener = socket.create_server((group.own_host, 0), family=family)
        port = listener.getsockname()[1]
        store = TCPStore(
            group.own_host, port, size, True, _TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        group.relay(str(port).encode())
    else:
        store = TCPStore(group.leader_host, int(next(group.relayed())), size, False, _TIMEOUT)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_TIMEOUT)


def _gathered(x: Tensor) -> Tensor:
    """[rank, row, column]"""
    parts = x.new_empty(dist.get_world_size(), *x.shape)
    _all_gather(parts.flatten(0, 1), x.contiguous())
    return parts


def sum_in_rank_order(kernels: Kernels, x: Tensor, out: Tensor) -> None:
    """An all-reduce adds in an order that depends on where in the batch a row is. This does not.

    In a large step each rank adds up one share of the numbers, which moves the bytes of a ring all-reduce. In a small
    one it gathers all parts, in half the messages. Every number has the same sum either way.
    """
    ranks = dist.get_world_size()
    rows, width = x.shape
    if ranks == 2 or rows <= _MOST_GATHERED_ROWS or width % ranks:  # two ranks' gather moves no more bytes
        kernels.add_in_order(_gathered(x), out)
        return
    shares = x.contiguous().view(ranks, rows, width // ranks)
    parts = torch.empty_like(shares)
    dist.all_to_all_single(parts, shares)
    total = torch.empty_like(parts[0])
    kernels.add_in_order(parts, total)
    _all_gather(out.view(-1), total.view(-1))


def side_by_side(x: Tensor, out: Tensor) -> None:
    """Whatever does not fit `out` is padding."""
    for part, target in zip(_gathered(x), out.split(x.shape[1], dim=1), strict=False):
        target.copy_(part[:, : target.shape[1]])


def from_first_rank(x: Tensor) -> None:
    if dist.is_initialized():
        dist.broadcast(x, src=0)


def smallest(value: int, device: torch.device) -> int:
    tensor = torch.tensor([value], device=device)
    if dist.is_initialized():
        dist.all_reduce(tensor, dist.ReduceOp.MIN)
    return int(tensor)


@cache
def _host_group(thread: str) -> dist.ProcessGroup:
    """Its collectives do not queue behind a GPU's work."""
    group: dist.ProcessGroup = dist.new_group(backend="gloo")
    return group


class Status(IntEnum):
    """Of work on another thread. Among ranks the highest counts, so nothing is decided until all have an outcome."""

    DONE = 0
    FAILED = 1
    RUNNING = 2


class Agreement:
    """How ranks take one decision from things that each sees differently, such as time.

    All ranks must make one, and use it, at the same points.
    """

    def __init__(self, thread: str = "steps") -> None:
        """Each thread needs a group of its own, since the ranks' threads interleave differently."""
        self._group = _host_group(thread) if dist.is_initialized() else None
        self.rank = dist.get_rank() if dist.is_initialized() else 0

    def highest(self, values: Sequence[int]) -> Sequence[int]:
        """For each place, the highest value that any rank has there."""
        if self._group is None:
            return values
        tensor = torch.tensor(values, dtype=torch.int32, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self._group)
        return tensor.tolist()

    def first_text(self, text: str) -> str:
        """That of the lowest rank whose text is not empty, if there is one."""
        (negated_rank,) = self.highest([-self.rank if text else -_NO_RANK])
        if negated_rank == -_NO_RANK:
            return ""
        ours = list(text.encode(errors="replace")) if negated_rank == -self.rank else []
        (length,) = self.highest([len(ours)])
        return bytes(self.highest(ours or [0] * length)).decode()
