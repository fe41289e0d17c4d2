"""`octavo worker`."""

import gc
import os
import signal

from octavo_runtime.addresses import check_free, check_link
from octavo_runtime.model_files import ModelFiles
from octavo_runtime.resources import usable_cores
from octavo_worker.config import read_config
from octavo_worker.settings import WorkerSettings


def run(settings: WorkerSettings) -> None:
    # A worker holds nothing that needs saving, and a download's threads would hold up an orderly exit.
    for signum in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signum, lambda *_: os._exit(0))
    check_link(settings.worker_address, settings.link_secret)
    check_free(settings.worker_address)
    files = ModelFiles.open(settings.model, settings.revision, settings.download_dir)
    config = read_config(files)

    # The thread pools read these as they load, hence the late imports.
    threads = settings.cpu_threads or usable_cores()
    os.environ["NUMBA_NUM_THREADS"] = str(threads)
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # between steps, the gateway and the engine need the cores
    from octavo_worker.link import serve_engines
    from octavo_worker.startup import load

    runner, info = load(settings, files, config, threads)
    gc.freeze()
    serve_engines(settings.worker_address, settings.link_secret, runner, info)
