"""Many small models on two ranks over gloo, in one pair of processes: the worker's loading and steps, with no links."""

import json
import os
import pkgutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import torch.distributed as dist

from octavo_worker.parallel import collectives
from octavo_worker.parallel.shard import Shard
from tests.support import in_process, probes


def on_two_ranks(jobs, folder, timeout):
    """`probes.traces` for each name's arguments, or else the function that they name as `call`. Both must agree."""
    (folder / "jobs").write_text(json.dumps(jobs, default=str))
    env = os.environ | {"NUMBA_NUM_THREADS": "1"}  # or each rank would wake a thread that has no work
    command = [sys.executable, "-m", "tests.support.ranks"]
    ranks = [subprocess.Popen([*command, str(rank), folder], env=env) for rank in range(2)]
    try:
        assert [rank.wait(timeout) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (json.loads((folder / f"results-{rank}").read_text()) for rank in range(2))
    assert first == second
    return first


def _run_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = collectives._interface_of("127.0.0.1")
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    collectives.connect = lambda *_: None
    stand_in_group = SimpleNamespace(
        shard=Shard(rank, 2), machine=Shard(rank, 2), local_rank=rank, local_size=2, lasting_folder=None
    )
    in_process.Group = lambda _: stand_in_group
    results = {}
    for name, job in json.loads((folder / "jobs").read_text()).items():
        if "call" in job:
            results[name] = pkgutil.resolve_name(job.pop("call"))(**job)
        else:
            results[name] = probes.traces(**job | {"flags": job["flags"] | {"cpu_threads": 1}})
    (folder / f"results-{rank}").write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    _run_rank(int(sys.argv[1]), Path(sys.argv[2]))
