import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from typing import NoReturn

from octavo_api.errors import EngineUnavailableError, OverloadedError
from octavo_api.fleet.calls import Calls, Window
from octavo_api.fleet.connection import LinkTls
from octavo_api.fleet.control import POLL_SECONDS, Control
from octavo_api.fleet.control_link import ControlLink
from octavo_api.fleet.identity import ModelIdentity
from octavo_api.fleet.job import Job
from octavo_api.fleet.metrics import GatewayMetrics
from octavo_api.fleet.placement import Placement
from octavo_api.fleet.replica import Replica
from octavo_api.fleet.roster import Roster
from octavo_api.requests.prepared import Limits
from octavo_api.settings import FleetSettings

_ENGINE_POLL_SECONDS = 0.05
_LEARNING_SECONDS = 1  # how long a new gateway waits for the control state of an engine that does not answer
_MAX_EARLY_REQUESTS = 1024  # before any engine has said how many it takes
_WINDOW_BYTES = 16 << 20  # for each replica; an engine holds up to twenty times as much for them


async def fixed(addresses: Collection[str]) -> AsyncIterator[Collection[str]]:
    """For `Fleet.run`: addresses that never change."""
    yield addresses


class Fleet:
    """Stays connected to one model's engines, and admits as many calls as they take. `placement` places the jobs."""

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
        self._waking_since: float | None = None  # when its first engine was listed, until one is ready
        self._num_early = 0  # requests that wait in `limits` for the first engine, before they are jobs
        self._settings = settings
        self.identity = identity
        self.metrics = GatewayMetrics(model_name=next(iter(settings.served_model_name), identity.name))
        self._roster = Roster(is_on_kubernetes)
        self.replicas = self._roster.replicas
        self._limits: Limits | None = None
        self._limits_settled = asyncio.Event()  # they are known, or never will be
        self.calls = Calls()
        self.control = Control(owner=self, timeout=settings.control_timeout)
        self.placement = Placement(settings, self._roster, self.control, self.metrics)
        self.change_timeout = settings.change_timeout
        self._window = Window(jobs=0, size=0)  # which the calls with several jobs share
        self.draining = False
        self.metrics.held.set_function(lambda: len(self.placement.held) + self._num_early)
        self.metrics.replicas_ready.set_function(lambda: self.num_ready)
        self.metrics.idle.set_function(self._idle_seconds)
        self.metrics.asleep.set_function(lambda: self.is_asleep)
        self.metrics.paused.set_function(lambda: self.control.state.pause is not None)

    @property
    def num_ready(self) -> int:
        return len(self._roster.ready)

    @property
    def loading(self) -> str:
        return self._roster.loading

    @property
    def is_accepting(self) -> bool:
        return not self.draining and not self._roster.objection_to_all()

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
            tasks.create_task(self.placement.run())
            tasks.create_task(self.control.run())
            async for wanted in addresses:
                if wanted and not connections:
                    self._waking_since = time.monotonic()
                    if self._limits is None:
                        self._roster.is_learning = True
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
        self._roster.closed_because = self._roster.closed_because or reason
        self._limits_settled.set()
        self.placement.fail_all(reason)
        for replica in self.replicas.values():
            replica.stream_ended()
        self.replicas_changed()

    def check_health(self) -> None:
        self.check_accepting()
        if not (self._roster.ready or self.is_asleep):
            raise EngineUnavailableError(self._roster.why_none_is_ready())

    def check_accepting(self) -> None:
        if self.draining:
            raise EngineUnavailableError("the gateway is shutting down")
        if objection := self._roster.objection_to_all():
            raise EngineUnavailableError(objection)

    def check_needs(self, needs: frozenset[str]) -> None:
        """Refuse a new request that no ready replica can serve: holding it would be waiting for new flags."""
        if problem := self._roster.unmet(needs):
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
        if self._limits is None or self._roster.closed_because:
            self.metrics.refused["unavailable"].inc()
            raise EngineUnavailableError(self._roster.why_none_is_ready())
        return self._limits

    @property
    def is_informed(self) -> bool:
        """Whether it has had the engines' control state."""
        return self._limits is not None or bool(self._roster.members())

    async def until_informed(self) -> None:
        await self._wait_for_engines(lambda: self.is_informed)

    async def members(self) -> list[Replica]:
        """The replicas that an administrator's change must reach. It waits for one."""
        await self._wait_for_engines(lambda: bool(self._roster.members()))
        return self._roster.members()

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
        in_use = len(self.placement.held) + sum(len(replica.jobs) for replica in self._roster.ready)
        used_by_others = max(in_use - num_submitted, 0)
        return share._replace(jobs=max(share.jobs, self._window.jobs - used_by_others))

    # What the control calls

    def control_links(self) -> list[ControlLink]:
        return [replica.control_link for replica in self.replicas.values()]

    def rules_changed(self) -> None:
        self.placement.follow_control()

    # What replicas call

    def replicas_changed(self) -> None:
        self._roster.refresh()
        if not self._roster.ready:
            return
        if self._waking_since is not None:  # the quiet time begins only now
            self._waking_since = None
            self.calls.note_activity()
        infos = [replica.info for replica in self._roster.ready]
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
            for replica in self._roster.ready:
                replica.watch_cache()
        self.placement.retry_held()

    def rescue(self, jobs: list[Job], crashed: bool, reason: str) -> None:
        """Move the jobs of a replica that has gone. Failures come first, since one ends its siblings too."""
        self.placement.fail_lost(jobs, crashed, reason)
        self.replicas_changed()
        self.placement.move_survivors(jobs, crashed, reason)

    async def _learn(self) -> None:
        """Serve nothing until each engine has told its control state, since one that has just restarted has none."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LEARNING_SECONDS):
                while not all(link.is_open for link in self.control_links()):
                    await asyncio.sleep(POLL_SECONDS)
        self._roster.is_learning = False
        self.replicas_changed()

    async def _wait_for_engines(self, condition: Callable[[], bool]) -> None:
        """It counts as a held request, which wakes a deployment that has scaled to zero."""
        deadline = time.monotonic() + self._settings.hold_timeout
        self._num_early += 1
        try:
            while not condition():
                if self._roster.closed_because or self._roster.objection_to_all() or time.monotonic() >= deadline:
                    raise EngineUnavailableError(self._roster.why_none_is_ready())
                await asyncio.sleep(_ENGINE_POLL_SECONDS)
        finally:
            self._num_early -= 1

    def _is_full(self) -> bool:
        max_calls = self._limits.max_requests if self._limits else _MAX_EARLY_REQUESTS
        return self.calls.total + sum(replica.other_calls for replica in self._roster.ready) >= max_calls
