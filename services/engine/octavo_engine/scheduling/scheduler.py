import bisect
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from octavo_engine.cache.manager import Added, KVCacheManager
from octavo_engine.request import Request
from octavo_engine.scheduling.fair_queue import FairQueue
from octavo_engine.scheduling.lora_slots import LoraSlots
from octavo_proto.steps import Capacity, Logprobs, Step, StepResult

# With two, the worker finds the next step waiting whenever it finishes one.
STEPS_IN_FLIGHT = 2
# Cached prompts and long lists of token ids cost no budget, but both ends must copy them. A step admits no more once
# its new requests hold this many numbers.
_MAX_ADMITTED_SIZE = 1 << 18
_MAX_LOOKAHEAD = 512  # of all running requests together, since a large batch has short drafts and needs its KV cache


@dataclass(slots=True)
class Totals:
    """Counts for the metrics. They outlive a scheduler, which lasts only as long as its worker."""

    preemptions: int = 0
    prefix_cache_queries: int = 0
    prefix_cache_hits: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0


@dataclass(slots=True)
class Outputs:
    """A step's tokens, in columns, so that the usual token costs no object of its own. tokens[i] continues ids[i]."""

    ids: list[int]
    tokens: list[int]
    logprobs: dict[int, Logprobs]  # by index into `tokens`
    # By request id
    vectors: dict[int, bytes] = field(default_factory=dict)  # from a model that pools, in place of tokens
    begun: dict[int, int] = field(default_factory=dict)  # those with their first output here: their cached tokens
    finished: dict[int, Literal["stop", "length"]] = field(default_factory=dict)  # those with their last: why

    def select(self, indices: list[int]) -> "Outputs":
        """The tokens at `indices` with their logprobs, and nothing else."""
        logprobs = {}
        if self.logprobs:
            logprobs = {new: self.logprobs[old] for new, old in enumerate(indices) if old in self.logprobs}
        return Outputs([self.ids[index] for index in indices], [self.tokens[index] for index in indices], logprobs)

    def drop(self, indices: list[int]) -> None:
        """Remove the tokens at `indices`, which ascend."""
        if self.logprobs:
            kept = set(range(len(self.ids))).difference(indices)
            self.logprobs = self.select(sorted(kept)).logprobs
        for index in reversed(indices):
            del self.ids[index]
            del self.tokens[index]


class Scheduler:
    """Continuous batching under one token budget. There are no phases, only tokens not yet computed.

    `schedule` may be called again before `update` has the last step's result: a token still being sampled is
    scheduled by count, and the worker fills it in. Results must come back in order.
    """

    def __init__(
        self, capacity: Capacity, prefix_caching: bool, totals: Totals | None = None, on_disk: Iterable[bytes] = ()
    ) -> None:
        self._totals = totals or Totals()
        self.capacity = capacity
        self._lookahead = 0  # spare KV slots after a request's tokens, in which the worker may check its draft tokens
        self.cache = KVCacheManager(capacity, prefix_caching and not capacity.whole_prompts, on_disk)
        self.requests: dict[int, Request] = {}
        self.waiting = FairQueue()
        self._lora_slots = LoraSlots(capacity.max_adapters, self.waiting)
        self.running: list[Request] = []  # by precedence
        self._released: list[int] = []  # not yet told to the worker

    def add(self, request: Request) -> None:
        self.requests[request.id] = request
        self.waiting.wait(request)

    def abort(self, request_id: int) -> None:
        if request := self.requests.get(request_id):
            self._remove(request)

    def schedule(self) -> Step | None:
        """The next step, or None if there is nothing to compute until a result or a request arrives."""
        step = Step()
        share = _MAX_LOOKAHEAD // (len(self.running) or 1)
        drafts = STEPS_IN_FLIGHT * self.capacity.max_draft_tokens
        self._lookahead = min(drafts + 1, share) if drafts else 0  # with the token that follows them
        self._displace(step)
        others = self._continue_decoding(step)
        budget = self._continue_others(step, others)
        for request in self.cache.tiers.take_fetched():
            self.waiting.recall(request)
        admitted = self._admit_waiting(step, budget)
        self.cache.seal(step, others + admitted)
        has_copies = self.cache.tiers.seal(step)
        if not (step.counts or has_copies):
            return None
        step.released = self._released
        self._released = []
        return step

    def update(self, result: StepResult) -> Outputs:
        """Take in a step's outputs, end the requests that they finish, and return what the gateways should see."""
        self._totals.draft_tokens += result.drafted
        self._totals.accepted_tokens += result.accepted
        self.cache.tiers.update(result.copied)
        for request_id in result.postponed:
            self._take_back(request_id)
        outputs = Outputs(ids=result.ids, tokens=result.tokens, logprobs=result.logprobs)
        unwanted: list[int] = []
        previous = None
        requests = map(self.requests.get, result.ids)
        for index, request, token in zip(itertools.count(), requests, result.tokens):
            if request is None:  # it ended while this step was in flight
                unwanted.append(index)
                continue
            if request is not previous:  # the one token that the step was asked for
                request.awaited -= 1
            elif request.is_running:  # a further one, after a draft token that was accepted and so is computed
                request.computed += 1
            previous = request
            request.tokens.append(token)
            length = len(request.tokens)
            if length >= request.publish_at:
                self.cache.publish(request)
            if not request.answered:
                request.answered = True
                outputs.begun[request.id] = request.cached_tokens or 0
            is_stop_token = token in request.sampling.stop_tokens
            if is_stop_token or length >= request.max_length:
                outputs.finished[request.id] = "stop" if is_stop_token else "length"
                self._remove(request)
        if unwanted:
            outputs.drop(unwanted)
        for request_id, vector in result.vectors.items():  # each ends its request, with no token
            if request := self.requests.get(request_id):
                outputs.vectors[request_id] = vector
                outputs.begun[request_id] = request.cached_tokens or 0
                outputs.finished[request_id] = "length"
                self._remove(request)
        return outputs

    def _has_free_row(self) -> bool:
        return len(self.running) + self.cache.tiers.num_fetching < self.capacity.max_num_seqs

    def _take_back(self, request_id: int) -> None:
        """A token was not sampled after all, so the one before it must be computed again."""
        if request := self.requests.get(request_id):
            request.awaited -= 1
            if request.is_running:
                request.computed -= 1

    def _displace(self, step: Step) -> None:
        """Make a place for the next request, at the cost of a call that has more than its share."""
        while (newcomer := self._lora_slots.first()) and (victim := self.waiting.to_displace(newcomer)):
            if self._has_free_row() and self.cache.fits(newcomer):
                return
            self._preempt(step, victim)

    def _continue_decoding(self, step: Step) -> list[Request]:
        """Give a token to each request that is decoding and has room, and return the others that can go on.

        This runs for every request in every step, so the usual case, decoding within a block, calls no method.
        """
        lookahead = self._lookahead
        budget = self.capacity.max_num_batched_tokens
        counts = step.counts
        others = []
        for request in self.running:
            if not budget:
                break
            if not request.awaited:
                others.append(request)
                continue
            length = request.computed + 1
            if length >= request.max_length:  # the token that is being sampled is its last
                continue
            if length + lookahead <= request.room or self._grow(step, request):
                counts[request.id] = 1
                request.computed = length
                request.awaited += 1
                budget -= 1
            else:
                others.append(request)
        return others

    def _continue_others(self, step: Step, requests: list[Request]) -> int:
        """For those that found no free block, or have no token in flight. Returns the budget that is left."""
        # Computing publishes blocks and so cannot be undone. Whatever is preempted goes before that.
        for request in requests:
            self._make_room(step, request)
        budget = self.capacity.max_num_batched_tokens - len(step.counts)
        # Streams go before prompts, so that no prompt pauses them.
        for request in sorted(requests, key=lambda request: request.num_uncomputed > 1):
            if budget and request.is_running:
                budget -= self._compute(step, request, budget)
        return budget

    def _make_room(self, step: Step, request: Request) -> None:
        """Preempt requests until this one can go on, or it is preempted itself."""
        while request.is_running and not self._grow(step, request):
            self._preempt(step, self.waiting.to_preempt(self.running))

    def _grow(self, step: Step, request: Request) -> bool:
        length = len(request.tokens) + request.awaited
        added = self.cache.grow(request, min(length + self._lookahead, request.max_length))
        if added is None and self._lookahead:  # drafts are not worth a preemption
            added = self.cache.grow(request, min(length, request.max_length))
        if added:
            _add_blocks(step, request, added)
        return added is not None

    def _preempt(self, step: Step, request: Request) -> None:
        if step.counts.pop(request.id, None):  # from `_continue_decoding`
            request.awaited -= 1
        step.new_blocks.pop(request.id, None)
        self._release(request)
        self.waiting.wait(request)
        self._totals.preemptions += 1

    def _admit_waiting(self, step: Step, budget: int) -> list[Request]:
        admitted = []
        size = 0
        while budget and size < _MAX_ADMITTED_SIZE and self._has_free_row():
            request = self._lora_slots.first()
            if request is None or request.awaited:  # once preempted, it resumes only when all its tokens are known
                break
            if self.capacity.whole_prompts and len(request.tokens) > budget:
                break
            if self.cache.must_wait_for_tiers(request):
                self.waiting.set_aside(request)
                continue
            cached = self.cache.admit(request)
            if cached is None:
                break
            self.waiting.run(request)
            self._lora_slots.take(request)
            bisect.insort(self.running, request, key=Request.precedence)
            request.computed = cached
            is_first_admission = request.cached_tokens is None
            if is_first_admission:
                request.cached_tokens = min(cached, request.prompt_length)
                self._totals.prefix_cache_queries += len(request.tokens)
                self._totals.prefix_cache_hits += cached
            step.new.append(request.for_worker())
            size += request.size
            budget -= self._compute(step, request, budget)
            admitted.append(request)
        return admitted

    def _compute(self, step: Step, request: Request, budget: int) -> int:
        """Put as many of the request's tokens into the step as the budget and the blocks allow.

        Returns the budget that it takes: all, if it was cut short. Or a request with the same prompt would be admitted
        beside it, and compute the rest again.
        """
        wanted = request.computed + min(request.num_uncomputed, budget)
        if wanted > request.room:
            _add_blocks(step, request, self.cache.stretch(request, wanted))
        end = min(wanted, request.room)
        if self.capacity.longest_run:
            end = request.chunk_end(end)
        count = end - request.computed
        if not count:
            return budget
        step.counts[request.id] = count
        request.computed = end
        self.cache.schedule(request, count)
        will_sample = not request.num_uncomputed
        if will_sample:
            request.awaited += 1
        return budget if end < wanted else count

    def _release(self, request: Request) -> None:
        # A step in flight may still write these blocks, but it runs before any step that reuses them.
        self.cache.free(request)
        self.running.remove(request)
        self._lora_slots.leave(request)
        request.computed = 0
        self._released.append(request.id)

    def _remove(self, request: Request) -> None:
        del self.requests[request.id]
        self._lora_slots.abandon(request)
        self.cache.tiers.abandon(request)
        self.waiting.leave(request)
        if request.is_running:
            self._release(request)


def _add_blocks(step: Step, request: Request, added: Added) -> None:
    """A request may get blocks twice in one step."""
    if request.id in step.new_blocks:
        for earlier, blocks in zip(step.new_blocks[request.id], added, strict=True):
            earlier += blocks
    elif any(added):
        step.new_blocks[request.id] = added
