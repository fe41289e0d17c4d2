"""The gateways that are connected: which requests are whose, and what each is told about the rest."""

import asyncio
import time
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable, Mapping, Set
from dataclasses import dataclass, field

from msgspec.structs import asdict

from octavo_engine.metrics import EngineMetrics
from octavo_engine.request import Request
from octavo_engine.scheduling.scheduler import Outputs
from octavo_proto import engine_pb2 as pb
from octavo_proto.block_hashes import short_hash
from octavo_proto.steps import GrammarSource, Logprobs, RoutedExperts

_FINISH_REASONS = {"stop": pb.FINISH_REASON_STOP, "length": pb.FINISH_REASON_LENGTH}
_MAX_MERGED_TOKENS = 8192
_MAX_MERGED_EXPERT_BYTES = 1 << 14  # a longer run is a prompt's, and gets a message of its own


class Outbox:
    """What is to be sent to a gateway. If it falls behind, the tokens of several steps go in one message."""

    def __init__(self) -> None:
        self._items: deque[pb.EngineMessage | Exception] = deque()
        self._has_items = asyncio.Event()
        self._open: pb.EngineMessage | None = None  # the last item, while more may be added to it

    def put(self, item: pb.EngineMessage | Exception) -> None:
        self._items.append(item)
        self._has_items.set()
        self._open = None

    def open_message(self) -> pb.EngineMessage:
        """The message to add a step's outputs to."""
        if self._open is None:
            message = pb.EngineMessage()
            self.put(message)
            self._open = message
        return self._open

    def close_if_full(self) -> None:
        """Only between steps, since a request's end must be in the message that has its last token."""
        if self._open and (len(self._open.ids) >= _MAX_MERGED_TOKENS or self._open.vectors):
            self._open = None

    async def get(self) -> pb.EngineMessage | Exception:
        while not self._items:
            self._has_items.clear()
            await self._has_items.wait()
        if len(self._items) == 1:
            self._open = None
        return self._items.popleft()


@dataclass(eq=False)
class Gateway:
    """One gateway's stream. An exception in its outbox ends it."""

    outbox: Outbox = field(default_factory=Outbox)
    engine_ids: dict[int, int] = field(default_factory=dict)  # by the gateway's own id for the request
    backlog: int = 0  # its estimate of the tokens to compute before all its requests have an output
    call_sizes: Counter[Hashable] = field(default_factory=Counter)  # how many requests each of its calls has here
    watches_cache: bool = False
    wants_timings: bool = False
    vocabulary: GrammarSource | None = None  # all of a grammar's source but its text


@dataclass(slots=True)
class _RequestState:
    gateway: Gateway
    gateway_id: int
    call: Hashable
    uncached_tokens: int  # its part of the gateway's backlog
    arrival_time: float
    start_time: float = 0.0  # of its first step


class Gateways:
    """Each gateway numbers its own requests, so a request has two ids. `request_id` is always the engine's."""

    def __init__(self, metrics: EngineMetrics) -> None:
        self.connected: set[Gateway] = set()
        self.requests: dict[int, _RequestState] = {}  # by request id
        self._told_waiting: set[int] = set()
        self._metrics = metrics

    @property
    def want_fresh_status(self) -> bool:
        """Whether any gateway routes by what it is told here: the others' load, or the cache's content."""
        return len(self.connected) > 1 or any(gateway.watches_cache for gateway in self.connected)

    def adopt(self, gateway: Gateway, submitted: pb.Request, request: Request) -> None:
        state = _RequestState(gateway, submitted.id, request.call, submitted.uncached_tokens, time.monotonic())
        self.requests[request.id] = state
        gateway.engine_ids[state.gateway_id] = request.id
        gateway.backlog += state.uncached_tokens
        gateway.call_sizes[state.call] += 1

    def forget(self, request_id: int) -> None:
        self._told_waiting.discard(request_id)
        state = self.requests.pop(request_id)
        gateway = state.gateway
        del gateway.engine_ids[state.gateway_id]
        gateway.backlog -= state.uncached_tokens
        gateway.call_sizes[state.call] -= 1
        if not gateway.call_sizes[state.call]:
            del gateway.call_sizes[state.call]

    def note_scheduled(self, request_id: int) -> None:
        state = self.requests[request_id]
        if not state.start_time:
            state.start_time = time.monotonic()
            self._metrics.queue_time(state.start_time - state.arrival_time)
        if request_id in self._told_waiting:
            self._told_waiting.remove(request_id)
            self.send_started(request_id)

    def send_started(self, request_id: int) -> None:
        if state := self.requests.get(request_id):
            state.gateway.outbox.open_message().started_ids.append(state.gateway_id)

    def deliver(self, outputs: Outputs) -> None:
        """Send each gateway its share of a step's outputs, and forget the requests that they finish."""
        if outputs.ids:
            for gateway, share in self._split(outputs):
                self._write_tokens(share, gateway.outbox.open_message())
        for request_id, vector in outputs.vectors.items():
            state = self.requests[request_id]
            state.gateway.outbox.open_message().vectors[state.gateway_id] = vector
        for request_id, cached_tokens in outputs.begun.items():
            self._write_beginning(self.requests[request_id], cached_tokens)
        for request_id, reason in outputs.finished.items():
            state = self.requests[request_id]
            state.gateway.outbox.open_message().finished[state.gateway_id] = _FINISH_REASONS[reason]
            self._metrics.inference_time(time.monotonic() - state.start_time)
            self.forget(request_id)
        for gateway in self.connected:
            gateway.outbox.close_if_full()

    def send_failure(self, request_id: int, reason: str, is_model_fault: bool) -> None:
        state = self.requests[request_id]
        model_faults = [state.gateway_id] if is_model_fault else []
        state.gateway.outbox.put(pb.EngineMessage(failed={state.gateway_id: reason}, model_faults=model_faults))

    def send_prompt_logprobs(self, request_id: int, tokens: list[Logprobs]) -> None:
        state = self.requests[request_id]
        scores = pb.PromptLogprobs(tokens=map(_write_logprobs, tokens))
        state.gateway.outbox.put(pb.EngineMessage(prompt_logprobs={state.gateway_id: scores}))

    def send_routed_experts(self, experts: RoutedExperts) -> None:
        if state := self.requests.get(experts.request_id):
            written = pb.RoutedExperts(id=state.gateway_id, start=experts.start, data=experts.data)
            if len(experts.data) > _MAX_MERGED_EXPERT_BYTES:
                state.gateway.outbox.put(pb.EngineMessage(routed_experts=[written]))
            else:
                state.gateway.outbox.open_message().routed_experts.append(written)

    def report_to_all(self, draining: bool, cache_changes: Mapping[bytes, bool], waiting: Set[int]) -> None:
        """Most requests start before the next report, so that saying which ones wait costs a step nothing."""
        newly_waiting: defaultdict[Gateway, list[int]] = defaultdict(list)
        for request_id in waiting - self._told_waiting:
            self._told_waiting.add(request_id)
            state = self.requests[request_id]
            newly_waiting[state.gateway].append(state.gateway_id)
        for gateway in self.connected:
            self.report(gateway, draining, cache_changes, waiting_ids=newly_waiting[gateway])

    def report(
        self, gateway: Gateway, draining: bool, cache_changes: Mapping[bytes, bool], waiting_ids: Iterable[int] = ()
    ) -> None:
        """Send a status, which is also the heartbeat."""
        others = self.connected - {gateway}
        status = pb.Status(
            draining=draining,
            other_requests=len(self.requests) - len(gateway.engine_ids),
            other_siblings=sum(len(other.engine_ids) - len(other.call_sizes) for other in others),
            other_backlog=sum(other.backlog for other in others),
            waiting_ids=waiting_ids,
        )
        if gateway.watches_cache:
            changes = cache_changes.items()
            status.cached_blocks.extend(short_hash(block_hash) for block_hash, is_held in changes if is_held)
            status.evicted_blocks.extend(short_hash(block_hash) for block_hash, is_held in changes if not is_held)
        gateway.outbox.put(pb.EngineMessage(status=status))

    def _split(self, outputs: Outputs) -> list[tuple[Gateway, Outputs]]:
        if len(self.connected) == 1:  # the usual case, with nothing to split
            return [(gateway, outputs) for gateway in self.connected]
        shares: defaultdict[Gateway, list[int]] = defaultdict(list)
        for index, request_id in enumerate(outputs.ids):
            shares[self.requests[request_id].gateway].append(index)
        return [(gateway, outputs.select(indices)) for gateway, indices in shares.items()]

    def _write_tokens(self, outputs: Outputs, message: pb.EngineMessage) -> None:
        for index, logprobs in outputs.logprobs.items():
            message.logprobs[len(message.ids) + index].MergeFrom(_write_logprobs(logprobs))
        requests = self.requests
        message.ids.extend([requests[request_id].gateway_id for request_id in outputs.ids])
        message.tokens.extend(outputs.tokens)

    def _write_beginning(self, state: _RequestState, cached_tokens: int) -> None:
        """What goes with a request's first output."""
        gateway = state.gateway
        gateway.backlog -= state.uncached_tokens
        state.uncached_tokens = 0
        prompt_seconds = time.monotonic() - state.start_time
        self._metrics.prefill_time(prompt_seconds)
        if gateway.wants_timings:
            gateway.outbox.open_message().prompt_seconds[state.gateway_id] = prompt_seconds
        if cached_tokens:
            gateway.outbox.open_message().cached_tokens[state.gateway_id] = cached_tokens


def _write_logprobs(logprobs: Logprobs) -> pb.Logprobs:
    return pb.Logprobs(**asdict(logprobs))
