"""Keeps every job on some replica until it ends: a job whose replica goes is moved, or held until one is ready."""

import asyncio
import logging
import time
from collections.abc import Collection, Sequence
from typing import NoReturn

from octavo_api.errors import EngineUnavailableError, PoisonedRequestError
from octavo_api.fleet import blame, routing
from octavo_api.fleet.control import Control
from octavo_api.fleet.job import Job, JobState
from octavo_api.fleet.metrics import GatewayMetrics
from octavo_api.fleet.replica import Replica
from octavo_api.fleet.roster import Roster
from octavo_api.settings import FleetSettings

log = logging.getLogger(__name__)
request_log = logging.getLogger("octavo_api.requests")

_TICK_SECONDS = 0.5


def _interrupted_first(jobs: Collection[Job]) -> list[Job]:
    """Those that were running go before those that were only queued, which could else take all the places.

    Trials go before both, so that no stream which could crash the replica runs beside them.
    """
    return sorted(jobs, key=lambda job: (not job.trial, not job.choice.tokens, not job.is_suspect))


class Placement:
    def __init__(self, settings: FleetSettings, roster: Roster, control: Control, metrics: GatewayMetrics) -> None:
        self.held: dict[Job, None] = {}  # an ordered set, oldest first
        self._settings = settings
        self._roster = roster
        self._control = control
        self._metrics = metrics
        self._route = routing.by_cache if settings.routing == "cache" else routing.round_robin()

    def submit(self, jobs: Sequence[Job]) -> None:
        """Jobs with one prompt. They go to one replica, which then computes it once."""
        if not self._place(jobs):
            for job in jobs:
                self._hold(job)

    def withdraw(self, job: Job) -> None:
        """End a job, wherever it is."""
        if job.is_on_replica:
            self._roster.replicas[job.address].withdraw(job, JobState.ENDED)
        elif job.state is JobState.HELD:
            del self.held[job]
        job.state = JobState.ENDED
        job.acquit()

    def fail_all(self, reason: str) -> None:
        on_replicas = [job for replica in self._roster.replicas.values() for job in replica.jobs.values()]
        for job in [*self.held, *on_replicas]:
            self._fail(job, EngineUnavailableError(reason))

    def follow_control(self) -> None:
        """After a change of the pause or the weights."""
        for job in self.held:  # a new wait begins
            job.held_since = time.monotonic()
        for replica in self._roster.replicas.values() if self._control.state.is_frozen else ():
            for job in list(replica.jobs.values()):
                replica.withdraw(job, JobState.UNPLACED)
                self._hold(job)
        self.retry_held()

    def retry_held(self) -> None:
        """Place the jobs that wait for a replica: those that are held, and those on one that is draining."""
        if not self._roster.ready:
            return
        for job in _interrupted_first(self.held):
            if self._place([job]):
                del self.held[job]
                request_log.debug("offering a held request to %s", job.address, extra={"request_id": job.request_id})
            elif self._awaits_its_trial(job):  # a replica may crash again before the next tick sees it
                job.held_since = time.monotonic()
        for replica in self._roster.replicas.values():
            if replica.draining and self._settings.failover:
                self._evacuate(replica)

    def fail_lost(self, jobs: list[Job], crashed: bool, reason: str) -> None:
        """Of the jobs of a replica that has gone, fail those that may not move."""
        if not self._settings.failover:
            for job in jobs:
                self._fail(job, EngineUnavailableError(f"the request was lost: {reason}"))
        elif crashed:
            for job in blame.judge(jobs):
                error = PoisonedRequestError(f"{job.crashes} replicas crashed on this request")
                self._fail(job, error, kind="poisoned")

    def move_survivors(self, jobs: list[Job], crashed: bool, reason: str) -> None:
        for job in _interrupted_first(jobs):
            if not job.siblings.failed:
                self._move(job, kind="crash" if crashed else "drain", reason=reason)

    def try_elsewhere(self, job: Job) -> bool:
        """Move a job whose adapter or images a replica could not load. False if none is left to try."""
        if not any(replica.suits(job) for replica in self._roster.ready):
            return False
        self._move(job, kind="load", reason="a replica could not load its adapter or an image")
        return True

    async def run(self) -> NoReturn:
        """Time out the held jobs, and offer the rest again."""
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            now = time.monotonic()
            for job in list(self.held):
                timeout, flags = self._settings.hold_timeout, "--hold-timeout"
                if self._change_in_the_way(job):
                    timeout, flags = self._settings.change_timeout, "--control-timeout and --hold-timeout"
                if now - job.held_since > timeout and not self._awaits_its_trial(job):  # that is a queue, which moves
                    problem = f"{self._obstacle(job)} after {timeout:g} s ({flags})"
                    self._fail(job, EngineUnavailableError(problem))
                job.choice.wake()  # its reader keeps the connection alive
            self.retry_held()

    def _place(self, jobs: Sequence[Job]) -> bool:
        """Submit jobs with one prompt to the best replica that can take them. False if none can."""
        first = jobs[0]
        drawbacks = {replica: replica.drawbacks(first) for replica in self._roster.ready if replica.can_take(first)}
        if not drawbacks or first.siblings.failed or self._control.keeps_waiting(first.siblings):
            return False
        fewest = min(drawbacks.values())
        candidates = [replica for replica in drawbacks if drawbacks[replica] == fewest]
        replica, uncached_prompt_tokens = self._route(candidates, first.choice.request)
        replica.submit(first, uncached_tokens=uncached_prompt_tokens + len(first.choice.tokens))
        for job in jobs[1:]:  # they find the first one's prompt in the cache
            replica.submit(job, uncached_tokens=0)
        return True

    def _hold(self, job: Job) -> None:
        if self._roster.closed_because or not (self._settings.failover or self._change_in_the_way(job)):
            self._fail(job, EngineUnavailableError(self._roster.why_none_is_ready()))
            return
        job.state = JobState.HELD
        self.held[job] = None
        job.held_since = time.monotonic()
        if not job.siblings.suspects:  # such a wait is a short one, and its move has been logged
            request_log.info("holding a request, since %s", self._obstacle(job), extra={"request_id": job.request_id})

    def _evacuate(self, draining: Replica) -> None:
        """Move the jobs that another replica can take. The rest finish where they are."""
        ready = self._roster.ready
        movable = [job for job in draining.jobs.values() if any(replica.can_take(job) for replica in ready)]
        for job in movable:
            draining.withdraw(job, JobState.UNPLACED)
            self._move(job, kind="drain", reason=f"{draining.address} is draining")

    def _move(self, job: Job, kind: str, reason: str) -> None:
        self._metrics.moved[kind].inc()
        self.submit([job])
        job.note_move(reason=kind)
        request_log.info(
            "moving a request to %s after %d tokens: %s",
            job.address if job.is_on_replica else "the next replica",
            len(job.choice.tokens),
            reason,
            extra={"request_id": job.request_id, "completion_tokens": len(job.choice.tokens)},
        )

    def _fail(self, job: Job, error: Exception, kind: str = "unavailable") -> None:
        self.withdraw(job)
        if not job.siblings.failed:  # a call is counted and logged once, however many jobs it has
            job.siblings.failed = True
            self._metrics.refused[kind].inc()
            log.warning("failing a request: %s", error, extra={"request_id": job.request_id})
        job.choice.fail(error)

    def _awaits_its_trial(self, job: Job) -> bool:
        """For a held job. If a replica suits it, then only suspects can be keeping it out."""
        ready = self._roster.ready
        return not self._control.keeps_waiting(job.siblings) and any(replica.suits(job) for replica in ready)

    def _change_in_the_way(self, job: Job) -> str | None:
        """Why a job must wait, if that is an administrator's doing."""
        if self._control.keeps_waiting(job.siblings):
            return "the server is asleep" if self._control.state.asleep else "the server is paused"
        if any(replica.is_changing_for(job) for replica in self._roster.ready):
            return "the replicas are waking up or changing their weights"
        return None

    def _obstacle(self, job: Job) -> str:
        """Why a job is held."""
        if change := self._change_in_the_way(job):
            return change
        if not self._roster.ready:
            return self._roster.problem() or "no replica is ready"
        if self._awaits_its_trial(job):
            return "the suspects of a crash must be tried first"
        return self._roster.unmet(job.needs) or "no ready replica has its weights and context length"
