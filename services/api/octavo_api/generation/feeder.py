"""Submitting a call's jobs in a window, so that its size costs the engines nothing."""

import asyncio
from collections import deque
from collections.abc import Iterator

from octavo_api.fleet.fleet import Fleet
from octavo_api.fleet.job import Job, JobState

_BYTES_A_TURN = 1 << 20  # of the event loop


class Feeder:
    def __init__(self, fleet: Fleet, groups: Iterator[list[Job]]) -> None:
        """Each of `groups` has the jobs of one prompt. It is asked for only when the window has reached it."""
        self._fleet = fleet
        self._groups = groups
        self._unsubmitted: deque[Job] = deque()  # of the latest group
        self._is_exhausted = False
        self._submitted: set[Job] = set()  # and not yet ended
        self._submitted_bytes = 0

    def note_ended(self, job: Job) -> None:
        if job in self._submitted:
            self._submitted.remove(job)
            self._submitted_bytes -= job.choice.prepared.size

    def stop(self) -> None:
        self._is_exhausted = True
        self._groups = iter(())
        self._unsubmitted.clear()
        self._submitted.clear()

    def feed(self) -> None:
        """Fill the window."""
        if self._is_exhausted:
            return
        window = self._fleet.window(num_submitted=len(self._submitted))
        bytes_at_start = self._submitted_bytes
        while len(self._submitted) < window.jobs and self._submitted_bytes < window.size:
            turn_bytes_left = _BYTES_A_TURN - (self._submitted_bytes - bytes_at_start)
            if turn_bytes_left <= 0:
                asyncio.get_running_loop().call_soon(self.feed)
                return
            if not self._unsubmitted:
                self._unsubmitted.extend(next(self._groups, ()))
            if not self._unsubmitted:
                self._is_exhausted = True
                return
            self._submit(
                max_jobs=window.jobs - len(self._submitted),
                max_bytes=min(window.size - self._submitted_bytes, turn_bytes_left),
            )

    def _submit(self, max_jobs: int, max_bytes: int) -> None:
        size = self._unsubmitted[0].choice.prepared.size
        count = min(len(self._unsubmitted), max_jobs, max(max_bytes // size, 1))
        taken = [self._unsubmitted.popleft() for _ in range(count)]
        jobs = [job for job in taken if job.state is not JobState.ENDED]  # unless it was aborted meanwhile
        self._submitted.update(jobs)
        self._submitted_bytes += size * len(jobs)
        if jobs:
            self._fleet.submit(jobs)
