"""Checks the GPU path and measures it, with no network: `python -m benchmarks.gpu_check cuda|cpu`.

Each job is a process of its own, so that a fault on the device ends only that job. This one imports only the
standard library, so that it can say at once what is missing.
"""

import argparse
import math
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from benchmarks.gpu_check import stages, summary
from benchmarks.gpu_check.record import Record, Status
from benchmarks.gpu_check.requirements import ROOT, missing_requirements

MINUTES = {"cuda": 8, "cpu": 60}
SPARE_SECONDS = 15  # for starting and ending
CHECKS_SHARE = 0.85  # of the time, at most, if timings follow them
MEMORY_SHARE = 0.9  # of the GPU's, for the jobs' estimates
MAX_JOBS = 14  # at once; they mostly compile, each on one core


def environment(device: str) -> dict[str, str]:
    """The checkout need not be installed."""
    packages = [ROOT, ROOT / "proto", ROOT / "runtime", ROOT / "sdk", *ROOT.glob("services/*")]
    path = os.pathsep.join([*map(str, packages), *filter(None, [os.environ.get("PYTHONPATH")])])
    return os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "OCTAVO_TEST_CUDA": "1" if device == "cuda" else ""}


class Running:
    """A job's process, with all that it starts."""

    def __init__(self, job: stages.Job, device: str, deadline: float, record: Record) -> None:
        self.job = job
        self._record = record
        self._start = time.monotonic()
        self._deadline = min(deadline, self._start + job.max_seconds)
        record.begin(job.title)
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-m", *job.arguments],
            cwd=ROOT,
            env=environment(device),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            process_group=0,
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def is_over(self) -> bool:
        return self._process.poll() is not None or time.monotonic() >= self._deadline

    def end(self) -> None:
        status = {None: Status.OUT_OF_TIME, 0: Status.PASSED}.get(self._process.poll(), Status.FAILED)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._reader.join(timeout=1)
        self._record.end(self.job.title, status, seconds=time.monotonic() - self._start, is_peer=bool(self.job.peer))

    def _read(self) -> None:
        for line in self._process.stdout or ():
            self._record.add_line(self.job.title, line.rstrip("\n"))


def run(
    jobs: list[stages.Job], device: str, deadline: float, record: Record, at_once: int = 1, gib: float = math.inf
) -> None:
    """In order, but a job that does not fit in the memory that is left lets later ones pass."""
    waiting = list(jobs)
    running: list[Running] = []
    try:
        while running or (waiting and time.monotonic() < deadline):
            for each in [each for each in running if each.is_over()]:
                running.remove(each)
                each.end()
            free = gib - sum(each.job.gib for each in running)
            job = next((job for job in waiting if job.gib <= free or not running), None)
            if job is None or len(running) == at_once or time.monotonic() >= deadline:
                time.sleep(0.1)
                continue
            waiting.remove(job)
            if job.peer and not find_spec(job.peer):
                record.end(job.title, Status.ABSENT, seconds=0, is_peer=True)
            else:
                running.append(Running(job, device=device, deadline=deadline, record=record))
    finally:  # an interrupt does not reach their process groups
        for each in running:
            each.end()
    for job in waiting:
        record.end(job.title, Status.NOT_RUN, seconds=0, is_peer=bool(job.peer))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    parser.add_argument("device", choices=MINUTES)
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu-check", help="for log.txt and figures.json")
    parser.add_argument("--minutes", type=float, help="after which it stops itself; by default, 8 on a GPU")
    parser.add_argument("--stages", nargs="*", choices=stages.NAMES, default=[], help="in place of the default ones")
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    device = arguments.device
    chosen = stages.chosen(arguments.stages)
    start = time.monotonic()
    record = Record(arguments.out, device=device, is_continued=bool(arguments.stages))
    missing = missing_requirements()
    record.say(f"missing, so stages may fail: {', '.join(missing)}" if missing else "no package is missing")

    checks = [job for job in stages.checks(device) if job.stage in chosen]
    timings = [job for job in stages.timings(device) if job.stage in chosen]
    seconds = 60 * (arguments.minutes or MINUTES[device]) - SPARE_SECONDS
    end = start + seconds
    checks_end = start + CHECKS_SHARE * seconds if timings else end

    run([stages.device_job(device)], device=device, deadline=end, record=record)
    if record.not_passed:
        return 1
    gib = MEMORY_SHARE * record.figures["device"].get("free_bytes", math.inf) / 2**30
    at_once = min(len(os.sched_getaffinity(0)), MAX_JOBS)
    run(checks, device=device, deadline=checks_end, record=record, at_once=at_once, gib=gib)
    run(timings, device=device, deadline=end, record=record)
    verdict = f"NOT PASSED: {'; '.join(record.not_passed)}" if record.not_passed else "passed"
    record.say("\n".join(["", *summary.lines(record.figures), "", f"the log and the figures are in {arguments.out}"]))
    record.say(verdict)
    return 1 if record.not_passed else 0


if __name__ == "__main__":
    sys.exit(main())
