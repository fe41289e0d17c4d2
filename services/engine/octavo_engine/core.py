import asyncio
import itertools
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import NoReturn

from octavo_engine.admission.pipeline import Admission
from octavo_engine.admission.quarantine import Arrival
from octavo_engine.control import Controller
from octavo_engine.links import wire
from octavo_engine.links.gateways import Gateway, Gateways
from octavo_engine.links.worker import WorkerConnection
from octavo_engine.metrics import EngineMetrics, sleep_state
from octavo_engine.scheduling.scheduler import STEPS_IN_FLIGHT, Scheduler
from octavo_engine.settings import EngineSettings
from octavo_proto import HEARTBEAT_SECONDS
from octavo_proto import engine_pb2 as pb
from octavo_proto.steps import Command, Done, Loaded, PromptLogprobs, Step, StepResult, WorkerInfo

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.25
_REPORT_SECONDS = 0.05  # how stale a gateway's view of the load and the cache may be


class ReplicaGoneError(Exception):
    """Ends a gateway's stream because this engine can no longer serve it."""


class EngineCore:
    """Joins gateways, the scheduler and the worker. It runs on one event loop."""

    def __init__(self, settings: EngineSettings, metrics: EngineMetrics) -> None:
        self._settings = settings
        self._metrics = metrics
        self._changed = asyncio.Event()  # what `until` waits for
        self._is_attached = False
        self._loading_stage = ""  # of a worker that has answered, and is not ready yet
        self._is_draining = False
        self._is_worker_draining = False
        self._request_ids = itertools.count()
        self._gateways = Gateways(metrics)
        self._ungreeted: set[Gateway] = set()
        self._control = Controller(core=self)
        self._steps_in_flight: deque[list[int] | None] = deque()  # for a probe, the suspects that wait for it
        self._next_report: asyncio.TimerHandle | None = None
        # These are made anew for each worker.
        self._connection: WorkerConnection
        self._scheduler: Scheduler
        self._admission: Admission
        self._reader: wire.RequestReader
        self._worker: WorkerInfo

    # What the service calls

    def is_ready(self) -> bool:
        return self._may_greet and not self._control.condition.problem

    async def until(self, condition: Callable[[], bool]) -> None:
        """Wait for a condition on readiness or, while draining, on the requests that are left."""
        while not condition():
            await self._changed.wait()

    async def keep_worker(self) -> NoReturn:
        """Serve with whichever worker answers at the address."""
        # The reasons for a lost link since a worker was last attached.
        seen: set[str] = set()
        logged: set[str] = set()
        while True:
            self._connection = WorkerConnection(self._settings, listener=self)
            try:
                reason = await self._connection.lost
            finally:
                self._connection.close()
            if self._is_attached:
                seen.clear()
                logged.clear()
            # A worker whose start fails reports that itself, and may end in mid-handshake. A real refusal repeats.
            if reason not in logged and (self._is_attached or reason in seen):
                logged.add(reason)
                log.warning("no worker at %s: %s", self._settings.worker_address, reason)
            seen.add(reason)
            self.worker_loading("")
            self.dismiss_gateways(f"the engine lost its worker: {reason}")
            await asyncio.sleep(_RETRY_SECONDS)

    async def send_heartbeats(self) -> NoReturn:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self._beat()

    def drain(self) -> Awaitable[None]:
        """Ask the gateways to take their requests elsewhere, and finish those that they leave."""
        self._is_draining = True
        self._announce()
        return self.until(lambda: not self._gateways.requests)

    def dismiss_gateways(self, reason: str) -> None:
        """End every stream, so that the gateways resume their requests elsewhere."""
        if self._is_attached:  # they should know exactly which requests had no part in it
            idle = self._scheduler.waiting.ids | self._admission.quarantine.held.keys()
            self._gateways.report_to_all(draining=self._is_leaving, cache_changes={}, waiting=idle)
        self._is_attached = False
        self._is_worker_draining = False
        self._metrics.scheduler = None
        self._control.detach()
        for gateway in list(self._gateways.connected):
            self.disconnect(gateway)
            gateway.outbox.put(ReplicaGoneError(reason))
        self._announce()

    # What a gateway's stream calls

    def connect(self) -> Gateway:
        """The control state is exchanged even while there is no worker, since this may be its only other copy."""
        gateway = Gateway()
        self._control.open(gateway)
        if self._may_greet:
            self._greet(gateway)
        else:
            self._ungreeted.add(gateway)
            gateway.outbox.put(pb.EngineMessage(control=self._control.whole_state(), loading=self._loading_stage))
        return gateway

    def disconnect(self, gateway: Gateway) -> None:
        self._control.close(gateway)
        self._ungreeted.discard(gateway)
        if gateway not in self._gateways.connected:
            return
        self._gateways.connected.remove(gateway)
        self._admission.quarantine.end_trials_of(gateway)
        for request_id in list(gateway.engine_ids.values()):
            self._abort(request_id)
        self._advance()

    def receive(self, gateway: Gateway, message: pb.GatewayMessage) -> None:
        if message.HasField("control"):
            self._control.receive(gateway, message.control)
        if gateway not in self._gateways.connected:  # it is not greeted yet, or was dismissed meanwhile
            return
        if message.watch_cache and not gateway.watches_cache:
            gateway.watches_cache = True
            whole_cache = self._scheduler.cache.watch()
            self._gateways.report(gateway, draining=self._is_leaving, cache_changes=whole_cache)
        if message.HasField("vocabulary"):
            gateway.vocabulary = wire.read_vocabulary(message.vocabulary)
        for submitted in message.requests:
            self._add(gateway, submitted)
        for gateway_id in message.aborted_ids:
            if gateway_id in gateway.engine_ids:
                self._abort(gateway.engine_ids[gateway_id])
        for gateway_id in message.tried_ids:
            self._admission.quarantine.end_trial(gateway, gateway_id)
        for gateway_id in message.confirmed_ids:
            if gateway_id in gateway.engine_ids:
                self._admission.quarantine.confirm(gateway.engine_ids[gateway_id])
        self._advance()
        if message.confirmed_ids:  # those that must wait for a place are no longer at risk
            self._report()

    # What the worker's connection calls

    def worker_loading(self, stage: str) -> None:
        if stage != self._loading_stage:
            self._loading_stage = stage
            for gateway in self._ungreeted:
                gateway.outbox.put(pb.EngineMessage(loading=stage))

    def worker_attached(self, worker: WorkerInfo) -> None:
        self._loading_stage = ""
        self._is_attached = True
        self.worker_reset(worker)
        self._control.attach(worker)
        self._metrics.model_name = next(iter(self._settings.served_model_name), worker.model)
        while self._ungreeted and self._may_greet:
            self._greet(self._ungreeted.pop())
        self._announce()
        log.info("attached to the worker of %s", worker.model)

    def worker_draining(self) -> None:
        if not self._is_worker_draining:
            self._is_worker_draining = True
            self._announce()
        self._note_progress()

    def step_done(self, result: StepResult) -> None:
        now = self._scheduler.cache.pool.now = time.monotonic()
        self._metrics.note_result(result, now)
        for suspect in self._steps_in_flight.popleft() or ():
            self._gateways.send_started(suspect)
        for scores in result.prompt_logprobs:
            self._send_prompt_logprobs(scores)
        for experts in result.routed_experts:
            self._gateways.send_routed_experts(experts)
        for request_id, reason in result.failed.items():
            if request_id in self._scheduler.requests:
                self._fail(request_id, reason, is_model_fault=request_id in result.model_faults)
        outputs = self._scheduler.update(result)
        for request_id in outputs.finished:
            self._admission.resources.release(request_id)
        if outputs.finished or result.failed:  # others may have been waiting for their resources' room
            self._admit()
        self._send_steps()  # before delivering, so that the worker is never kept waiting
        self._gateways.deliver(outputs)
        if not self._steps_in_flight:
            self._control.advance()
        self._note_progress()

    def loaded(self, answer: Loaded) -> None:
        for request_id in self._admission.resources.loaded(answer):
            self._fail(request_id, answer.error, answer.is_model_fault)
        self._advance()

    def command_done(self, done: Done) -> None:
        self._control.done(done)
        self._advance()

    # What the controller calls

    def is_idle(self) -> bool:
        return not (self._gateways.requests or self._steps_in_flight)

    def send_command(self, command: Command) -> None:
        self._connection.send(command)

    def worker_reset(self, worker: WorkerInfo) -> None:
        """The worker holds no request, resource or block."""
        self._worker = worker
        self._steps_in_flight.clear()
        self._scheduler = Scheduler(
            capacity=worker.capacity,
            prefix_caching=self._settings.enable_prefix_caching,
            totals=self._metrics.totals,
            on_disk=worker.on_disk,
        )
        self._admission = Admission(self._scheduler)
        self._reader = wire.RequestReader(worker)
        self._metrics.watch(self._scheduler)
        self._metrics.sleep_state = sleep_state(worker.asleep, self._control.state.pause)
        self.condition_changed()

    def condition_changed(self) -> None:
        for gateway in self._gateways.connected:
            gateway.watches_cache = False
            gateway.outbox.put(pb.EngineMessage(replica=self._description()))
        self._announce()

    # Requests

    def _add(self, gateway: Gateway, submitted: pb.Request) -> None:
        if submitted.id in gateway.engine_ids:
            raise wire.MalformedError(f"request id {submitted.id} is in use")
        if not self._control.serves(submitted.weights_stamp):
            gateway.outbox.open_message().returned_ids.append(submitted.id)
            return
        needs = wire.read_needs(submitted, gateway.vocabulary)
        request = self._reader.read(submitted, request_id=next(self._request_ids))
        if self._settings.scheduling_policy != "priority":
            request.priority = 0
        if submitted.call:
            request.call = gateway, submitted.tenant, submitted.call
        self._gateways.adopt(gateway, submitted, request)
        arrival = Arrival(request, needs, gateway, submitted.id, is_suspect=submitted.is_suspect, trial=submitted.trial)
        self._admission.quarantine.add(arrival)

    def _fail(self, request_id: int, reason: str, is_model_fault: bool) -> None:
        self._gateways.send_failure(request_id, reason, is_model_fault)
        self._abort(request_id)

    def _abort(self, request_id: int) -> None:
        self._gateways.forget(request_id)
        self._admission.remove(request_id)

    def _advance(self) -> None:
        """Do all that a change in the requests has made possible."""
        if self._is_attached:
            self._admit()
            self._send_steps()
            self._control.advance()
        self._note_progress()

    def _admit(self) -> None:
        self._admission.advance()
        for load in self._admission.resources.take_loads():
            self._connection.send(load)
        if suspects := self._admission.quarantine.open_round():
            self._send(Step(), suspects)  # a probe: its result shows that the worker has survived all before it

    def _send_steps(self) -> None:
        """As many as the worker may have."""
        while len(self._steps_in_flight) < STEPS_IN_FLIGHT and (step := self._scheduler.schedule()):
            self._send(step)
            for request_id in step.released:
                if request_id in self._scheduler.requests:  # so it has not ended
                    self._gateways.send_preempted(request_id)
            for request in step.new:
                self._gateways.note_scheduled(request.id)

    def _send(self, step: Step, suspects: list[int] | None = None) -> None:
        self._connection.send(step)
        self._steps_in_flight.append(suspects)
        self._metrics.note_step(step)

    def _send_prompt_logprobs(self, scores: PromptLogprobs) -> None:
        request = self._scheduler.requests.get(scores.request_id)
        if request is None or not request.scored:
            return
        num_repeated = request.scored - scores.start  # a preempted request may score some tokens twice
        new_scores = scores.tokens[num_repeated:]
        request.scored += len(new_scores)
        self._gateways.send_prompt_logprobs(request.id, new_scores)

    # Status

    @property
    def _is_leaving(self) -> bool:
        return self._is_draining or self._is_worker_draining

    @property
    def _may_greet(self) -> bool:
        return self._is_attached and not self._is_leaving

    def _description(self) -> pb.Replica:
        return wire.describe(self._worker, self._settings, self._control.condition)

    def _greet(self, gateway: Gateway) -> None:
        gateway.outbox.put(pb.EngineMessage(replica=self._description(), control=self._control.whole_state()))
        self._gateways.connected.add(gateway)
        self._gateways.report(gateway, draining=False, cache_changes={})

    def _beat(self) -> None:
        self._control.tick()
        self._advance()
        self._report()

    def _note_progress(self) -> None:
        """The load may have changed: have the gateways told soon, and end a drain that has nothing left."""
        if not self._next_report and self._gateways.want_fresh_status:
            self._next_report = asyncio.get_running_loop().call_later(_REPORT_SECONDS, self._report)
        if not self._gateways.requests:
            if self._is_worker_draining:
                self._connection.give_up("it has drained")
            if self._is_draining:
                self._announce()

    def _announce(self) -> None:
        """Tell the gateways, and wake whoever waits in `until`."""
        self._report()
        self._changed.set()
        self._changed = asyncio.Event()

    def _report(self) -> None:
        if self._next_report:
            self._next_report.cancel()
            self._next_report = None
        if self._is_attached:
            self._gateways.report_to_all(
                draining=self._is_leaving,
                cache_changes=self._scheduler.cache.take_changes(),
                waiting=self._scheduler.waiting.ids | self._admission.quarantine.bystander_ids,
            )
