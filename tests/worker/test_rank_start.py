"""When rank 0 starts the other ranks of its node."""

import subprocess
import sys

WORKER = """
import os, sys
from octavo_runtime.process import Children
from octavo_worker import service
from octavo_worker.settings import WorkerSettings

def stand_in_start(children, name, *_):
    print(name, "after torch" if "torch" in sys.modules else "before torch", flush=True)
    children.kill()
    os._exit(0)

Children.start = stand_in_start
service.run(WorkerSettings(model="shape:toy", tensor_parallel_size=2, worker_address=sys.argv[1]))
"""


def test_they_start_before_it_imports_torch_so_that_all_import_it_at_once(tmp_path_factory):
    address = f"unix:{tmp_path_factory.mktemp('rank')}/worker"
    ended = subprocess.run([sys.executable, "-c", WORKER, address], capture_output=True, text=True, timeout=60)
    assert ended.stdout == "rank 1 before torch\n", ended.stderr
