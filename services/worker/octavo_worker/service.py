"""`octavo worker`: one rank, which starts the others of its node."""

import contextlib
import gc
import hashlib
import importlib.metadata
import json
import logging
import os
import signal
import threading
import time
from typing import TYPE_CHECKING

from pydantic import BaseModel

from octavo_runtime import __version__, loading
from octavo_runtime.addresses import check_free, check_link
from octavo_runtime.errors import StartupError, first_line
from octavo_runtime.model_files import ModelFiles
from octavo_runtime.process import report_ready
from octavo_runtime.resources import usable_cores
from octavo_runtime.status import serve_status
from octavo_worker.engine_socket import EngineSocket
from octavo_worker.parallel.group import Group
from octavo_worker.settings import WorkerSettings
from octavo_worker.vitals import Vitals

if TYPE_CHECKING:
    from octavo_worker.commands.executor import Executor

log = logging.getLogger(__name__)

# What every rank must have been told alike.
_SHARED_SETTINGS = {
    *("tensor_parallel_size", "enable_expert_parallel", "nnodes"),
    *("dtype", "load_format", "device", "enforce_eager", "enable_sleep_mode"),
    *("logprobs_mode", "enable_return_routed_experts", "mm_processor_cache_gb"),
    *("max_model_len", "block_size", "max_num_seqs", "max_num_batched_tokens"),
    *("kv_cache_memory_bytes", "num_gpu_blocks_override", "speculative_config", "quantization", "cpu_bfloat16"),
    *("kv_cache_dtype", "enable_lora", "max_loras", "max_lora_rank"),
    *("language_model_only", "limit_mm_per_prompt", "mm_processor_kwargs"),
    *("kv_offloading_size", "kv_offloading_dir", "kv_offloading_disk_size"),
}


def _terms(settings: WorkerSettings, files: ModelFiles, config: BaseModel) -> dict[str, str]:
    terms = {
        "Octavo": __version__,
        "--hf-overrides": json.dumps(files.overrides, sort_keys=True),
        "model config": hashlib.sha256(config.model_dump_json().encode()).hexdigest()[:12],
        "pooling": str(files.pooling),
        "model revision": files.commit or "(a folder)",
        "torch": importlib.metadata.version("torch"),
    }
    for name, value in settings.model_dump(include=_SHARED_SETTINGS).items():
        terms[f"--{name.replace('_', '-')}"] = "unset" if value is None else str(value)
    return terms


def _load(settings: WorkerSettings, group: Group) -> "Executor":
    files = ModelFiles.of_model(settings)
    group.invite()

    # Numba and torch read these as they load. They also take seconds, for which the health port must not wait.
    threads = settings.cpu_threads or max(usable_cores() // group.machine.size, 1)
    os.environ["NUMBA_NUM_THREADS"] = str(threads)
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # between steps, the gateway and the engine need the cores
    os.environ["TORCH_BLAS_PREFER_CUBLASLT"] = "1"
    from octavo_worker.models.registry import read_config
    from octavo_worker.startup.load import load

    config = read_config(files)
    config.check_divisible(size=settings.tensor_parallel_size, expert_parallel=settings.enable_expert_parallel)
    with loading.interlude("waiting for the other ranks"):
        group.meet(_terms(settings, files, config))
    return load(settings, files, config, group, threads)


def _work(settings: WorkerSettings, group: Group, vitals: Vitals) -> None:
    link = None  # which only rank 0 has
    if group.shard.rank == 0:
        check_link(settings.worker_address, settings.link_secret)
        check_free(settings.listening(settings.worker_address))
        link = EngineSocket(settings)
    with link.reporting_the_start() if link else contextlib.nullcontext():
        executor = _load(settings, group)
    from octavo_worker.link import EngineLoop, follow

    gc.freeze()
    report_ready()
    vitals.loaded = True
    # Every rank takes part in every step, so rank 0's progress speaks for all.
    progress = executor.runner.context.kernels.progress if link else None
    threading.Thread(target=vitals.watch, args=[progress, group.end], daemon=True).start()
    if link:
        EngineLoop(link, executor, group.relay, vitals).run()
    else:
        follow(group.relayed(), executor)
    group.end("the worker has drained", status=0)


def run(settings: WorkerSettings) -> None:
    group = Group(settings)
    vitals = Vitals(settings)

    def drain(*_: object) -> None:
        if not vitals.loaded:
            group.end(f"rank {group.shard.rank} was told to stop", status=0)
        if not vitals.draining:
            log.info("draining")
            vitals.drain()
            group.ask_leader_to_drain()

    group.on_drain = drain
    for signum in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signum, drain)
    try:
        if group.local_rank == 0:
            serve_status(settings.status_listening, vitals.is_live, vitals.is_ready)
        _work(settings, group, vitals)
    except StartupError as error:
        group.end(str(error))
    except Exception as error:
        if group.shard.size > 1:
            time.sleep(0.5)  # a failed collective is seldom the cause: let the group name the rank that died
        log.exception("rank %d failed", group.shard.rank)
        group.end(f"rank {group.shard.rank} failed: {first_line(error)}")
