import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Collection, Iterator, Sequence
from typing import NoReturn

from octavo_api.errors import EngineUnavailableError, OverloadedError, PoisonedRequestError
from octavo_api.fleet import routing
from octavo_api.fleet.identity import ModelIdentity
from octavo_api.fleet.job import Job
from octavo_api.fleet.replica import Replica
from octavo_api.generation.prepared import Limits
from octavo_api.metrics import GatewayMetrics
from octavo_api.settings import FleetSettings
from octavo_proto import TRIAL_CRASHES
from octavo_proto import engine_pb2 as pb

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.5
_MAX_EARLY_REQUESTS = 1024  # before any engine has said how many it takes
_NONE_READY = "no engine is ready: the model is still loading, or a process has died"


async def fixed(addresses: Collection[str]) -> AsyncIterator[Collection[str]]:
    yield addresses


class Fleet:
    """Keeps every job on some replica until it ends: a job whose replica goes is moved, or held until one is ready."""

    def __init__(self, settings: FleetSettings, identity: ModelIdentity) -> None:
        self._settings, self._identity = settings, identity
        self.metrics = GatewayMetrics(next(iter(settings.served_model_name), identity.name))
        self.replicas: dict[str, Replica] = {}
        self._ready: list[Replica] = []
        self._route = routing.by_cache if settings.routing == "cache" else routing.round_robin()
        self._held: dict[Job, None] = {}  # in order
        self._limits: Limits | None = None
        self._settled = asyncio.Event()  # the limits are known, or never will be
        self.preparing = 0  # requests that were admitted and are not yet jobs
        self.draining = False
        self._closed_because: str | None = None
        self.metrics.held.set_function(lambda: len(self._held) + (0 if self._limits else self.preparing))
        self.metrics.replicas_ready.set_function(lambda: len(self._ready))

    @property
    def num_ready(self) -> int:
        return len(self._ready)

    async def run(self, addresses: AsyncIterator[Collection[str]]) -> None:
        """Stay connected to the engines at whichever addresses were given last."""
        connections: dict[str, asyncio.Task[NoReturn]] = {}
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._tick())
            async for wanted in addresses:
                for address in (new for new in wanted if new not in connections):
                    self.replicas[address] = replica = Replica(address, self._settings, self, self.metrics)
                    connections[address] = tasks.create_task(replica.connection.run())
                for address in connections.keys() - set(wanted):
                    connections.pop(address).cancel()
                    self.replicas.pop(address).disconnected("it is no longer listed")
                self.replicas_changed()

    def close(self, reason: str) -> None:
        """Fail every job, and all that come later."""
        self._closed_because = self._closed_because or reason
        self._settled.set()
        for job in [*self._held, *(job for replica in self.replicas.values() for job in replica.jobs.values())]:
            self._fail(job, EngineUnavailableError(reason))
        self.replicas_changed()

    def check_health(self) -> None:
        self.check_accepting()
        if not self._ready:
            raise EngineUnavailableError(self._closed_because or _NONE_READY)

    def check_accepting(self) -> None:
        if self.draining:
            raise EngineUnavailableError("the gateway is shutting down")

    async def limits(self) -> Limits:
        """Waits for the first engine, since a new gateway may well start while the workers load."""
        if not self._settled.is_set() and self._settings.failover:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._settled.wait(), self._settings.hold_timeout)
        if self._limits is None or self._closed_because:
            self.metrics.refused["unavailable"].inc()
            raise EngineUnavailableError(self._closed_because or _NONE_READY)
        return self._limits

    @contextlib.contextmanager
    def admission(self) -> Iterator[None]:
        """A place in the queue for a new request while it is prepared. Work that is already here is never refused."""
        self.check_accepting()
        if self._ready:
            room = sum(max(replica.info.max_requests - replica.num_requests, 0) for replica in self._ready)
        else:
            room = (self._limits.max_requests if self._limits else _MAX_EARLY_REQUESTS) - len(self._held)
        if self.preparing >= room:
            self.metrics.refused["overloaded"].inc()
            raise OverloadedError("the server's queue is full: try again shortly")
        self.preparing += 1
        try:
            yield
        finally:
            self.preparing -= 1

    def submit(self, jobs: Sequence[Job]) -> None:
        """Jobs with one prompt. They go to one replica, which then computes it once."""
        if not self._place(jobs):
            for job in jobs:
                self.hold(job)

    def withdraw(self, job: Job) -> None:
        job.paused = False
        self._held.pop(job, None)
        if job.address:
            self.replicas[job.address].withdraw(job)

    # What replicas call

    def objection(self, info: pb.Replica) -> str | None:
        return self._identity.objection(info)

    def replicas_changed(self) -> None:
        self._ready = [] if self._closed_because else [r for r in self.replicas.values() if r.is_ready]
        if not self._ready:
            return
        infos = [replica.info for replica in self._ready]
        self._limits = Limits(
            min(info.max_model_len for info in infos),
            min(info.vocab_size for info in infos),
            sum(info.max_requests for info in infos),
            all(info.schedules_by_priority for info in infos),
        )
        self._settled.set()
        if len(self.replicas) > 1 and self._settings.routing == "cache":
            for replica in self._ready:
                replica.watch_cache()
        self.retry_held()

    def retry_held(self) -> None:
        if not self._ready or not self._settings.failover:
            return
        for job in list(self._held):
            if self._place([job]):
                del self._held[job]
                log.debug("offering a held request to %s", job.address, extra={"request_id": job.request_id})
        for leaving in (replica for replica in self.replicas.values() if replica.draining):
            for job in [job for job in leaving.jobs.values() if any(r.can_take(job) for r in self._ready)]:
                leaving.withdraw(job)
                self._move(job, "drain", f"{leaving.address} is draining")

    def hold(self, job: Job) -> None:
        if self._closed_because or not self._settings.failover:
            self._fail(job, EngineUnavailableError(self._closed_because or _NONE_READY))
            return
        self._held[job] = None
        if not job.held_since:
            job.held_since = time.monotonic()
            log.info("holding a request, since %s", self._obstacle(job), extra={"request_id": job.request_id})

    def rescue(self, jobs: list[Job], crashed: bool, reason: str) -> None:
        for job in jobs:
            job.crashes += crashed
            if not self._settings.failover:
                self._fail(job, EngineUnavailableError(f"the request was lost: {reason}"))
            elif job.crashes > TRIAL_CRASHES:
                self._fail(job, PoisonedRequestError(f"{job.crashes} replicas crashed on this request"), "poisoned")
        self.replicas_changed()
        for job in jobs:
            if not job.family.failed:
                self._move(job, "crash" if crashed else "drain", reason)

    def _move(self, job: Job, kind: str, reason: str) -> None:
        self.metrics.moved[kind].inc()
        self.submit([job])
        place, tokens, extra = job.address or "the next replica", len(job.choice.tokens), {"request_id": job.request_id}
        log.info("moving a request to %s after %d tokens: %s", place, tokens, reason, extra=extra)

    def _place(self, jobs: Sequence[Job]) -> bool:
        able = {replica: replica.drawbacks(jobs[0]) for replica in self._ready if replica.can_take(jobs[0])}
        if not able or jobs[0].family.failed:
            return False
        fewest = min(able.values())
        replica, uncached = self._route([r for r in able if able[r] == fewest], jobs[0].choice.request)
        for job in jobs:
            replica.submit(job, uncached + len(job.choice.tokens) if job is jobs[0] else 0)
        return True

    def _awaits_its_trial(self, job: Job) -> bool:
        return any(replica.suits(job) for replica in self._ready)

    def _obstacle(self, job: Job) -> str:
        if self._awaits_its_trial(job):
            return "it must run apart from other suspects"
        return "no ready replica has its weights and context length" if self._ready else "no replica is ready"

    def _fail(self, job: Job, error: Exception, kind: str = "unavailable") -> None:
        self.withdraw(job)
        if not job.family.failed:
            job.family.failed = True
            self.metrics.refused[kind].inc()
            log.warning("failing a request: %s", error, extra={"request_id": job.request_id})
        job.choice.fail(error)

    async def _tick(self) -> NoReturn:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            now, timeout = time.monotonic(), self._settings.hold_timeout
            for job in list(self._held):
                if self._awaits_its_trial(job):  # that is a queue, which moves
                    job.held_since = now
                elif now - job.held_since > timeout:
                    self._fail(
                        job, EngineUnavailableError(f"{self._obstacle(job)} after {timeout:g} s (--hold-timeout)")
                    )
                job.choice.wake()  # its reader keeps the connection alive
            self.retry_held()
