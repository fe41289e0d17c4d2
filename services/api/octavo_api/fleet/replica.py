import itertools
import time
from typing import NamedTuple, Protocol

from octavo_api.errors import InvalidRequestError, ModelError
from octavo_api.fleet.connection import Connection
from octavo_api.fleet.job import Job, JobState
from octavo_api.metrics import GatewayMetrics
from octavo_api.settings import FleetSettings
from octavo_proto import engine_pb2 as pb
from octavo_proto.suspects import Suspects

_FINISH_REASONS = {pb.FINISH_REASON_STOP: "stop", pb.FINISH_REASON_LENGTH: "length"}


class Drawbacks(NamedTuple):
    """Reasons to prefer another replica for a job. They compare as a tuple, so the gravest comes first."""

    cuts_output_short: bool
    has_trial: bool
    is_full: bool


class Owner(Protocol):
    """What a replica needs of its fleet."""

    def objection(self, info: pb.Replica) -> str | None: ...

    def replicas_changed(self) -> None: ...

    def retry_held(self) -> None: ...

    def hold(self, job: Job) -> None: ...

    def rescue(self, jobs: list[Job], crashed: bool, reason: str) -> None: ...


class Replica:
    """A gateway's view of one engine: its own jobs there, the load from others, and what the cache holds."""

    def __init__(self, address: str, settings: FleetSettings, owner: Owner, metrics: GatewayMetrics) -> None:
        self.address = address
        self._owner = owner
        self._metrics = metrics
        self.connection = Connection(address, settings, listener=self)
        self._wire_ids = itertools.count(1)
        self._reset()

    def _reset(self) -> None:
        """Forget all that belongs to one stream."""
        self.info = pb.Replica()
        self.weights = ""  # equal on two replicas only if they would give the same tokens
        self.features: frozenset[str] = frozenset()
        self.is_ready = False
        self.draining = False
        self.jobs: dict[int, Job] = {}  # by wire id
        self.suspects = Suspects()
        self.cached_blocks: set[int] = set()  # a mirror of the engine's, so no larger than its pool
        self._is_watching_cache = False
        self._has_vocabulary = False
        self._own_backlog = 0
        self._other_backlog = 0
        self._other_requests = 0

    # What the fleet calls

    @property
    def num_requests(self) -> int:
        return len(self.jobs) + self._other_requests

    @property
    def room(self) -> int:
        """How many more requests its queue takes."""
        return max(self.info.max_requests - self.num_requests, 0)

    @property
    def backlog(self) -> int:
        """Prompt tokens still to be computed."""
        return self._own_backlog + self._other_backlog

    def suits(self, job: Job) -> bool:
        """Whether the job would get the right tokens here."""
        choice = job.choice
        has_its_weights = not choice.has_begun or job.weights == self.weights
        fits_context = len(choice.request.prompt_tokens) + len(choice.tokens) < self.info.max_model_len
        return self.is_ready and has_its_weights and fits_context and job.needs <= self.features

    def can_take(self, job: Job) -> bool:
        """Whether the job may start here now. A suspect may have to wait even for a replica that suits it."""
        if not self.suits(job):
            return False
        if not job.is_suspect:
            return True
        sibling_addresses = job.siblings.suspect_addresses
        joins_its_siblings = not sibling_addresses or self.address in sibling_addresses
        return joins_its_siblings and self.suspects.allow(job.crashes)

    def drawbacks(self, job: Job) -> Drawbacks:
        request = job.choice.request
        return Drawbacks(
            cuts_output_short=len(request.prompt_tokens) + request.max_tokens > self.info.max_model_len,
            has_trial=self.suspects.on_trial,
            is_full=not self.room,
        )

    def watch_cache(self) -> None:
        if self.is_ready and not self._is_watching_cache:
            self._is_watching_cache = True
            self.connection.next_message().watch_cache = True

    def submit(self, job: Job, uncached_tokens: int) -> None:
        job.state = JobState.SUBMITTED
        job.address = self.address
        job.wire_id = next(self._wire_ids)
        job.weights = self.weights
        job.uncached_tokens = uncached_tokens
        self.jobs[job.wire_id] = job
        self._own_backlog += uncached_tokens
        self.suspects.add(job.crashes)
        if job.is_suspect:
            job.siblings.suspects_at[self.address] += 1
        self._send(job)

    def withdraw(self, job: Job, new_state: JobState) -> None:
        """Tokens that are still on their way are dropped, so the job can go on elsewhere at once."""
        self._remove(job, new_state)
        self.connection.next_message().aborted_ids.append(job.wire_id)

    # What the connection calls

    def greeted(self, replica: pb.Replica) -> str | None:
        if objection := self._owner.objection(replica):
            return objection
        self.info = replica
        self.features = frozenset(replica.features)
        self.is_ready = True
        self.weights = f"{replica.weights_hash} {replica.dtype} {replica.quantization}"
        self._owner.replicas_changed()
        return None

    def disconnected(self, reason: str) -> None:
        jobs = list(self.jobs.values())
        crashed = not self.draining
        for job in jobs:
            self._remove(job, JobState.UNPLACED)
        self._reset()
        self._owner.rescue(jobs, crashed=crashed, reason=reason)

    def received(self, message: pb.EngineMessage) -> None:
        """What it says of a job that has been withdrawn meanwhile is ignored."""
        suspects_before = self.suspects.count
        for wire_id, scores in message.prompt_logprobs.items():
            if job := self.jobs.get(wire_id):
                job.choice.add_prompt_logprobs(scores.tokens)
        for wire_id, reason in message.failed.items():
            if job := self.jobs.get(wire_id):
                self._remove(job, JobState.ENDED)
                if wire_id in message.model_faults:
                    job.choice.fail(ModelError(reason))
                else:
                    job.choice.fail(InvalidRequestError(job.choice.prepared.grammar_field, reason))
        if message.ids:
            self._deliver(message)
        if self.suspects.count < suspects_before:  # a held job may have been waiting for that
            self._owner.retry_held()
        for wire_id in message.deferred_ids:
            if job := self.jobs.get(wire_id):
                self._remove(job, JobState.UNPLACED)
                self._owner.hold(job)
        if message.HasField("status"):
            self._update(message.status)

    def _send(self, job: Job) -> None:
        message = self.connection.next_message()
        vocabulary = job.choice.prepared.vocabulary
        if vocabulary and not self._has_vocabulary:
            self._has_vocabulary = True
            message.vocabulary.CopyFrom(vocabulary)
        request = job.choice.write_request(message.requests.add())
        request.id = job.wire_id
        request.crashes = job.crashes
        request.uncached_tokens = job.uncached_tokens
        # A context that follows the free memory can come back from a restart a little shorter.
        request.max_tokens = min(request.max_tokens, self.info.max_model_len - len(request.prompt_tokens))
        request.sampling.min_tokens = min(request.sampling.min_tokens, request.max_tokens)

    def _update(self, status: pb.Status) -> None:
        self._other_requests = status.other_requests
        self._other_backlog = status.other_backlog
        self.cached_blocks.difference_update(status.evicted_blocks)
        self.cached_blocks.update(status.cached_blocks)
        if status.draining and not self.draining:
            self.draining = True
            self.is_ready = False
            self._owner.replicas_changed()

    def _deliver(self, message: pb.EngineMessage) -> None:
        """Hand each token to its choice. The loop runs for every token, so its look-ups are made before it."""
        for wire_id, cached in message.cached_tokens.items():
            job = self.jobs.get(wire_id)
            if job and not job.choice.tokens:  # a job that has moved keeps its first replica's figure
                job.choice.cached_tokens = cached
        logprobs = dict(message.logprobs)
        finished = dict(message.finished)
        last_index = {wire_id: index for index, wire_id in enumerate(message.ids)} if finished else {}
        submitted = JobState.SUBMITTED
        now = time.monotonic()
        num_delivered = 0
        for index, (wire_id, token) in enumerate(zip(message.ids, message.tokens, strict=True)):
            job = self.jobs.get(wire_id)
            if job is None:
                continue
            if job.state is submitted:
                self._start_streaming(job)
            choice = job.choice
            is_last = wire_id in finished and last_index[wire_id] == index
            finish_reason = _FINISH_REASONS[finished[wire_id]] if is_last else None
            choice.add(token, logprobs.get(index), finish_reason)
            self._metrics.note_token(job, now)
            num_delivered += 1
            if is_last:
                self._remove(job, JobState.ENDED)
            elif choice.finish_reason:  # by a stop string, which the engine cannot see
                self.withdraw(job, JobState.ENDED)
            elif choice.unread > job.max_unread:
                self.withdraw(job, JobState.PAUSED)
        self._metrics.generation_tokens.inc(num_delivered)

    def _start_streaming(self, job: Job) -> None:
        """A token is progress, which clears the job of suspicion and renews its --hold-timeout."""
        self._uncount_submitted(job)
        job.state = JobState.STREAMING
        job.crashes = 0
        job.held_since = 0

    def _uncount_submitted(self, job: Job) -> None:
        """Only a SUBMITTED job counts towards the backlog and the suspects."""
        self._own_backlog -= job.uncached_tokens
        self.suspects.remove(job.crashes)
        if job.is_suspect:
            job.siblings.suspects_at[self.address] -= 1

    def _remove(self, job: Job, new_state: JobState) -> None:
        if job.state is JobState.SUBMITTED:
            self._uncount_submitted(job)
        del self.jobs[job.wire_id]
        job.state = new_state
        job.address = ""
