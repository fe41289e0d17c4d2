"""Checks the GPU path and measures it, with no network: `python -m benchmarks.gpu_check cuda|cpu`.

Each stage is a process of its own, so that a fault on the device ends only that stage. This one imports only the
standard library, so that it can say at once what is missing.
"""

import argparse
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from benchmarks.gpu_check import stages, summary
from benchmarks.gpu_check.record import Record, Status
from benchmarks.gpu_check.requirements import ROOT, missing_requirements

SECONDS = {"cuda": 465, "cpu": 3600}
CHECKS_SHARE = 0.4  # of that time, if timings follow them
MAX_JOBS = 14  # at once; each has a CUDA context and a model


def environment(device: str) -> dict[str, str]:
    """The checkout need not be installed."""
    packages = [ROOT, ROOT / "proto", ROOT / "runtime", ROOT / "sdk", *ROOT.glob("services/*")]
    path = os.pathsep.join([*map(str, packages), *filter(None, [os.environ.get("PYTHONPATH")])])
    return os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "OCTAVO_TEST_CUDA": "1" if device == "cuda" else ""}


def run(job: stages.Job, device: str, deadline: float, record: Record) -> None:
    start = time.monotonic()
    if job.peer and not find_spec(job.peer):
        record.end(job.title, Status.ABSENT, seconds=0)
        return
    if start >= deadline:
        record.end(job.title, Status.NOT_RUN, seconds=0)
        return
    record.begin(job.title)
    process = subprocess.Popen(
        [sys.executable, "-u", "-m", *job.arguments],
        cwd=ROOT,
        env=environment(device),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        process_group=0,
    )

    def end_its_processes() -> None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    def read() -> None:
        for line in process.stdout or ():
            record.add_line(job.title, line.rstrip("\n"))

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    try:
        seconds = min(deadline - start, job.time_share * SECONDS[device])
        status = Status.FAILED if process.wait(seconds) else Status.PASSED
    except subprocess.TimeoutExpired:
        status = Status.OUT_OF_TIME
    finally:
        end_its_processes()
    reader.join(timeout=5)
    record.end(job.title, status, seconds=time.monotonic() - start)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    parser.add_argument("device", choices=SECONDS)
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu-check", help="for log.txt and figures.json")
    parser.add_argument("--stages", nargs="*", choices=stages.NAMES, default=[], help="by default, all")
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    device = arguments.device
    chosen = arguments.stages or stages.NAMES
    start = time.monotonic()
    record = Record(arguments.out, device=device, is_continued=bool(arguments.stages))
    missing = missing_requirements()
    record.say(f"missing, so stages may fail: {', '.join(missing)}" if missing else "no package is missing")

    checks = [job for job in stages.checks(device) if job.stage in chosen]
    timings = [job for job in stages.timings(device) if job.stage in chosen]
    end = start + SECONDS[device]
    checks_end = start + CHECKS_SHARE * SECONDS[device] if timings else end

    run(stages.device_job(device), device=device, deadline=end, record=record)
    if not record.has_passed:
        return 1
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), MAX_JOBS)) as pool:  # they mostly compile
        list(pool.map(lambda job: run(job, device=device, deadline=checks_end, record=record), checks))
    for job in timings:
        run(job, device=device, deadline=end, record=record)
    record.say("\n".join(["", *summary.lines(record.figures), "", f"the log and the figures are in {arguments.out}"]))
    return 0 if record.has_passed else 1


if __name__ == "__main__":
    sys.exit(main())
