import asyncio
import itertools
import logging
import time
from collections.abc import Awaitable, Callable
from typing import NoReturn

from octavo_engine.links import wire
from octavo_engine.links.gateways import Gateway, Gateways
from octavo_engine.links.resources import Grammars
from octavo_engine.links.worker import ModelExecutor
from octavo_engine.metrics import EngineMetrics
from octavo_engine.scheduling.scheduler import STEPS_IN_FLIGHT, Scheduler
from octavo_engine.settings import EngineSettings
from octavo_proto import HEARTBEAT_SECONDS
from octavo_proto import engine_pb2 as pb
from octavo_proto.steps import Compiled, PromptLogprobs, StepResult, WorkerInfo

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.25
_REPORT_SECONDS = 0.05  # how stale a gateway's view of the load and the cache may be


class ReplicaGoneError(Exception):
    pass


class EngineCore:
    """Joins gateways, the scheduler and the worker. It runs on one event loop."""

    def __init__(self, settings: EngineSettings, metrics: EngineMetrics) -> None:
        self._settings, self._metrics = settings, metrics
        self._changed = asyncio.Event()
        self._attached = self._leaving = self._worker_leaving = False
        self._ids = itertools.count()
        self._gateways = Gateways()
        self._arrivals: dict[int, float] = {}  # of requests not yet scheduled
        self._in_flight = 0
        self._next_report: asyncio.TimerHandle | None = None
        self._executor: ModelExecutor
        self._scheduler: Scheduler
        self._grammars: Grammars
        self._worker: WorkerInfo

    def is_ready(self) -> bool:
        return self._attached and not (self._leaving or self._worker_leaving)

    async def until(self, condition: Callable[[], bool]) -> None:
        """For conditions on readiness and, while draining, on the requests that are left."""
        while not condition():
            await self._changed.wait()

    async def keep_worker(self) -> NoReturn:
        """Serve with whichever worker answers at the address."""
        last_reason = None
        while True:
            self._executor = ModelExecutor(self._settings, self)
            try:
                reason = await self._executor.lost
            finally:
                self._executor.close()
            if self._attached or reason != last_reason:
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
        self._leaving = True
        self._announce()
        return self.until(lambda: not self._gateways.num_requests)

    def dismiss_gateways(self, reason: str) -> None:
        self._attached = self._worker_leaving = False
        self._metrics.scheduler = None
        for gateway in self._gateways:
            self.disconnect(gateway)
            gateway.outbox.put(ReplicaGoneError(reason))
        self._announce()

    async def connect(self) -> Gateway:
        await self.until(self.is_ready)
        gateway = Gateway()
        gateway.outbox.put(wire.greeting(self._worker, self._settings))
        self._gateways.connected.add(gateway)
        self._gateways.report(gateway, False, {})
        return gateway

    def disconnect(self, gateway: Gateway) -> None:
        self._gateways.connected.discard(gateway)
        for request_id in list(gateway.engine_ids.values()):
            self._abort(request_id)
        self._dispatch()
        self._note_progress()

    def receive(self, gateway: Gateway, message: pb.GatewayMessage) -> None:
        if gateway not in self._gateways.connected:
            return
        if message.watch_cache and not gateway.watches_cache:
            gateway.watches_cache = True
            self._gateways.report(gateway, not self.is_ready(), self._scheduler.cache.pool.watch())
        if message.HasField("vocabulary"):
            gateway.vocabulary, gateway.vocabulary_key = message.vocabulary, wire.vocabulary_key(message.vocabulary)
        for submitted in message.requests:
            self._add(gateway, submitted)
        for gateway_id in message.aborted_ids:
            if gateway_id in gateway.engine_ids:
                self._abort(gateway.engine_ids[gateway_id])
        self._dispatch()
        self._note_progress()

    def _add(self, gateway: Gateway, submitted: pb.Request) -> None:
        if submitted.id in gateway.engine_ids:
            raise wire.MalformedError(f"request id {submitted.id} is in use")
        if submitted.grammar and not gateway.vocabulary_key:
            raise wire.MalformedError(f"request {submitted.id} has a grammar, and no vocabulary came before it")
        if not self._gateways.suspects.allow(submitted.crashes):
            gateway.outbox.put(pb.EngineMessage(deferred_ids=[submitted.id]))
            return
        request = wire.read_request(submitted, next(self._ids), self._worker)
        if self._settings.scheduling_policy != "priority":
            request.priority = 0
        self._gateways.adopt(gateway, submitted, request.id)
        self._arrivals[request.id] = time.monotonic()
        grammar = submitted.grammar
        if not grammar or self._grammars.add(request, grammar, gateway.vocabulary, gateway.vocabulary_key):
            self._scheduler.add(request)

    def _fail(self, request_id: int, reason: str) -> None:
        self._gateways.send_failure(request_id, reason)
        self._abort(request_id)

    def _abort(self, request_id: int) -> None:
        self._gateways.forget(request_id)
        self._arrivals.pop(request_id, None)
        self._grammars.release(request_id)
        self._scheduler.abort(request_id)

    def worker_attached(self, worker: WorkerInfo) -> None:
        self._worker, self._in_flight, self._attached = worker, 0, True
        self._scheduler = Scheduler(worker.capacity, self._settings.enable_prefix_caching, self._metrics.totals)
        self._grammars = Grammars(self._executor.send)
        self._metrics.scheduler = self._scheduler
        self._metrics.model_name = next(iter(self._settings.served_model_name), worker.model)
        self._announce()
        log.info("attached to the worker of %s", worker.model)

    def worker_draining(self) -> None:
        if not self._worker_leaving:
            self._worker_leaving = True
            self._announce()
        self._note_progress()

    def _dispatch(self) -> None:
        while self._attached and self._in_flight < STEPS_IN_FLIGHT and (step := self._scheduler.schedule()):
            self._executor.send(step)
            self._in_flight += 1
            for request in step.new:
                if arrival := self._arrivals.pop(request.id, None):
                    self._metrics.observe_queue_time(time.monotonic() - arrival)

    def step_done(self, result: StepResult) -> None:
        self._in_flight -= 1
        for scores in result.prompt_logprobs:
            self._pass_on(scores)
        for request_id, reason in result.failed.items():
            if request_id in self._scheduler.requests:
                self._fail(request_id, reason)
        outputs = self._scheduler.update(result)
        self._dispatch()
        self._gateways.deliver(outputs)
        for request_id in outputs.finished:
            self._grammars.release(request_id)
        self._note_progress()

    def grammar_compiled(self, answer: Compiled) -> None:
        for request in self._grammars.compiled(answer):
            if answer.error:
                self._fail(request.id, answer.error)
            else:
                self._scheduler.add(request)
        self._dispatch()
        self._note_progress()

    def _pass_on(self, scores: PromptLogprobs) -> None:
        """A preempted request may score some tokens twice."""
        if (request := self._scheduler.requests.get(scores.request_id)) and request.scored:
            new = scores.tokens[request.scored - scores.start :]
            request.scored += len(new)
            self._gateways.send_prompt_logprobs(request.id, new)

    def _note_progress(self) -> None:
        if not self._next_report and self._gateways.route_by_status:
            self._next_report = asyncio.get_running_loop().call_later(_REPORT_SECONDS, self._report)
        if not self._gateways.num_requests:
            if self._worker_leaving:
                self._executor.give_up("it has drained")
            if self._leaving:
                self._announce()

    def _announce(self) -> None:
        self._report()
        self._changed.set()
        self._changed = asyncio.Event()

    def _report(self) -> None:
        if self._next_report:
            self._next_report.cancel()
            self._next_report = None
        changes = self._scheduler.cache.pool.take_changes() if self._attached else {}
        for gateway in self._gateways:
            self._gateways.report(gateway, self._leaving or self._worker_leaving, changes)
