import asyncio
import itertools
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NoReturn

from octavo_engine.links import wire
from octavo_engine.links.gateways import Gateway, Gateways
from octavo_engine.links.grammars import Grammars
from octavo_engine.links.loads import Loads
from octavo_engine.links.quarantine import Arrival, Quarantine
from octavo_engine.links.worker import WorkerConnection
from octavo_engine.metrics import EngineMetrics
from octavo_engine.scheduling.request import Request
from octavo_engine.scheduling.scheduler import STEPS_IN_FLIGHT, Scheduler
from octavo_engine.settings import EngineSettings
from octavo_proto import HEARTBEAT_SECONDS
from octavo_proto import engine_pb2 as pb
from octavo_proto.steps import Loaded, PromptLogprobs, Step, StepResult, WorkerInfo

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
        self._is_draining = False
        self._is_worker_draining = False
        self._request_ids = itertools.count()
        self._gateways = Gateways()
        self._steps_in_flight: deque[Callable[[], None] | None] = deque()  # for a probe, what is waiting for it
        self._next_report: asyncio.TimerHandle | None = None
        # These are made anew for each worker.
        self._connection: WorkerConnection
        self._scheduler: Scheduler
        self._grammars: Grammars
        self._loads: Loads
        self._after_grammar: dict[int, pb.Request] = {}  # by request id: what it came with, while it waits for one
        self._quarantine: Quarantine
        self._reader: wire.RequestReader
        self._worker: WorkerInfo

    # What the service calls

    def is_ready(self) -> bool:
        return self._is_attached and not self._is_leaving

    async def until(self, condition: Callable[[], bool]) -> None:
        """Wait for a condition on readiness or, while draining, on the requests that are left."""
        while not condition():
            await self._changed.wait()

    async def keep_worker(self) -> NoReturn:
        """Serve with whichever worker answers at the address."""
        last_reason = None
        while True:
            self._connection = WorkerConnection(self._settings, listener=self)
            try:
                reason = await self._connection.lost
            finally:
                self._connection.close()
            is_news = self._is_attached or reason != last_reason
            if is_news:
                log.warning("no worker at %s: %s", self._settings.worker_address, reason)
            last_reason = reason
            self.dismiss_gateways(f"the engine lost its worker: {reason}")
            await asyncio.sleep(_RETRY_SECONDS)

    async def send_heartbeats(self) -> NoReturn:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self._report()

    def drain(self) -> Awaitable[None]:
        """Ask the gateways to take their requests elsewhere, and finish those that they leave."""
        self._is_draining = True
        self._announce()
        return self.until(lambda: not self._gateways.num_requests)

    def dismiss_gateways(self, reason: str) -> None:
        """End every stream, so that the gateways resume their requests elsewhere."""
        if self._is_attached:  # they should know exactly which requests had no part in it
            idle = self._scheduler.waiting.ids | self._quarantine.held_ids
            self._gateways.report_to_all(draining=self._is_leaving, cache_changes={}, waiting=idle)
        self._is_attached = False
        self._is_worker_draining = False
        self._metrics.scheduler = None
        for gateway in self._gateways:
            self.disconnect(gateway)
            gateway.outbox.put(ReplicaGoneError(reason))
        self._announce()

    # What a gateway's stream calls

    async def connect(self) -> Gateway:
        await self.until(self.is_ready)
        gateway = Gateway()
        gateway.outbox.put(wire.greeting(self._worker, self._settings))
        self._gateways.connected.add(gateway)
        self._gateways.report(gateway, draining=False, cache_changes={})
        return gateway

    def disconnect(self, gateway: Gateway) -> None:
        self._gateways.connected.discard(gateway)
        self._quarantine.forget_gateway(gateway)
        for request_id in list(gateway.engine_ids.values()):
            self._abort(request_id)
        self._dispatch()
        self._note_progress()

    def receive(self, gateway: Gateway, message: pb.GatewayMessage) -> None:
        if gateway not in self._gateways.connected:  # it was dismissed while this was on its way
            return
        if message.watch_cache and not gateway.watches_cache:
            gateway.watches_cache = True
            whole_cache = self._scheduler.cache.watch()
            self._gateways.report(gateway, draining=not self.is_ready(), cache_changes=whole_cache)
        gateway.wants_timings |= message.report_timings
        if message.HasField("vocabulary"):
            gateway.vocabulary = message.vocabulary
            gateway.vocabulary_key = wire.vocabulary_key(message.vocabulary)
        for submitted in message.requests:
            self._add(gateway, submitted)
        for gateway_id in message.aborted_ids:
            if gateway_id in gateway.engine_ids:
                self._abort(gateway.engine_ids[gateway_id])
        for gateway_id in message.tried_ids:
            self._quarantine.end_trial(gateway, gateway_id)
        for gateway_id in message.confirmed_ids:
            if gateway_id in gateway.engine_ids:
                self._quarantine.confirm(gateway.engine_ids[gateway_id])
        self._dispatch()
        if message.confirmed_ids:  # those that must wait for a place are no longer at risk
            self._report()
        self._note_progress()

    # What the worker's connection calls

    def worker_attached(self, worker: WorkerInfo) -> None:
        self._worker = worker
        self._steps_in_flight.clear()
        self._is_attached = True
        self._scheduler = Scheduler(
            capacity=worker.capacity,
            prefix_caching=self._settings.enable_prefix_caching,
            totals=self._metrics.totals,
            on_disk=worker.on_disk,
        )
        ids = itertools.count(1)
        self._grammars = Grammars(send=self._connection.send, ids=ids)
        self._loads = Loads(
            image_tokens=worker.capacity.image_tokens,
            send=self._connection.send,
            ids=ids,
            start=self._scheduler.add,
            fail=self._fail,
        )
        self._quarantine = Quarantine(
            turns=self._scheduler.waiting, after_probe=self._probe, announce=self._gateways.send_started
        )
        self._reader = wire.RequestReader(worker)
        self._metrics.scheduler = self._scheduler
        self._metrics.model_name = next(iter(self._settings.served_model_name), worker.model)
        self._announce()
        log.info("attached to the worker of %s", worker.model)

    def worker_draining(self) -> None:
        if not self._is_worker_draining:
            self._is_worker_draining = True
            self._announce()
        self._note_progress()

    def step_done(self, result: StepResult) -> None:
        if probed := self._steps_in_flight.popleft():
            probed()
        for scores in result.prompt_logprobs:
            self._send_prompt_logprobs(scores)
        for request_id, reason in result.failed.items():
            if request_id in self._scheduler.requests:
                self._fail(request_id, reason, is_model_fault=request_id in result.model_faults)
        outputs = self._scheduler.update(result)
        self._dispatch()  # before delivering, so that the worker is never kept waiting
        for request_id in outputs.begun:
            self._gateways.send_timing(request_id, prompt_seconds=self._metrics.note_begun(request_id))
        self._gateways.deliver(outputs)
        for request_id in outputs.finished:
            self._metrics.note_finished(request_id)
            self._grammars.release(request_id)
            self._loads.release(request_id)
        if outputs.finished:  # which may have made room for another's images
            self._dispatch()
        self._note_progress()

    def grammar_compiled(self, answer: Loaded) -> None:
        for request in self._grammars.compiled(answer):
            if answer.error:
                self._fail(request.id, answer.error)
            else:
                self._loads.add(request, self._after_grammar.pop(request.id))
        self._dispatch()
        self._note_progress()

    def loaded(self, answer: Loaded) -> None:
        if answer.id in self._grammars._by_id:
            self.grammar_compiled(answer)
            return
        self._loads.loaded(answer)
        self._dispatch()
        self._note_progress()

    # Requests

    def _add(self, gateway: Gateway, submitted: pb.Request) -> None:
        if submitted.id in gateway.engine_ids:
            raise wire.MalformedError(f"request id {submitted.id} is in use")
        if submitted.grammar and not gateway.vocabulary_key:
            raise wire.MalformedError(f"request {submitted.id} has a grammar, and no vocabulary came before it")
        request = self._reader.read(submitted, request_id=next(self._request_ids))
        if self._settings.scheduling_policy != "priority":
            request.priority = 0
        if submitted.call:
            request.call = gateway, submitted.tenant, submitted.call
        self._gateways.adopt(gateway, submitted, request.id)
        self._metrics.note_arrived(request.id)
        start = partial(self._start, request, submitted, gateway)
        arrival = Arrival(
            gateway=gateway,
            gateway_id=submitted.id,
            is_suspect=submitted.is_suspect,
            trial=submitted.trial,
            start=start,
        )
        self._quarantine.add(request.id, arrival)

    def _start(self, request: Request, submitted: pb.Request, gateway: Gateway) -> None:
        """It waits for its grammar, then for its images and its adapter, and then for its turn."""
        grammar = submitted.grammar
        if grammar and not self._grammars.add(request, grammar, gateway.vocabulary, gateway.vocabulary_key):
            self._after_grammar[request.id] = submitted
        else:
            self._loads.add(request, submitted)

    def _fail(self, request_id: int, reason: str, is_model_fault: bool = False) -> None:
        self._gateways.send_failure(request_id, reason, is_model_fault)
        self._abort(request_id)

    def _abort(self, request_id: int) -> None:
        self._gateways.forget(request_id)
        self._metrics.note_aborted(request_id)
        self._quarantine.forget(request_id)
        self._grammars.release(request_id)
        self._after_grammar.pop(request_id, None)
        self._loads.release(request_id)
        self._scheduler.abort(request_id)

    def _dispatch(self) -> None:
        """Send the worker as many steps as it may have."""
        if not self._is_attached:
            return
        self._quarantine.advance()
        while len(self._steps_in_flight) < STEPS_IN_FLIGHT and (step := self._scheduler.schedule()):
            self._connection.send(step)
            self._steps_in_flight.append(None)
            for request in step.new:
                self._metrics.note_scheduled(request.id)
                self._gateways.note_scheduled(request.id)

    def _probe(self, probed: Callable[[], None]) -> None:
        """An empty step, whose result shows that the worker is alive and has survived all before it."""
        self._connection.send(Step())
        self._steps_in_flight.append(probed)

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

    def _note_progress(self) -> None:
        """The load may have changed: have the gateways told soon, and end a drain that has nothing left."""
        if not self._next_report and self._gateways.want_fresh_status:
            self._next_report = asyncio.get_running_loop().call_later(_REPORT_SECONDS, self._report)
        if not self._gateways.num_requests:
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
                waiting=self._scheduler.waiting.ids | self._quarantine.bystander_ids,
            )
