import bisect
import itertools
from dataclasses import dataclass

from octavo_engine.cache.manager import KVCacheManager
from octavo_engine.scheduling.outputs import Outputs
from octavo_engine.scheduling.request import Request
from octavo_engine.scheduling.waiting import WaitingQueue
from octavo_proto.steps import Capacity, Step, StepResult

# With two, the worker finds the next step waiting whenever it finishes one.
STEPS_IN_FLIGHT = 2


@dataclass(slots=True)
class Totals:
    """Counts for the metrics. They outlive a scheduler, which lasts only as long as its worker."""

    preemptions: int = 0
    prefix_cache_queries: int = 0
    prefix_cache_hits: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0


class Scheduler:
    """Continuous batching under one token budget. There are no phases, only tokens not yet computed.

    `schedule` may be called again before `update` has the last step's result: a token still being sampled is
    scheduled by count, and the worker fills it in. Results must come back in order.
    """

    def __init__(self, capacity: Capacity, prefix_caching: bool, totals: Totals | None = None) -> None:
        self._totals = totals or Totals()
        self.capacity = capacity
        # Spare slots after a request's tokens, in which the worker may check its guesses.
        self._lookahead = STEPS_IN_FLIGHT * capacity.max_draft_tokens
        self.cache = KVCacheManager(
            num_blocks=capacity.num_blocks, block_size=capacity.block_size, prefix_caching=prefix_caching
        )
        self.requests: dict[int, Request] = {}
        self.waiting = WaitingQueue()
        self.running: list[Request] = []  # by precedence
        self._released: list[int] = []  # not yet told to the worker

    def add(self, request: Request) -> None:
        self.requests[request.id] = request
        self.waiting.add(request)

    def abort(self, request_id: int) -> None:
        if request := self.requests.get(request_id):
            self._remove(request)

    def schedule(self) -> Step | None:
        """The next step, or None if there is nothing to compute until a result or a request arrives."""
        step = Step()
        budget = self._continue_running(step, self.capacity.max_num_batched_tokens)
        self._admit_waiting(step, budget)
        if not step.counts:
            return None
        step.released = self._released
        self._released = []
        return step

    def update(self, result: StepResult) -> Outputs:
        """Take in a step's tokens, end the requests that they finish, and return what the gateways should see."""
        self._totals.draft_tokens += result.drafted
        self._totals.accepted_tokens += result.accepted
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
            elif request.is_running:  # a further one, after a right guess that the worker computed in the lookahead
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
        return outputs.drop(unwanted) if unwanted else outputs

    def _take_back(self, request_id: int) -> None:
        """A token was not sampled after all, so the one before it must be computed again."""
        if request := self.requests.get(request_id):
            request.awaited -= 1
            if request.is_running:
                request.computed -= 1

    def _continue_running(self, step: Step, budget: int) -> int:
        """Give the running requests their tokens, and return the budget that is left.

        This runs for every request in every step, so the usual case, decoding within a block, calls no method.
        """
        block_size = self.capacity.block_size
        lookahead = self._lookahead
        counts = step.counts
        for request in self.running:  # preemption shortens the list from its end as we go
            if not budget:
                break
            if request.awaited:  # it is decoding: the one token to compute is the one that is being sampled
                length = request.computed + 1
                if length >= request.max_length:  # that token is its last
                    continue
                has_room = length + lookahead <= len(request.blocks) * block_size
                if has_room or self._make_room(step, request, length):
                    counts[request.id] = 1
                    request.computed = length
                    request.awaited += 1
                    budget -= 1
            else:
                count = min(len(request.tokens) - request.computed, budget)
                if self._make_room(step, request, request.computed + count):
                    self._compute(step, request, count)
                    budget -= count
        return budget

    def _make_room(self, step: Step, request: Request, length: int) -> bool:
        """Preempt the last requests until `length` tokens fit. False if that took the request itself."""
        wanted = min(length + self._lookahead, request.max_length)
        while (added := self.cache.grow(request, wanted)) is None:
            preempted = self.running.pop()
            self._release(preempted)
            self.waiting.add(preempted)
            self._totals.preemptions += 1
            if preempted is request:
                return False
        if added:
            step.new_blocks[request.id] = added
        return True

    def _admit_waiting(self, step: Step, budget: int) -> None:
        while self.waiting and budget and len(self.running) < self.capacity.max_num_seqs:
            request = self.waiting.first()
            if request.awaited:  # it was preempted, and resumes only once all its tokens are known
                return
            cached = self.cache.admit(request)
            if cached is None:
                return
            self.waiting.remove(request)
            bisect.insort(self.running, request, key=Request.precedence)
            request.computed = cached
            is_first_admission = request.cached_tokens is None
            if is_first_admission:
                request.cached_tokens = min(cached, request.prompt_length)
                self._totals.prefix_cache_queries += len(request.tokens)
                self._totals.prefix_cache_hits += cached
            step.new.append(request.for_worker())
            count = min(len(request.tokens) - cached, budget)
            self._compute(step, request, count)
            budget -= count

    def _compute(self, step: Step, request: Request, count: int) -> None:
        """Put the request's next `count` tokens into the step."""
        step.counts[request.id] = count
        request.computed += count
        self.cache.publish(request)
        will_sample = request.computed == len(request.tokens) + request.awaited
        if will_sample:
            request.awaited += 1

    def _release(self, request: Request) -> None:
        # A step in flight may still write these blocks, but it runs before any step that reuses them.
        self.cache.free(request)
        request.computed = 0
        self._released.append(request.id)

    def _remove(self, request: Request) -> None:
        del self.requests[request.id]
        if request.is_running:
            self.running.remove(request)
            self._release(request)
        else:
            self.waiting.remove(request)
