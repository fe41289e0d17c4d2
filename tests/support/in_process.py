"""A worker's runner in this process, driven by the real scheduler with no sockets between."""

from collections import deque

from octavo_engine.request import Request
from octavo_engine.scheduling.scheduler import Scheduler
from octavo_runtime.model_files import ModelFiles
from octavo_worker.models.registry import read_config
from octavo_worker.parallel.group import Group
from octavo_worker.settings import WorkerSettings
from octavo_worker.startup import load as startup
from tests.support.outputs import each_output


def load_executor(model, **flags):
    settings = WorkerSettings(model=str(model), **flags)
    files = ModelFiles.of_model(settings)
    return startup.load(settings, files, read_config(files), Group(settings), threads=settings.cpu_threads or 2)


def load(model, **flags):
    executor = load_executor(model, **flags)
    return executor.runner, executor.info


def generate(worker, requests):
    """The outputs for each (prompt, max_tokens, sampling), with two steps in flight."""
    runner, info = worker
    runner.reset()
    scheduler, in_flight, outputs = Scheduler(info.capacity, prefix_caching=False), deque(), [[] for _ in requests]
    for index, (prompt, max_tokens, sampling) in enumerate(requests):
        scheduler.add(Request(index, list(prompt), len(prompt), len(prompt) + max_tokens, sampling))
    while scheduler.requests:
        while len(in_flight) < 2 and (step := scheduler.schedule()):
            in_flight.append(runner.launch(step))
        for output in each_output(scheduler.update(in_flight.popleft().wait())):
            outputs[output.request_id].append(output)
    return outputs
