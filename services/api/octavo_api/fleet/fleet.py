import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence
from typing import NoReturn

from octavo_api.errors import EngineUnavailableError, OverloadedError, PoisonedRequestError
from octavo_api.fleet import blame, routing
from octavo_api.fleet.calls import Calls, Window
from octavo_api.fleet.connection import LinkTls
from octavo_api.fleet.control import POLL_SECONDS, Control
from octavo_api.fleet.control_link import ControlLink
from octavo_api.fleet.identity import ModelIdentity
from octavo_api.fleet.job import Job, JobState
from octavo_api.fleet.metrics import GatewayMetrics
from octavo_api.fleet.replica import Replica
from octavo_api.requests.prepared import Limits
from octavo_api.settings import FleetSettings

log = logging.getLogger(__name__)
request_log = logging.getLogger("octavo_api.requests")

_TICK_SECONDS = 0.5
_LEARNING_SECONDS = 1  # how long a new gateway waits for the control state of an engine that does not answer
_MAX_EARLY_REQUESTS = 1024  # before any engine has said how many it takes
_WINDOW_BYTES = 16 << 20  # for each replica; an engine holds up to twenty times as much for them
_NONE_READY = "no engine is ready: the model is still loading, or a process has died"


async def fixed(addresses: Collection[str]) -> AsyncIterator[Collection[str]]:
    """For `Fleet.run`: addresses that never change."""
    yield addresses


def _interrupted_first(jobs: Collection[Job]) -> list[Job]:
    """Those that were running go before those that were only queued, which could else take all the places.

    Trials go before both, so that no stream which could crash the replica runs beside them.
    """
    return sorted(jobs, key=lambda job: (not job.trial, not job.choice.tokens, not job.is_suspect))


class Fleet:
    """Keeps every job on some replica until it ends: a job whose replica goes is moved, or held until one is ready."""

    def __init__(
        self,
        settings: FleetSettings,
        identity: ModelIdentity,
        tls: LinkTls | None = None,
        may_sleep: bool = False,
        is_on_kubernetes: bool = False,
    ) -> None:
        self._tls = tls
        self._may_sleep = may_sleep
        self._is_on_kubernetes = is_on_kubernetes
        self._waking_since: float | None = None  # when its first engine was listed, until one is ready
        self._num_early = 0  # requests that wait in `limits` for the first engine, before they are jobs
        self._settings = settings
        self.identity = identity
        self.metrics = GatewayMetrics(model_name=next(iter(settings.served_model_name), identity.name))
        self.replicas: dict[str, Replica] = {}  # by address
        self._ready: list[Replica] = []
        self._route = routing.by_cache if settings.routing == "cache" else routing.round_robin()
        self._held: dict[Job, None] = {}  # an ordered set, oldest first
        self._limits: Limits | None = None
        self._limits_settled = asyncio.Event()  # they are known, or never will be
        self.calls = Calls()
        self.control = Control(owner=self, timeout=settings.control_timeout)
        self.change_timeout = settings.control_timeout + settings.hold_timeout
        self._is_learning = False  # at its start, until it has heard from every engine
        self._window = Window(jobs=0, size=0)  # which the calls with several jobs share
        self.draining = False
        self._closed_because: str | None = None
        self.metrics.held.set_function(lambda: len(self._held) + self._num_early)
        self.metrics.replicas_ready.set_function(lambda: self.num_ready)
        self.metrics.idle.set_function(self._idle_seconds)
        self.metrics.asleep.set_function(lambda: self.is_asleep)
        self.metrics.paused.set_function(lambda: self.control.state.pause is not None)

    @property
    def num_ready(self) -> int:
        return len(self._ready)

    @property
    def loading(self) -> str:
        """The stages of the replicas that are starting."""
        return "; ".join(sorted({replica.loading for replica in self.replicas.values() if replica.loading}))

    @property
    def is_accepting(self) -> bool:
        return not self.draining and not self._objection_to_all()

    @property
    def is_asleep(self) -> bool:
        """Scaled to zero, or waking and not yet overdue."""
        since = self._waking_since
        is_waking = since is not None and time.monotonic() - since < self._settings.hold_timeout
        return self._may_sleep and (is_waking or not self.replicas)

    async def run(self, addresses: AsyncIterator[Collection[str]]) -> None:
        """Stay connected to the engines at whichever addresses were given last."""
        connections: dict[str, asyncio.Task[NoReturn]] = {}
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._tick())
            tasks.create_task(self.control.run())
            async for wanted in addresses:
                if wanted and not connections:
                    self._waking_since = time.monotonic()
                    if self._limits is None:
                        self._is_learning = True
                        tasks.create_task(self._learn())
                for address in wanted:
                    if address not in connections:
                        replica = Replica(address, self._settings, owner=self, metrics=self.metrics, tls=self._tls)
                        self.replicas[address] = replica
                        connections[address] = tasks.create_task(replica.connection.run())
                for address in connections.keys() - set(wanted):
                    connections.pop(address).cancel()
                    unlisted = self.replicas.pop(address)
                    unlisted.stream_ended()
                    unlisted.disconnected("it is no longer listed")
                self.replicas_changed()

    def close(self, reason: str) -> None:
        """Fail every job, and all that come later."""
        self._closed_because = self._closed_because or reason
        self._limits_settled.set()
        on_replicas = [job for replica in self.replicas.values() for job in replica.jobs.values()]
        for job in [*self._held, *on_replicas]:
            self._fail(job, EngineUnavailableError(reason))
        for replica in self.replicas.values():
            replica.stream_ended()
        self.replicas_changed()

    def check_health(self) -> None:
        self.check_accepting()
        if not (self._ready or self.is_asleep):
            raise EngineUnavailableError(self._why_none_is_ready())

    def check_accepting(self) -> None:
        if self.draining:
            raise EngineUnavailableError("the gateway is shutting down")
        if objection := self._objection_to_all():
            raise EngineUnavailableError(objection)

    def check_needs(self, needs: frozenset[str]) -> None:
        """Refuse a new request that no ready replica can serve: holding it would be waiting for new flags."""
        if problem := self._unmet(needs):
            self.metrics.refused["unavailable"].inc()
            raise EngineUnavailableError(f"{problem}: the workers have other flags than this gateway")

    def _idle_seconds(self) -> float:
        is_loading = self._waking_since is not None and bool(self.replicas)
        return 0 if self._num_early or is_loading else self.calls.idle_seconds

    @property
    def known_limits(self) -> Limits | None:
        return self._limits

    async def limits(self) -> Limits:
        """Waits for the first engine, since a new gateway may well start while the workers load."""
        if not self._limits_settled.is_set() and self._settings.failover:
            self._num_early += 1
            try:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._limits_settled.wait(), timeout=self._settings.hold_timeout)
            finally:
                self._num_early -= 1
        if self._limits is None or self._closed_because:
            self.metrics.refused["unavailable"].inc()
            raise EngineUnavailableError(self._why_none_is_ready())
        return self._limits

    @property
    def is_informed(self) -> bool:
        """Whether it has had the engines' control state."""
        return self._limits is not None or bool(self._members())

    async def until_informed(self) -> None:
        await self._wait_for_engines(lambda: self.is_informed)

    async def members(self) -> list[Replica]:
        """The replicas that an administrator's change must reach. It waits for one."""
        await self._wait_for_engines(lambda: bool(self._members()))
        return self._members()

    @contextlib.contextmanager
    def admission(self, tenant: str = "") -> Iterator[None]:
        """A place in the queue for a new request while it is prepared. Work that is already here is never refused."""
        self.check_accepting()
        if self._is_full() and not self.calls.is_crowded_out(tenant):
            self.metrics.refused["overloaded"].inc()
            raise OverloadedError("the server's queue is full: try again shortly")
        self.calls.add(tenant)
        try:
            yield
        finally:
            self.calls.remove(tenant)

    def window(self, num_submitted: int) -> Window:
        """For a call that has this many jobs with the fleet: its share, or all that the others leave unused."""
        share = self.calls.share_of(self._window)
        in_use = len(self._held) + sum(len(replica.jobs) for replica in self._ready)
        used_by_others = max(in_use - num_submitted, 0)
        return share._replace(jobs=max(share.jobs, self._window.jobs - used_by_others))

    def submit(self, jobs: Sequence[Job]) -> None:
        """Jobs with one prompt. They go to one replica, which then computes it once."""
        if not self._place(jobs):
            for job in jobs:
                self._hold(job)

    def withdraw(self, job: Job) -> None:
        """End a job, wherever it is."""
        if job.is_on_replica:
            self.replicas[job.address].withdraw(job, JobState.ENDED)
        elif job.state is JobState.HELD:
            del self._held[job]
        job.state = JobState.ENDED
        job.acquit()

    # What the control calls

    def control_links(self) -> list[ControlLink]:
        return [replica.control_link for replica in self.replicas.values()]

    def rules_changed(self) -> None:
        for job in self._held:  # a new wait begins
            job.held_since = time.monotonic()
        for replica in self.replicas.values() if self.control.state.is_frozen else ():
            for job in list(replica.jobs.values()):
                replica.withdraw(job, JobState.UNPLACED)
                self._hold(job)
        self.retry_held()

    # What replicas call

    def replicas_changed(self) -> None:
        self._ready = [replica for replica in self._members() if replica.is_ready]
        if not self._ready:
            return
        if self._waking_since is not None:  # the quiet time begins only now
            self._waking_since = None
            self.calls.note_activity()
        infos = [replica.info for replica in self._ready]
        self._limits = Limits(
            max_model_len=min(info.max_model_len for info in infos),
            vocab_size=min(info.vocab_size for info in infos),
            max_requests=sum(info.max_requests for info in infos),
            schedules_by_priority=all(info.schedules_by_priority for info in infos),
            vector_size=infos[0].vector_size,
            experts_shape=min(tuple(info.experts_shape) for info in infos),
        )
        self._limits_settled.set()
        # Twice the batch, so that an engine always has the next requests at hand.
        window_jobs = sum(2 * info.max_running for info in infos)
        self._window = Window(jobs=window_jobs, size=_WINDOW_BYTES * len(infos))
        if len(self.replicas) > 1 and self._settings.routing == "cache":
            for replica in self._ready:
                replica.watch_cache()
        self.retry_held()

    def retry_held(self) -> None:
        """Place the jobs that wait for a replica: those that are held, and those on one that is draining."""
        if not self._ready:
            return
        for job in _interrupted_first(self._held):
            if self._place([job]):
                del self._held[job]
                request_log.debug("offering a held request to %s", job.address, extra={"request_id": job.request_id})
            elif self._awaits_its_trial(job):  # a replica may crash again before the next tick sees it
                job.held_since = time.monotonic()
        for replica in self.replicas.values():
            if replica.draining and self._settings.failover:
                self._evacuate(replica)

    def rescue(self, jobs: list[Job], crashed: bool, reason: str) -> None:
        """Move the jobs of a replica that has gone. Failures come first, since one ends its siblings too."""
        if not self._settings.failover:
            for job in jobs:
                self._fail(job, EngineUnavailableError(f"the request was lost: {reason}"))
        elif crashed:
            for job in blame.judge(jobs):
                error = PoisonedRequestError(f"{job.crashes} replicas crashed on this request")
                self._fail(job, error, kind="poisoned")
        self.replicas_changed()
        for job in _interrupted_first(jobs):
            if not job.siblings.failed:
                self._move(job, kind="crash" if crashed else "drain", reason=reason)

    def try_elsewhere(self, job: Job) -> bool:
        """Move a job whose adapter or images a replica could not load. False if none is left to try."""
        if not any(replica.suits(job) for replica in self._ready):
            return False
        self._move(job, kind="load", reason="a replica could not load its adapter or an image")
        return True

    def _members(self) -> list[Replica]:
        if self._closed_because or self._is_learning:
            return []
        return [replica for replica in self.replicas.values() if replica.is_member]

    async def _learn(self) -> None:
        """Serve nothing until each engine has told its control state, since one that has just restarted has none."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LEARNING_SECONDS):
                while not all(link.is_open for link in self.control_links()):
                    await asyncio.sleep(POLL_SECONDS)
        self._is_learning = False
        self.replicas_changed()

    async def _wait_for_engines(self, condition: Callable[[], bool]) -> None:
        """It counts as a held request, which wakes a deployment that has scaled to zero."""
        deadline = time.monotonic() + self._settings.hold_timeout
        self._num_early += 1
        try:
            while not condition():
                if self._closed_because or self._objection_to_all() or time.monotonic() >= deadline:
                    raise EngineUnavailableError(self._why_none_is_ready())
                await asyncio.sleep(_TICK_SECONDS / 10)
        finally:
            self._num_early -= 1

    def _why_none_is_ready(self) -> str:
        return self._closed_because or self._objection_to_all() or self._problem() or _NONE_READY

    def _problem(self) -> str | None:
        """Any client may read this, so it does not quote the replica, which names paths."""
        if any(replica.info.condition.problem for replica in self._members()):
            return "no replica has caught up with an administrator's change, and the engines' logs say why"
        return f"no replica is ready: the model is loading ({self.loading})" if self.loading else None

    def _hold(self, job: Job) -> None:
        if self._closed_because or not (self._settings.failover or self._change_in_the_way(job)):
            self._fail(job, EngineUnavailableError(self._why_none_is_ready()))
            return
        job.state = JobState.HELD
        self._held[job] = None
        job.held_since = time.monotonic()
        if not job.siblings.suspects:  # such a wait is a short one, and its move has been logged
            request_log.info("holding a request, since %s", self._obstacle(job), extra={"request_id": job.request_id})

    def _is_full(self) -> bool:
        max_calls = self._limits.max_requests if self._limits else _MAX_EARLY_REQUESTS
        return self.calls.total + sum(replica.other_calls for replica in self._ready) >= max_calls

    def _objection_to_all(self) -> str | None:
        """Why waiting for an engine would be in vain. One that has served before is worth the wait."""
        if self._ready:
            return None
        replicas = list(self.replicas.values())  # a copy, since the status thread calls this too
        if self._is_on_kubernetes:  # there, an upgrade is about to replace an engine of another protocol
            replicas = [replica for replica in replicas if not replica.has_other_protocol]
        objections = [replica.objection for replica in replicas if replica.objection]
        if objections and (self._limits is None or len(objections) == len(replicas)):
            return f"this gateway refuses every engine that it has met, since {objections[0]}"
        return None

    def _evacuate(self, draining: Replica) -> None:
        """Move the jobs that another replica can take. The rest finish where they are."""
        movable = [job for job in draining.jobs.values() if any(replica.can_take(job) for replica in self._ready)]
        for job in movable:
            draining.withdraw(job, JobState.UNPLACED)
            self._move(job, kind="drain", reason=f"{draining.address} is draining")

    def _move(self, job: Job, kind: str, reason: str) -> None:
        self.metrics.moved[kind].inc()
        self.submit([job])
        job.note_move(reason=kind)
        request_log.info(
            "moving a request to %s after %d tokens: %s",
            job.address if job.is_on_replica else "the next replica",
            len(job.choice.tokens),
            reason,
            extra={"request_id": job.request_id, "completion_tokens": len(job.choice.tokens)},
        )

    def _place(self, jobs: Sequence[Job]) -> bool:
        """Submit jobs with one prompt to the best replica that can take them. False if none can."""
        first = jobs[0]
        drawbacks = {replica: replica.drawbacks(first) for replica in self._ready if replica.can_take(first)}
        if not drawbacks or first.siblings.failed or self.control.keeps_waiting(first.siblings):
            return False
        fewest = min(drawbacks.values())
        candidates = [replica for replica in drawbacks if drawbacks[replica] == fewest]
        replica, uncached_prompt_tokens = self._route(candidates, first.choice.request)
        replica.submit(first, uncached_tokens=uncached_prompt_tokens + len(first.choice.tokens))
        for job in jobs[1:]:  # they find the first one's prompt in the cache
            replica.submit(job, uncached_tokens=0)
        return True

    def _awaits_its_trial(self, job: Job) -> bool:
        """For a held job. If a replica suits it, then only suspects can be keeping it out."""
        return not self.control.keeps_waiting(job.siblings) and any(replica.suits(job) for replica in self._ready)

    def _change_in_the_way(self, job: Job) -> str | None:
        """Why a job must wait, if that is an administrator's doing."""
        if self.control.keeps_waiting(job.siblings):
            return "the server is asleep" if self.control.state.asleep else "the server is paused"
        if any(replica.is_changing_for(job) for replica in self._ready):
            return "the replicas are waking up or changing their weights"
        return None

    def _obstacle(self, job: Job) -> str:
        """Why a job is held."""
        if change := self._change_in_the_way(job):
            return change
        if not self._ready:
            return self._problem() or "no replica is ready"
        if self._awaits_its_trial(job):
            return "the suspects of a crash must be tried first"
        return self._unmet(job.needs) or "no ready replica has its weights and context length"

    def _unmet(self, needs: frozenset[str]) -> str | None:
        """If replicas are ready and none takes all of `needs`, what the nearest lacks, in words."""
        missing = min((needs - replica.takes for replica in self._ready), key=len, default=None)
        return f"no ready replica takes {' and '.join(sorted(missing))}" if missing else None

    def _fail(self, job: Job, error: Exception, kind: str = "unavailable") -> None:
        self.withdraw(job)
        if not job.siblings.failed:  # a call is counted and logged once, however many jobs it has
            job.siblings.failed = True
            self.metrics.refused[kind].inc()
            log.warning("failing a request: %s", error, extra={"request_id": job.request_id})
        job.choice.fail(error)

    async def _tick(self) -> NoReturn:
        """Time out the held jobs, and offer the rest again."""
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            now = time.monotonic()
            for job in list(self._held):
                timeout, flags = self._settings.hold_timeout, "--hold-timeout"
                if self._change_in_the_way(job):
                    timeout, flags = self.change_timeout, "--control-timeout and --hold-timeout"
                if now - job.held_since > timeout and not self._awaits_its_trial(job):  # that is a queue, which moves
                    problem = f"{self._obstacle(job)} after {timeout:g} s ({flags})"
                    self._fail(job, EngineUnavailableError(problem))
                job.choice.wake()  # its reader keeps the connection alive
            self.retry_held()
