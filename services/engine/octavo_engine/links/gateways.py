"""The gateways that are connected: which requests are whose, and what each is told about the rest."""

import asyncio
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field

from octavo_engine.links import wire
from octavo_engine.scheduling.outputs import Outputs
from octavo_proto import engine_pb2 as pb
from octavo_proto.block_hashes import short_hash
from octavo_proto.steps import Logprobs

_MAX_MERGED_TOKENS = 8192


class Outbox:
    """What is to be sent to a gateway. If it falls behind, the tokens of several steps go in one message."""

    def __init__(self) -> None:
        self._items: deque[pb.EngineMessage | Outputs | Exception] = deque()
        self._has_items = asyncio.Event()

    def put(self, item: pb.EngineMessage | Outputs | Exception) -> None:
        last = self._items[-1] if self._items else None
        if isinstance(item, Outputs) and isinstance(last, Outputs) and len(last.ids) < _MAX_MERGED_TOKENS:
            last.extend(item)
        else:
            self._items.append(item)
            self._has_items.set()

    async def get(self) -> pb.EngineMessage | Exception:
        while not self._items:
            self._has_items.clear()
            await self._has_items.wait()
        item = self._items.popleft()
        return wire.write_outputs(item) if isinstance(item, Outputs) else item


@dataclass(eq=False)
class Gateway:
    """One gateway's stream. An exception in its outbox ends it."""

    outbox: Outbox = field(default_factory=Outbox)
    engine_ids: dict[int, int] = field(default_factory=dict)  # by the gateway's own id for the request
    backlog: int = 0  # its estimate of the tokens to compute before all its requests have an output
    call_sizes: Counter[int] = field(default_factory=Counter)  # how many requests each of its calls has here
    num_siblings: int = 0  # requests that are not the first of their call
    watches_cache: bool = False
    wants_timings: bool = False
    vocabulary: pb.Vocabulary = field(default_factory=pb.Vocabulary)
    vocabulary_key: bytes = b""  # empty until it has sent its vocabulary


class Gateways:
    """Each gateway numbers its own requests, so a request has two ids. `request_id` is always the engine's."""

    def __init__(self) -> None:
        self.connected: set[Gateway] = set()
        # All by request id
        self._owners: dict[int, Gateway] = {}
        self._gateway_ids: dict[int, int] = {}
        self._calls: dict[int, int] = {}  # for those that have siblings
        self._uncached_tokens: dict[int, int] = {}  # until the first token
        self._told_waiting: set[int] = set()

    def __iter__(self) -> Iterator[Gateway]:
        return iter(list(self.connected))  # a copy, so that the caller may disconnect them

    @property
    def num_requests(self) -> int:
        return len(self._owners)

    @property
    def want_fresh_status(self) -> bool:
        """Whether any gateway routes by what it is told here: the others' load, or the cache's content."""
        return len(self.connected) > 1 or any(gateway.watches_cache for gateway in self.connected)

    def adopt(self, gateway: Gateway, submitted: pb.Request, request_id: int) -> None:
        gateway.engine_ids[submitted.id] = request_id
        self._owners[request_id] = gateway
        self._gateway_ids[request_id] = submitted.id
        self._uncached_tokens[request_id] = submitted.uncached_tokens
        gateway.backlog += submitted.uncached_tokens
        if call := submitted.call:
            self._calls[request_id] = call
            gateway.num_siblings += call in gateway.call_sizes
            gateway.call_sizes[call] += 1

    def forget(self, request_id: int) -> None:
        self._note_answered(request_id)
        self._told_waiting.discard(request_id)
        gateway = self._owners.pop(request_id)
        gateway_id = self._gateway_ids.pop(request_id)
        del gateway.engine_ids[gateway_id]
        if call := self._calls.pop(request_id, 0):
            gateway.call_sizes[call] -= 1
            if gateway.call_sizes[call]:
                gateway.num_siblings -= 1
            else:
                del gateway.call_sizes[call]

    def note_scheduled(self, request_id: int) -> None:
        if request_id in self._told_waiting:
            self._told_waiting.remove(request_id)
            self.send_started([request_id])

    def send_started(self, request_ids: Iterable[int]) -> None:
        for request_id in request_ids:
            started = [self._gateway_ids[request_id]]
            self._owners[request_id].outbox.put(Outputs(ids=[], tokens=[], logprobs={}, started=started))

    def deliver(self, outputs: Outputs) -> None:
        """Send each gateway its share of a step's tokens."""
        owners = list(map(self._owners.__getitem__, outputs.ids))
        for request_id, vector in outputs.vectors.items():
            gateway_id = self._gateway_ids[request_id]
            message = pb.EngineMessage(vectors={gateway_id: vector}, finished={gateway_id: pb.FINISH_REASON_LENGTH})
            if cached := outputs.begun[request_id]:
                message.cached_tokens[gateway_id] = cached
            self._owners[request_id].outbox.put(message)
        if len(set(owners)) == 1:  # the usual case, with nothing to split
            owners[0].outbox.put(outputs.renamed(self._gateway_ids))
        else:
            shares: defaultdict[Gateway, list[int]] = defaultdict(list)
            for index, gateway in enumerate(owners):
                shares[gateway].append(index)
            for gateway, indices in shares.items():
                gateway.outbox.put(outputs.select(indices).renamed(self._gateway_ids))
        for request_id in outputs.begun:
            self._note_answered(request_id)
        for request_id in outputs.finished:
            self.forget(request_id)

    def send_failure(self, request_id: int, reason: str, is_model_fault: bool) -> None:
        gateway_id = self._gateway_ids[request_id]
        message = pb.EngineMessage(failed={gateway_id: reason}, model_faults=[gateway_id] if is_model_fault else [])
        self._owners[request_id].outbox.put(message)

    def send_prompt_logprobs(self, request_id: int, tokens: list[Logprobs]) -> None:
        scores = pb.PromptLogprobs(tokens=map(wire.write_logprobs, tokens))
        message = pb.EngineMessage(prompt_logprobs={self._gateway_ids[request_id]: scores})
        self._owners[request_id].outbox.put(message)

    def send_timing(self, request_id: int, prompt_seconds: float) -> None:
        gateway = self._owners[request_id]
        if gateway.wants_timings:
            gateway.outbox.put(pb.EngineMessage(prompt_seconds={self._gateway_ids[request_id]: prompt_seconds}))

    def send_vectors(self, vectors: Mapping[int, bytes]) -> None:
        messages: defaultdict[Gateway, pb.EngineMessage] = defaultdict(pb.EngineMessage)
        for request_id in vectors.keys() & self._owners.keys():
            messages[self._owners[request_id]].vectors[self._gateway_ids[request_id]] = vectors[request_id]
        for gateway, message in messages.items():
            gateway.outbox.put(message)

    def report_to_all(self, draining: bool, cache_changes: Mapping[bytes, bool], waiting: Set[int]) -> None:
        """Most requests start before the next report, so that saying which ones wait costs a step nothing."""
        newly_waiting: defaultdict[Gateway, list[int]] = defaultdict(list)
        for request_id in waiting - self._told_waiting:
            self._told_waiting.add(request_id)
            newly_waiting[self._owners[request_id]].append(self._gateway_ids[request_id])
        for gateway in self.connected:
            self.report(gateway, draining, cache_changes, waiting_ids=newly_waiting[gateway])

    def report(
        self, gateway: Gateway, draining: bool, cache_changes: Mapping[bytes, bool], waiting_ids: Iterable[int] = ()
    ) -> None:
        """Send a status, which is also the heartbeat."""
        others = self.connected - {gateway}
        status = pb.Status(
            draining=draining,
            other_requests=self.num_requests - len(gateway.engine_ids),
            other_siblings=sum(other.num_siblings for other in others),
            other_backlog=sum(other.backlog for other in others),
            waiting_ids=waiting_ids,
        )
        if gateway.watches_cache:
            changes = cache_changes.items()
            status.cached_blocks.extend(short_hash(block_hash) for block_hash, is_held in changes if is_held)
            status.evicted_blocks.extend(short_hash(block_hash) for block_hash, is_held in changes if not is_held)
        gateway.outbox.put(pb.EngineMessage(status=status))

    def _note_answered(self, request_id: int) -> None:
        self._owners[request_id].backlog -= self._uncached_tokens.pop(request_id, 0)
