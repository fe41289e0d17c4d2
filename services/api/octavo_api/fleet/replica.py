import itertools
import time
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from octavo_api.errors import InvalidRequestError, ModelError
from octavo_api.fleet import blame
from octavo_api.fleet.connection import Connection, LinkTls
from octavo_api.fleet.control import Control
from octavo_api.fleet.control_link import ControlLink
from octavo_api.fleet.identity import ModelIdentity
from octavo_api.fleet.job import Activity, Job, JobState, Trial
from octavo_api.fleet.metrics import GatewayMetrics
from octavo_api.requests.prepared import ADAPTERS, EXPERTS, IMAGES
from octavo_api.settings import FleetSettings
from octavo_proto import PROTOCOL_VERSION
from octavo_proto import engine_pb2 as pb
from octavo_proto.control import model_key

_FINISH_REASONS = {pb.FINISH_REASON_STOP: "stop", pb.FINISH_REASON_LENGTH: "length"}
_REQUEST_OVERHEAD_BYTES = 2048  # an engine takes about as long over any request as over this much of a prompt
_CATCH_UP_SECONDS = 0.25  # a reader is slow only if it stays behind: one message can bring many steps' tokens


class Drawbacks(NamedTuple):
    """Reasons to prefer another replica for a job. They compare as a tuple, so the gravest comes first."""

    cuts_output_short: bool
    has_trial: bool
    is_full: bool
    computes_otherwise: bool  # than where the job or its siblings ran, so that no fingerprint would describe the reply


class Placer(Protocol):
    """What a replica needs of its fleet's `Placement`."""

    def submit(self, jobs: Sequence[Job]) -> None: ...

    def retry_held(self) -> None: ...

    def try_elsewhere(self, job: Job) -> bool: ...


class Owner(Protocol):
    """What a replica needs of its fleet."""

    identity: ModelIdentity
    control: Control

    @property
    def placement(self) -> Placer: ...

    def replicas_changed(self) -> None: ...

    def rescue(self, jobs: list[Job], crashed: bool, reason: str) -> None: ...


class Replica:
    """A gateway's view of one engine: its own jobs there, the load from others, and what the cache holds."""

    def __init__(
        self, address: str, settings: FleetSettings, owner: Owner, metrics: GatewayMetrics, tls: LinkTls | None = None
    ) -> None:
        self.address = address
        self._owner = owner
        self._metrics = metrics
        self.connection = Connection(address, settings, listener=self, tls=tls)
        identity = owner.identity
        self.control_link = ControlLink(self.connection, model_key(identity.config_hash, identity.tokenizer_hash))
        self._wire_ids = itertools.count(1)
        self.objection: str | None = None  # why its last greeting was refused
        self.has_other_protocol = False
        self.loading = ""  # the stage of its worker's start, until it has greeted
        self._reset()

    def _reset(self) -> None:
        """Forget all that belongs to one stream."""
        self.info = pb.Replica()
        self.weights = ""  # equal on two replicas only if they would give the same tokens
        self.takes: frozenset[str] = frozenset()  # of IMAGES, ADAPTERS and EXPERTS
        self._is_greeted = False
        self.draining = False
        self.jobs: dict[int, Job] = {}  # by wire id
        self._on_trial: dict[Job, Trial] = {}  # all of one trial
        self._has_freed_suspects = False
        self.cached_blocks: set[int] = set()  # a mirror of the engine's, so no larger than its pool and tiers
        self._is_watching_cache = False
        self._has_vocabulary = False
        self._own_backlog = 0
        self._other_backlog = 0
        self._other_requests = 0
        self.other_calls = 0

    # What the fleet calls

    @property
    def is_member(self) -> bool:
        """Whether it takes part in an administrator's changes."""
        return self._is_greeted and not self.draining

    @property
    def is_ready(self) -> bool:
        """One that is asleep, or is swapping its weights, still counts."""
        return self.is_member and not self.info.condition.problem

    @property
    def num_requests(self) -> int:
        return len(self.jobs) + self._other_requests

    @property
    def trial(self) -> Trial | None:
        return next(iter(self._on_trial.values()), None)

    @property
    def backlog(self) -> int:
        """Prompt tokens still to be computed."""
        return self._own_backlog + self._other_backlog

    def suits(self, job: Job) -> bool:
        """Whether the job would get the right tokens here."""
        choice = job.choice
        has_its_weights = not choice.has_begun or job.weights == self._weights_for(job)
        next_token = 0 if self.info.vector_size else 1
        fits_context = len(choice.request.prompt_tokens) + len(choice.tokens) + next_token <= self.info.max_model_len
        has_its_needs = job.needs <= self.takes and self.address not in job.siblings.unable
        condition = self.info.condition
        has_its_version = self._owner.control.may_run_on(job.siblings, condition.weights)
        is_serving = self.is_ready and not condition.is_resting
        return is_serving and has_its_version and has_its_weights and fits_context and has_its_needs

    def is_changing_for(self, job: Job) -> bool:
        """Whether it has yet to wake, or to take the job's version of the weights."""
        condition = self.info.condition
        return condition.is_resting or condition.weights.stamp < self._owner.control.weights_for(job.siblings).stamp

    def can_take(self, job: Job) -> bool:
        """Whether the job may start here now. After a crash, it may have to wait even for a replica that suits it."""
        return self.suits(job) and blame.may_start(job, address=self.address, trial_there=self.trial)

    def drawbacks(self, job: Job) -> Drawbacks:
        request = job.choice.request
        return Drawbacks(
            cuts_output_short=len(request.prompt_tokens) + request.max_tokens > self.info.max_model_len,
            has_trial=bool(self._on_trial),
            is_full=self.num_requests >= self.info.max_requests,
            computes_otherwise=job.siblings.arithmetic not in ("", self._arithmetic_for(job)),
        )

    def watch_cache(self) -> None:
        if self.is_ready and not self._is_watching_cache:
            self._is_watching_cache = True
            self.connection.next_message().watch_cache = True

    def submit(self, job: Job, uncached_tokens: int) -> None:
        job.state = JobState.SUBMITTED
        job.address = self.address
        job.wire_id = next(self._wire_ids)
        job.weights = self._weights_for(job)
        job.siblings.weights = self.info.condition.weights
        job.uncached_tokens = uncached_tokens
        job.resumed_at = len(job.choice.tokens)
        job.withheld = []
        job.siblings.arithmetic = self._arithmetic_for(job)
        job.choice.note_replica(job.siblings.arithmetic)
        self.jobs[job.wire_id] = job
        self._own_backlog += uncached_tokens
        job.activity = Activity.UNANNOUNCED if job.is_suspect else Activity.ACTIVE
        if job.trial:
            self._on_trial[job] = job.trial
        self._send(job)

    def withdraw(self, job: Job, new_state: JobState) -> None:
        """Tokens that are still on their way are dropped, so the job can go on elsewhere at once."""
        self._remove(job, new_state)
        self.connection.next_message().aborted_ids.append(job.wire_id)

    # What the connection calls

    def greeted(self, replica: pb.Replica, control: pb.Control | None = None) -> str | None:
        self.loading = ""
        self.has_other_protocol = replica.protocol != PROTOCOL_VERSION
        self.objection = self._owner.identity.objection(replica)
        if self.objection:
            return self.objection
        if control:
            self._owner.control.receive(self.control_link, control)
        self._is_greeted = True
        self._describe(replica)
        return None

    def stream_ended(self) -> None:
        self.loading = ""
        self.control_link.close()

    def disconnected(self, reason: str) -> None:
        jobs = list(self.jobs.values())
        crashed = not self.draining
        self._on_trial.clear()  # there is no engine to tell
        for job in jobs:
            self._remove(job, JobState.UNPLACED)
        self._reset()
        self._owner.rescue(jobs, crashed=crashed, reason=reason)

    def received(self, message: pb.EngineMessage) -> None:
        """What it says of a job that has been withdrawn meanwhile is ignored."""
        now = time.monotonic()
        if not self._is_greeted and message.HasField("loading"):
            self.loading = message.loading
        if message.HasField("control"):
            self._owner.control.receive(self.control_link, message.control)
        if message.HasField("replica"):
            self._describe(message.replica)
        for wire_id in message.returned_ids:
            if job := self.jobs.get(wire_id):
                self._remove(job, JobState.UNPLACED)
                self._owner.placement.submit([job])
        for wire_id in message.started_ids:
            if job := self.jobs.get(wire_id):
                self._note_started(job)
        for wire_id, scores in message.prompt_logprobs.items():
            if job := self.jobs.get(wire_id):
                job.choice.add_prompt_logprobs(scores.tokens)
        for run in message.routed_experts:
            if (job := self.jobs.get(run.id)) and job.choice.routed_experts:
                job.choice.routed_experts.add(run)
        for wire_id, seconds in message.prompt_seconds.items():
            if job := self.jobs.get(wire_id):
                job.timeline.note_scheduled(seconds_ago=seconds, now=now)
        for wire_id in message.preempted_ids:
            if job := self.jobs.get(wire_id):
                job.timeline.note_preempted()
        for wire_id in message.resumed_ids:
            if job := self.jobs.get(wire_id):
                job.timeline.note_resumed()
        for wire_id, cached in message.cached_tokens.items():
            if (job := self.jobs.get(wire_id)) and not job.choice.tokens:  # a moved job keeps its first figure
                job.choice.cached_tokens = cached
        for wire_id, vector in message.vectors.items():
            if job := self.jobs.get(wire_id):
                self._deliver_vector(job, vector, now)
        for wire_id, reason in message.failed.items():
            if job := self.jobs.get(wire_id):
                self._note_failed(job, reason, is_model_fault=wire_id in message.model_faults)
        if message.ids:
            self._deliver_tokens(message, now)
        if self._has_freed_suspects:  # a held job may have been waiting for that
            self._has_freed_suspects = False
            self._owner.placement.retry_held()
        if message.HasField("status"):
            self._update(message.status)

    def _describe(self, replica: pb.Replica) -> None:
        self.info = replica
        offers = {IMAGES: bool(replica.image_settings), ADAPTERS: replica.max_loras > 0, EXPERTS: replica.experts_shape}
        self.takes = frozenset(need for need, is_offered in offers.items() if is_offered)
        self.weights = f"{replica.weights_hash} {replica.dtype} {replica.quantization}"
        self.cached_blocks.clear()
        self._is_watching_cache = False
        self._owner.replicas_changed()

    def _weights_for(self, job: Job) -> str:
        """What must be equal on two replicas for the job to move between them."""
        info = self.info
        of_images = info.image_arithmetic if IMAGES in job.needs else ""
        return f"{self.weights} {info.logprobs_mode} {of_images}"

    def _arithmetic_for(self, job: Job) -> str:
        """All that decides the job's bits here."""
        lora_rank = self.info.max_lora_rank if ADAPTERS in job.needs else 0  # its products have that shape
        return f"{self._weights_for(job)} {self.info.build} {lora_rank}"

    def _send(self, job: Job) -> None:
        size = _REQUEST_OVERHEAD_BYTES + job.choice.prepared.size + 3 * len(job.choice.tokens)
        message = self.connection.next_message(size)
        vocabulary = job.choice.prepared.vocabulary
        if vocabulary and not self._has_vocabulary:
            self._has_vocabulary = True
            message.vocabulary.CopyFrom(vocabulary)
        request = job.choice.write_request(message.requests.add())
        request.id = job.wire_id
        request.weights_stamp = self.info.condition.weights.stamp
        request.tenant = job.siblings.tenant
        if not job.siblings.is_single:
            request.call = job.siblings.number
        if job.is_suspect:
            request.is_suspect = True
            request.trial = job.trial.number if job.trial else 0
        request.uncached_tokens = job.uncached_tokens
        # A context that follows the free memory can come back from a restart a little shorter.
        request.max_tokens = min(request.max_tokens, self.info.max_model_len - len(request.prompt_tokens))
        request.sampling.min_tokens = min(request.sampling.min_tokens, request.max_tokens)

    def _note_started(self, job: Job) -> None:
        if job.activity is Activity.UNANNOUNCED:
            self.connection.next_message().confirmed_ids.append(job.wire_id)
        job.activity = Activity.ACTIVE

    def _note_failed(self, job: Job, reason: str, is_model_fault: bool) -> None:
        may_load_elsewhere = is_model_fault and job.state is JobState.SUBMITTED and job.needs
        self._remove(job, JobState.UNPLACED)
        if may_load_elsewhere:
            job.siblings.unable.add(self.address)
            if self._owner.placement.try_elsewhere(job):
                return
        job.state = JobState.ENDED
        if is_model_fault:
            job.choice.fail(ModelError(reason))
        else:
            job.choice.fail(InvalidRequestError(job.choice.prepared.grammar_field, reason))

    def _update(self, status: pb.Status) -> None:
        for wire_id in status.waiting_ids:
            if job := self.jobs.get(wire_id):
                job.activity = Activity.WAITING
        self.other_calls = status.other_requests - status.other_siblings
        self._other_requests = status.other_requests
        self._other_backlog = status.other_backlog
        self.cached_blocks.difference_update(status.evicted_blocks)
        self.cached_blocks.update(status.cached_blocks)
        if status.draining and not self.draining:
            self.draining = True
            self._owner.replicas_changed()

    def _deliver_tokens(self, message: pb.EngineMessage, now: float) -> None:
        """Hand each token to its choice. The loop runs for every token, so its look-ups are made before it."""
        logprobs = dict(message.logprobs)
        finished = dict(message.finished)
        last_index = {wire_id: index for index, wire_id in enumerate(message.ids)} if finished else {}
        submitted = JobState.SUBMITTED
        num_delivered = 0
        for index, (wire_id, token) in enumerate(zip(message.ids, message.tokens, strict=True)):
            job = self.jobs.get(wire_id)
            if job is None:
                continue
            choice = job.choice
            is_last = wire_id in finished and last_index[wire_id] == index
            if job.state is submitted:
                if len(job.withheld) < job.probation and not is_last:
                    job.withheld.append((token, logprobs.get(index)))
                    continue
                num_delivered += self._start_streaming(job, now)
                if choice.finish_reason:  # by a stop string among the withheld tokens
                    self.withdraw(job, JobState.ENDED)
                    continue
            finish_reason = _FINISH_REASONS[finished[wire_id]] if is_last else None
            choice.add(token, logprobs.get(index), finish_reason)
            self._metrics.note_token(job, now)
            num_delivered += 1
            if is_last:
                self._remove(job, JobState.ENDED)
            elif choice.finish_reason:  # by a stop string, which the engine cannot see
                self.withdraw(job, JobState.ENDED)
            elif choice.unread > job.max_unread:
                self._note_behind(job, now)
        self._metrics.generation_tokens.inc(num_delivered)

    def _deliver_vector(self, job: Job, vector: bytes, now: float) -> None:
        """It is the whole answer of a model that pools."""
        self._remove(job, JobState.ENDED)
        job.acquit()
        self._metrics.note_token(job, now)
        job.choice.vector = vector
        job.choice.finish("length")

    def _note_behind(self, job: Job, now: float) -> None:
        job.behind_since = job.behind_since or now
        if now - job.behind_since >= _CATCH_UP_SECONDS:
            self.withdraw(job, JobState.PAUSED)

    def _start_streaming(self, job: Job, now: float) -> int:
        """A token is progress, which clears the job of suspicion. Returns how many withheld ones its choice took."""
        self._uncount_submitted(job)
        job.state = JobState.STREAMING
        job.acquit()
        choice = job.choice
        for token, logprobs in job.withheld:
            if not choice.finish_reason:
                choice.add(token, logprobs, engine_finish=None)
                self._metrics.note_token(job, now)
        job.withheld = []
        return len(choice.tokens) - job.resumed_at

    def _uncount_submitted(self, job: Job) -> None:
        """Only a SUBMITTED job counts towards the backlog, or can be a suspect."""
        self._own_backlog -= job.uncached_tokens
        if job.is_suspect:
            self._has_freed_suspects = True
            if self._on_trial.pop(job, None):
                self.connection.next_message().tried_ids.append(job.wire_id)

    def _remove(self, job: Job, new_state: JobState) -> None:
        if job.state is JobState.SUBMITTED:
            self._uncount_submitted(job)
        del self.jobs[job.wire_id]
        job.timeline.note_resumed()
        job.state = new_state
        job.address = ""
