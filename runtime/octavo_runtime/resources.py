"""The cores and memory that this process may use: the host's, or less under a cgroup (v1 or v2)."""

import contextlib
import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil


def _cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    """This process's cgroup and its ancestors, any of which may hold the tightest limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def usable_cores(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # A second hardware thread adds no arithmetic units.
    cores = min(cores, psutil.cpu_count(logical=False) or cores)
    for folder in _cgroup_folders("cpu", root):
        limit = _read(folder / "cpu.max").split()
        quota, period = limit or (_read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us"))
        if quota.isdigit():
            cores = min(cores, max(1, math.floor(int(quota) / int(period))))
    return cores


def available_memory(root: Path = Path("/")) -> int:
    available = psutil.virtual_memory().available
    for folder in _cgroup_folders("memory", root):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if limit.isdigit():
            # Page cache counts as used but is given up on demand, so only anonymous memory is subtracted.
            counters = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
            available = min(available, int(limit) - int(counters.get("anon") or counters.get("total_rss") or 0))
    return max(available, 0)


def allow_many_connections() -> None:
    """The usual soft limit of 1,024 descriptors is less than one full queue."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 1 << 16) if hard > 0 else 1 << 16), hard))
