"""The gateways that are connected: which requests are whose, and what each is told about the rest."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from octavo_engine.links import wire
from octavo_engine.scheduling.outputs import Outputs
from octavo_proto import engine_pb2 as pb
from octavo_proto.block_hashes import short_hash
from octavo_proto.steps import Logprobs
from octavo_proto.suspects import Suspects

_MAX_MERGED = 8192


class Outbox:
    """What is to be sent to a gateway. If it falls behind, the tokens of several steps go in one message."""

    def __init__(self) -> None:
        self._items: deque[pb.EngineMessage | Outputs | Exception] = deque()
        self._has_items = asyncio.Event()

    def put(self, item: pb.EngineMessage | Outputs | Exception) -> None:
        if (
            isinstance(item, Outputs)
            and self._items
            and isinstance(last := self._items[-1], Outputs)
            and len(last.ids) < _MAX_MERGED
        ):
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
    backlog: int = 0
    watches_cache: bool = False
    vocabulary: pb.Vocabulary = field(default_factory=pb.Vocabulary)
    vocabulary_key: bytes = b""


class Gateways:
    def __init__(self) -> None:
        self.connected: set[Gateway] = set()
        self.suspects = Suspects()
        self._owners: dict[int, Gateway] = {}
        self._gateway_ids: dict[int, int] = {}
        self._unanswered: dict[int, tuple[int, int]] = {}  # uncached tokens and crashes

    def __iter__(self) -> Iterator[Gateway]:
        return iter(list(self.connected))

    @property
    def num_requests(self) -> int:
        return len(self._owners)

    @property
    def route_by_status(self) -> bool:
        return len(self.connected) > 1 or any(gateway.watches_cache for gateway in self.connected)

    def adopt(self, gateway: Gateway, submitted: pb.Request, request_id: int) -> None:
        gateway.engine_ids[submitted.id] = request_id
        self._owners[request_id], self._gateway_ids[request_id] = gateway, submitted.id
        self._unanswered[request_id] = submitted.uncached_tokens, submitted.crashes
        gateway.backlog += submitted.uncached_tokens
        self.suspects.add(submitted.crashes)

    def forget(self, request_id: int) -> None:
        if request_id in self._unanswered:
            self._answered(request_id)
        gateway, gateway_id = self._owners.pop(request_id), self._gateway_ids.pop(request_id)
        del gateway.engine_ids[gateway_id]

    def deliver(self, outputs: Outputs) -> None:
        owners = list(map(self._owners.__getitem__, outputs.ids))
        if len(set(owners)) == 1:
            owners[0].outbox.put(outputs.renamed(self._gateway_ids))
        else:
            shares: defaultdict[Gateway, list[int]] = defaultdict(list)
            for index, gateway in enumerate(owners):
                shares[gateway].append(index)
            for gateway, indices in shares.items():
                gateway.outbox.put(outputs.select(indices).renamed(self._gateway_ids))
        for request_id in outputs.begun:
            self._answered(request_id)
        for request_id in outputs.finished:
            self.forget(request_id)

    def send_failure(self, request_id: int, reason: str) -> None:
        gateway, gateway_id = self._owners[request_id], self._gateway_ids[request_id]
        gateway.outbox.put(pb.EngineMessage(failed={gateway_id: reason}))

    def send_prompt_logprobs(self, request_id: int, tokens: list[Logprobs]) -> None:
        gateway, gateway_id = self._owners[request_id], self._gateway_ids[request_id]
        scores = pb.PromptLogprobs(tokens=map(wire.write_logprobs, tokens))
        gateway.outbox.put(pb.EngineMessage(prompt_logprobs={gateway_id: scores}))

    def report(self, gateway: Gateway, draining: bool, cache_changes: Mapping[bytes, bool]) -> None:
        status = pb.Status(
            draining=draining,
            other_requests=self.num_requests - len(gateway.engine_ids),
            other_backlog=sum(other.backlog for other in self.connected) - gateway.backlog,
        )
        if gateway.watches_cache:
            status.cached_blocks.extend(short_hash(block) for block, held in cache_changes.items() if held)
            status.evicted_blocks.extend(short_hash(block) for block, held in cache_changes.items() if not held)
        gateway.outbox.put(pb.EngineMessage(status=status))

    def _answered(self, request_id: int) -> None:
        uncached_tokens, crashes = self._unanswered.pop(request_id)
        self._owners[request_id].backlog -= uncached_tokens
        self.suspects.remove(crashes)
