import itertools
import time
from typing import Protocol

from octavo_api.errors import InvalidRequestError
from octavo_api.fleet.connection import Connection
from octavo_api.fleet.job import Job
from octavo_api.metrics import GatewayMetrics
from octavo_api.settings import FleetSettings
from octavo_proto import engine_pb2 as pb
from octavo_proto.suspects import Suspects

_FINISH_REASONS = {pb.FINISH_REASON_STOP: "stop", pb.FINISH_REASON_LENGTH: "length"}


class Owner(Protocol):
    def objection(self, info: pb.Replica) -> str | None: ...

    def replicas_changed(self) -> None: ...

    def retry_held(self) -> None: ...

    def hold(self, job: Job) -> None: ...

    def rescue(self, jobs: list[Job], crashed: bool, reason: str) -> None: ...


class Replica:
    """A gateway's view of one engine: its own jobs there, the load from others, and what the cache holds."""

    def __init__(self, address: str, settings: FleetSettings, owner: Owner, metrics: GatewayMetrics) -> None:
        self.address, self._owner, self._metrics = address, owner, metrics
        self.connection = Connection(address, settings, self)
        self._ids = itertools.count(1)
        self._reset()

    def _reset(self) -> None:
        self.info = pb.Replica()
        self.weights = ""
        self.is_ready = self.draining = self._watching = self._has_vocabulary = False
        self.jobs: dict[int, Job] = {}
        self.suspects = Suspects()
        self.cached_blocks: set[int] = set()  # a mirror of the engine's, so no larger than its pool
        self._own_backlog = self._other_backlog = self._other_requests = 0

    @property
    def num_requests(self) -> int:
        return len(self.jobs) + self._other_requests

    @property
    def is_full(self) -> bool:
        return self.num_requests >= self.info.max_requests

    @property
    def backlog(self) -> int:
        """Prompt tokens still to be computed."""
        return self._own_backlog + self._other_backlog

    def suits(self, job: Job) -> bool:
        choice = job.choice
        return (
            self.is_ready
            and (not choice.has_begun or job.weights == self.weights)
            and len(choice.request.prompt_tokens) + len(choice.tokens) < self.info.max_model_len
        )

    def can_take(self, job: Job) -> bool:
        kin = +job.family.suspects_at if job.crashes else None
        return self.suits(job) and self.suspects.allow(job.crashes) and (not kin or self.address in kin)

    def drawbacks(self, job: Job) -> tuple[bool, ...]:
        """Reasons to prefer another replica, the gravest first."""
        request = job.choice.request
        cuts_it_short = len(request.prompt_tokens) + request.max_tokens > self.info.max_model_len
        return cuts_it_short, self.suspects.on_trial, self.is_full

    def watch_cache(self) -> None:
        if self.is_ready and not self._watching:
            self._watching = self.connection.next_message().watch_cache = True

    def submit(self, job: Job, uncached_tokens: int) -> None:
        job.address, job.wire_id, job.weights = self.address, next(self._ids), self.weights
        job.uncached_tokens = uncached_tokens
        self.jobs[job.wire_id] = job
        self._own_backlog += uncached_tokens
        self.suspects.add(job.crashes)
        if job.crashes:
            job.family.suspects_at[self.address] += 1
        message = self.connection.next_message()
        if (vocabulary := job.choice.prepared.vocabulary) and not self._has_vocabulary:
            self._has_vocabulary = True
            message.vocabulary.CopyFrom(vocabulary)
        request = job.choice.write_request(message.requests.add())
        request.id, request.crashes, request.uncached_tokens = job.wire_id, job.crashes, uncached_tokens
        # A context that follows the free memory can come back from a restart a little shorter.
        request.max_tokens = min(request.max_tokens, self.info.max_model_len - len(request.prompt_tokens))
        request.sampling.min_tokens = min(request.sampling.min_tokens, request.max_tokens)

    def withdraw(self, job: Job) -> None:
        """Tokens that are still on their way are dropped, so the job can go on elsewhere at once."""
        self._forget(job)
        self.connection.next_message().aborted_ids.append(job.wire_id)

    def greeted(self, replica: pb.Replica) -> str | None:
        if objection := self._owner.objection(replica):
            return objection
        self.info, self.is_ready = replica, True
        self.weights = f"{replica.weights_hash} {replica.dtype} {replica.quantization}"
        self._owner.replicas_changed()
        return None

    def disconnected(self, reason: str) -> None:
        jobs, crashed = list(self.jobs.values()), not self.draining
        for job in jobs:
            self._forget(job)
        self._reset()
        self._owner.rescue(jobs, crashed, reason)

    def received(self, message: pb.EngineMessage) -> None:
        suspects = self.suspects.count
        for wire_id, scores in message.prompt_logprobs.items():
            if job := self.jobs.get(wire_id):
                job.choice.add_prompt_logprobs(scores.tokens)
        for wire_id, reason in message.failed.items():
            if job := self.jobs.get(wire_id):
                self._forget(job)
                job.choice.fail(InvalidRequestError(job.choice.prepared.grammar_field, reason))
        if message.ids:
            self._deliver(message)
        if self.suspects.count < suspects:
            self._owner.retry_held()
        for wire_id in message.deferred_ids:
            if job := self.jobs.get(wire_id):
                self._forget(job)
                self._owner.hold(job)
        if message.HasField("status"):
            self._update(message.status)

    def _update(self, status: pb.Status) -> None:
        self._other_requests, self._other_backlog = status.other_requests, status.other_backlog
        self.cached_blocks.difference_update(status.evicted_blocks)
        self.cached_blocks.update(status.cached_blocks)
        if status.draining and not self.draining:
            self.draining, self.is_ready = True, False
            self._owner.replicas_changed()

    def _deliver(self, message: pb.EngineMessage) -> None:
        logprobs, finished, now, count = dict(message.logprobs), dict(message.finished), time.monotonic(), 0
        for wire_id, cached in message.cached_tokens.items():
            if (job := self.jobs.get(wire_id)) and not job.choice.tokens:
                job.choice.cached_tokens = cached
        last_index = {wire_id: index for index, wire_id in enumerate(message.ids)} if finished else {}
        for index, (wire_id, token) in enumerate(zip(message.ids, message.tokens, strict=True)):
            if (job := self.jobs.get(wire_id)) is None:
                continue
            if job.uncached_tokens is not None:
                self._settle(job)
                job.crashes = job.held_since = 0
            choice, is_last = job.choice, wire_id in finished and last_index[wire_id] == index
            choice.add(token, logprobs.get(index), _FINISH_REASONS[finished[wire_id]] if is_last else None)
            self._metrics.note_token(job, now)
            count += 1
            if is_last:
                self._forget(job)
            elif choice.finish_reason:  # by a stop string, which the engine cannot see
                self.withdraw(job)
            elif choice.unread > job.max_unread:
                job.paused = True
                self.withdraw(job)
        self._metrics.generation_tokens.inc(count)

    def _settle(self, job: Job) -> None:
        if job.uncached_tokens is not None:
            self._own_backlog -= job.uncached_tokens
            self.suspects.remove(job.crashes)
            if job.crashes:
                job.family.suspects_at[self.address] -= 1
            job.uncached_tokens = None

    def _forget(self, job: Job) -> None:
        self._settle(job)
        del self.jobs[job.wire_id]
        job.address = ""
