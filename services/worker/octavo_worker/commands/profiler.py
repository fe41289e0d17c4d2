"""Records steps with torch's profiler, and writes them in Chrome's trace format, which Perfetto opens."""

import gzip
import logging
import os
import socket
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from torch.autograd.profiler import profile, record_function

from octavo_proto.steps import StartProfile, Step
from octavo_runtime.errors import StartupError
from octavo_runtime.logs import logs_json
from octavo_runtime.settings import ProfilerConfig
from octavo_worker.kernels.interface import KernelTime
from octavo_worker.step.parts import PendingResult
from octavo_worker.step.runner import Runner

log = logging.getLogger(__name__)

# Ending a profile holds the GIL for some microseconds an event, which must stay well within --stall-timeout.
MAX_STEPS = 200
MAX_TRACE_BYTES = 256 << 20  # before compression
_KERNELS_THREAD = 1  # a track of their own, as a GPU's stream has


@dataclass
class _Profile:
    recorder: profile
    prefix: str
    steps_to_skip: int
    steps_left: int
    kernel_times: list[KernelTime] = field(default_factory=list)
    is_recording: bool = False


class Profiler:
    """`launch` and `stop` are for the steps' thread, and the rest for that of the commands."""

    def __init__(self, runner: Runner, config: ProfilerConfig, rank: int) -> None:
        self._runner = runner
        self._kernels = runner.context.kernels
        self._config = config
        self._folder = Path(config.torch_profiler_dir).expanduser().absolute()
        self._rank = rank
        self._profile: _Profile | None = None  # from its start until it is written
        if logs_json():  # torch would write lines of its own among them
            os.environ.setdefault("KINETO_LOG_LEVEL", "6")

    def launch(self, step: Step) -> PendingResult:
        """The runner's, with the step in the profile if there is one."""
        current = self._profile
        if current is None or not current.steps_left:
            return self._runner.launch(step)
        if current.steps_to_skip:
            current.steps_to_skip -= 1
            return self._runner.launch(step)
        if not current.is_recording:
            current.is_recording = True
            current.recorder.__enter__()
            self._kernels.time_kernels(current.kernel_times)
        with record_function(f"step: {len(step.counts)} requests, {sum(step.counts.values())} tokens"):
            pending = self._runner.launch(step)
        current.steps_left -= 1
        if not current.steps_left:
            self.stop()
        return pending

    def stop(self) -> None:
        if current := self._profile:
            current.steps_left = 0
            if current.is_recording:
                current.is_recording = False
                self._kernels.time_kernels(None)
                current.recorder.__exit__(None, None, None)

    def check(self) -> None:
        if not self._config.profiler:
            raise StartupError("the worker has no profiler: start it with --profiler-config")
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._folder).close()
        except OSError as error:
            raise StartupError(f"cannot write traces to {self._folder}: {error.strerror}") from None

    def start(self, start: StartProfile) -> None:
        """As in vLLM, a second start changes nothing."""
        config = self._config
        delay = config.delay_iterations if start.delay_iterations is None else start.delay_iterations
        most = config.max_iterations if start.max_iterations is None else start.max_iterations
        device = "cuda" if self._kernels.device.type == "cuda" else None
        shapes = config.torch_profiler_record_shapes
        self._profile = self._profile or _Profile(
            profile(use_kineto=True, use_device=device, record_shapes=shapes),
            prefix=start.profile_prefix or "octavo",
            steps_to_skip=delay,
            steps_left=min(most or MAX_STEPS, MAX_STEPS),
        )

    def write(self) -> str:
        """After `stop`. Returns the file's path, or nothing if no step was recorded."""
        stopped, self._profile = self._profile, None
        if stopped is None or stopped.recorder.kineto_results is None:
            return ""
        self.check()
        with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
            stopped.recorder.export_chrome_trace(f"{scratch}/torch.json")
            trace = _completed(Path(scratch, "torch.json").read_bytes(), stopped.kernel_times)
        is_zipped = self._config.torch_profiler_use_gzip
        writer = f"{socket.gethostname()}_{os.getpid()}_rank{self._rank}"
        path = self._folder / f"{stopped.prefix}_{writer}.{time.time_ns()}.pt.trace.json{'.gz' * is_zipped}"
        path.write_bytes(gzip.compress(trace, compresslevel=3) if is_zipped else trace)
        log.info("wrote the trace %s", path)
        return str(path)


class _Event(msgspec.Struct):
    ph: str
    ts: float = 0  # microseconds since the trace's base time


def _completed(from_torch: bytes, kernel_times: list[KernelTime]) -> bytes:
    """With the kernels that torch cannot see, and without the latest events if there are too many."""
    trace = msgspec.json.decode(from_torch, type=dict[str, msgspec.Raw])
    events = msgspec.json.decode(trace.pop("traceEvents"), type=list[msgspec.Raw])
    base = msgspec.json.decode(trace["baseTimeNanoseconds"], type=int)
    track = {"pid": os.getpid(), "tid": _KERNELS_THREAD}
    added: list[object] = [
        {"ph": "X", "cat": "kernel", "name": name, "ts": (start - base) / 1000, "dur": (end - start) / 1000, **track}
        for name, start, end in kernel_times
    ]
    if added:
        added.append({"ph": "M", "name": "thread_name", "args": {"name": "CPU kernels"}, **track})
    events += (msgspec.Raw(msgspec.json.encode(event)) for event in added)

    def moment(event: msgspec.Raw) -> tuple[bool, float]:
        parsed = msgspec.json.decode(event, type=_Event)
        return parsed.ph != "M", parsed.ts  # the tracks' names come first

    events.sort(key=moment)
    excess = (
        len(msgspec.json.encode(trace | {"traceEvents": []})) + sum(map(len, events)) + len(events) - MAX_TRACE_BYTES
    )
    if excess > 0:
        log.warning("the trace is cut short at %d MiB", MAX_TRACE_BYTES >> 20)
    while excess > 0:
        excess -= len(events.pop()) + 1
    return msgspec.json.encode(trace | {"traceEvents": events})
