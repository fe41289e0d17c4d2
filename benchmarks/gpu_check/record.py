"""The log and the figures, which are on disk as soon as they are known: a run may be cut off at any moment."""

import json
import threading
from collections import defaultdict, deque
from enum import StrEnum
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
_FIGURES = "figures: "  # starts a line of a stage's output
_LINES_SHOWN = 30  # of a stage that fails

Figures = dict[str, dict[str, Any]]  # by job, then by name


class Status(StrEnum):
    PASSED = "ok"
    FAILED = "FAILED"
    OUT_OF_TIME = "OUT OF TIME"
    NOT_RUN = "NOT RUN"  # no time was left
    ABSENT = "not installed"  # a peer


def report(**figures: object) -> None:
    """For a stage to call."""
    print(f"{_FIGURES}{json.dumps(figures, allow_nan=False)}\n", end="", flush=True)  # one write, beside other threads


class Record:
    def __init__(self, folder: Path, device: str, is_continued: bool) -> None:
        """If `is_continued`, it adds to what an earlier run on this kind of device left in the folder."""
        folder.mkdir(parents=True, exist_ok=True)
        saved = folder / "figures.json"
        earlier = json.loads(saved.read_text()) if is_continued and saved.exists() else {}
        if earlier.get("device") != device:
            earlier = {}
        self.has_passed = True
        self.figures: Figures = earlier.get("figures", {})
        self._folder = folder
        self._device = device
        self._log = (folder / "log.txt").open("a" if earlier else "w", buffering=1)
        self._outcomes: dict[str, dict[str, Any]] = earlier.get("stages", {})
        self._last_lines: dict[str, deque[str]] = defaultdict(lambda: deque(maxlen=_LINES_SHOWN))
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
            print(f"[{job}] {line}", file=self._log)
            self._last_lines[job].append(line)
            if line.startswith(_FIGURES):
                self.figures.setdefault(job, {}).update(json.loads(line.removeprefix(_FIGURES)))
                self._save()

    def end(self, job: str, status: Status, seconds: float) -> None:
        with self._lock:
            self.has_passed &= status in (Status.PASSED, Status.ABSENT)
            self._outcomes[job] = {"status": status, "seconds": round(seconds, 1)}
            self._save()
            self.say(f"{status:14}{job} ({seconds:.0f} s)")
            if status is not Status.PASSED:
                for line in self._last_lines[job]:
                    print(f"  {line}", flush=True)

    def _save(self) -> None:
        content = {"version": FORMAT_VERSION, "device": self._device, "stages": self._outcomes, "figures": self.figures}
        draft = self._folder / "figures.json.part"
        draft.write_text(json.dumps(content, indent=2) + "\n")
        draft.replace(self._folder / "figures.json")
