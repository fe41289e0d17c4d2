import asyncio
import itertools
import logging
from collections import defaultdict
from dataclasses import dataclass, field

from octavo_engine import wire
from octavo_engine.executor import ModelExecutor
from octavo_engine.request import Output
from octavo_engine.scheduler import Scheduler
from octavo_engine.settings import EngineSettings
from octavo_proto import engine_pb2 as pb
from octavo_proto.steps import StepResult, WorkerInfo

log = logging.getLogger(__name__)

# The worker finds the next step waiting whenever it finishes one.
STEPS_IN_FLIGHT = 2
_RETRY_SECONDS = 0.25


@dataclass(eq=False)
class Gateway:
    """One gateway's stream. An exception in its outbox ends it."""

    outbox: asyncio.Queue[pb.EngineMessage | Exception] = field(default_factory=asyncio.Queue)
    engine_ids: dict[int, int] = field(default_factory=dict)  # by the gateway's own id for the request


class WorkerLostError(Exception):
    pass


class EngineCore:
    """Joins gateways, the scheduler and the worker. It runs on one event loop and wakes only for a message."""

    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self._ready = asyncio.Event()
        self._ids = itertools.count()
        self._gateways: set[Gateway] = set()
        self._owners: dict[int, tuple[Gateway, int]] = {}
        self._in_flight = 0
        self._executor: ModelExecutor
        self._scheduler: Scheduler
        self._worker: WorkerInfo

    async def run(self) -> None:
        """Serve with whichever worker answers at the address, for ever."""
        address, last_reason = self._settings.worker_address, None
        while True:
            self._executor = ModelExecutor(address, self._settings.link_secret, self._attach, self._advance)
            try:
                reason = await self._executor.lost
            finally:
                self._executor.close()
            if self._ready.is_set() or reason != last_reason:
                log.warning("no worker at %s: %s", address, reason)
            last_reason = reason
            self._ready.clear()
            for gateway in list(self._gateways):
                self.disconnect(gateway)
                gateway.outbox.put_nowait(WorkerLostError(f"the engine lost its worker: {reason}"))
            await asyncio.sleep(_RETRY_SECONDS)

    async def connect(self) -> Gateway:
        while not self._ready.is_set():
            await self._ready.wait()
        gateway = Gateway()
        gateway.outbox.put_nowait(wire.greeting(self._worker))
        self._gateways.add(gateway)
        return gateway

    def disconnect(self, gateway: Gateway) -> None:
        self._gateways.discard(gateway)
        for gateway_id in list(gateway.engine_ids):
            self._abort(gateway, gateway_id)
        self._dispatch()

    def receive(self, gateway: Gateway, message: pb.GatewayMessage) -> None:
        if gateway not in self._gateways:
            return
        for submitted in message.requests:
            if submitted.id in gateway.engine_ids:
                raise wire.MalformedError(f"request id {submitted.id} is in use")
            request = wire.read_request(submitted, next(self._ids), self._worker)
            gateway.engine_ids[submitted.id] = request.id
            self._owners[request.id] = gateway, submitted.id
            self._scheduler.add(request)
        for gateway_id in message.aborted_ids:
            self._abort(gateway, gateway_id)
        self._dispatch()

    def _attach(self, worker: WorkerInfo) -> None:
        self._worker, self._in_flight = worker, 0
        self._scheduler = Scheduler(worker.capacity, self._settings.enable_prefix_caching)
        self._ready.set()
        log.info("attached to the worker of %s", worker.model)

    def _abort(self, gateway: Gateway, gateway_id: int) -> None:
        if (request_id := gateway.engine_ids.pop(gateway_id, None)) is not None:
            del self._owners[request_id]
            self._scheduler.abort(request_id)

    def _dispatch(self) -> None:
        while self._ready.is_set() and self._in_flight < STEPS_IN_FLIGHT and (step := self._scheduler.schedule()):
            self._executor.send(step)
            self._in_flight += 1

    def _advance(self, result: StepResult) -> None:
        self._in_flight -= 1
        outputs = self._scheduler.update(result)
        self._dispatch()
        batches: defaultdict[Gateway, list[Output]] = defaultdict(list)
        for output in outputs:
            gateway, gateway_id = self._owners[output.request_id]
            if output.finish_reason:
                del self._owners[output.request_id], gateway.engine_ids[gateway_id]
            output.request_id = gateway_id
            batches[gateway].append(output)
        for gateway, batch in batches.items():
            gateway.outbox.put_nowait(wire.write_outputs(batch))
