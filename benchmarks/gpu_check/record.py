"""The log and the figures, which are on disk as soon as they are known: a run may be cut off at any moment."""

import json
import textwrap
import threading
from collections import defaultdict, deque
from enum import StrEnum
from pathlib import Path
from typing import Any

FORMAT_VERSION = 2
# These start a line of a job's output, and JSON follows.
_FIGURES = "figures: "
_FAILURE = "failure: "
_LINES_SHOWN = 40  # of a job that does not pass

Figures = dict[str, dict[str, Any]]  # by job, then by name


class Status(StrEnum):
    PASSED = "ok"
    FAILED = "FAILED"
    OUT_OF_TIME = "OUT OF TIME"
    NOT_RUN = "NOT RUN"  # no time was left
    ABSENT = "not installed"  # a peer


def report(**figures: object) -> None:
    """For a job to call."""
    print(f"{_FIGURES}{json.dumps(figures, allow_nan=False)}\n", end="", flush=True)  # one write, beside other threads


def report_failure(text: str) -> None:
    """For a job that goes on afterwards. It is shown at once, and the job fails however it ends."""
    print(f"\n{_FAILURE}{json.dumps(text)}\n", end="", flush=True)  # pytest may have left a line open


class Record:
    def __init__(self, folder: Path, device: str, is_continued: bool) -> None:
        """If `is_continued`, it adds to what an earlier run on this kind of device left in the folder."""
        folder.mkdir(parents=True, exist_ok=True)
        saved = folder / "figures.json"
        earlier = json.loads(saved.read_text()) if is_continued and saved.exists() else {}
        if (earlier.get("version"), earlier.get("device")) != (FORMAT_VERSION, device):
            earlier = {}
        self.not_passed: list[str] = []  # this run's jobs
        self.figures: Figures = earlier.get("figures", {})
        self._folder = folder
        self._device = device
        self._log = (folder / "log.txt").open("a" if earlier else "w", buffering=1)
        self._outcomes: dict[str, dict[str, Any]] = earlier.get("stages", {})
        self._last_lines: dict[str, deque[str]] = defaultdict(lambda: deque(maxlen=_LINES_SHOWN))
        self._failures: dict[str, list[str]] = defaultdict(list)
        self._lock = threading.RLock()
        self._save()

    def begin(self, job: str) -> None:
        with self._lock:
            self.figures.pop(job, None)

    def say(self, text: str) -> None:
        with self._lock:
            print(text, flush=True)
            print(text, file=self._log)

    def add_line(self, job: str, line: str) -> None:
        with self._lock:
            if line.startswith(_FAILURE):
                self._add_failure(job, json.loads(line.removeprefix(_FAILURE)))
                return
            print(f"[{job}] {line}", file=self._log)
            self._last_lines[job].append(line)
            if line.startswith(_FIGURES):
                self.figures.setdefault(job, {}).update(json.loads(line.removeprefix(_FIGURES)))
                self._save()

    def end(self, job: str, status: Status, seconds: float, is_peer: bool) -> None:
        """A peer that is absent, or for which the time is too short, says nothing about Octavo."""
        with self._lock:
            failures = self._failures[job]
            if failures and status is Status.PASSED:
                status = Status.FAILED
            if status is Status.FAILED or not (status is Status.PASSED or is_peer):
                self.not_passed.append(job)
            self._outcomes[job] = {"status": status, "seconds": round(seconds, 1), "failures": failures}
            self._save()
            self.say(f"{status:14}{job} ({seconds:.0f} s)")
            if status is not Status.PASSED:
                for line in self._last_lines[job]:
                    print(f"  {line}", flush=True)

    def _add_failure(self, job: str, text: str) -> None:
        if text in self._failures[job]:
            return
        self._failures[job].append(text)
        self._outcomes[job] = {"status": Status.FAILED, "seconds": None, "failures": self._failures[job]}
        self._save()
        self.say(f"{'FAILURE':14}{job}\n{textwrap.indent(text, '  ')}")

    def _save(self) -> None:
        content = {"version": FORMAT_VERSION, "device": self._device, "stages": self._outcomes, "figures": self.figures}
        draft = self._folder / "figures.json.part"
        draft.write_text(json.dumps(content, indent=2) + "\n")
        draft.replace(self._folder / "figures.json")
