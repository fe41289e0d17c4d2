import bisect
from dataclasses import dataclass

from octavo_engine.kv_cache import KVCacheManager
from octavo_engine.request import Output, Request
from octavo_engine.waiting import WaitingQueue
from octavo_proto.steps import Capacity, Step, StepResult

# The worker finds the next step waiting whenever it finishes one.
STEPS_IN_FLIGHT = 2


@dataclass(slots=True)
class Totals:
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
        self._lookahead = STEPS_IN_FLIGHT * capacity.max_draft_tokens
        self.cache = KVCacheManager(capacity.num_blocks, capacity.block_size, prefix_caching)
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
        step.released, self._released = self._released, []
        return step

    def update(self, result: StepResult) -> list[Output]:
        self._totals.draft_tokens += result.drafted
        self._totals.accepted_tokens += result.accepted
        outputs, previous, logprobs = [], None, result.logprobs
        for index, request_id in enumerate(result.ids):
            request = self.requests.get(request_id)
            if request is None:  # it ended while this step was in flight
                continue
            if request is not previous:
                request.awaited -= 1
            elif request.blocks:  # the worker went further than it was asked to, in the room that it is given
                request.computed += 1
            previous, token = request, result.tokens[index]
            request.tokens.append(token)
            if (length := len(request.tokens)) >= request.publish_at:
                self.cache.publish(request)
            outputs.append(output := Output(request_id, token, logprobs.get(index) if logprobs else None))
            if not request.answered:
                request.answered, output.cached_tokens = True, request.cached_tokens or 0
            if (stopped := token in request.sampling.stop_tokens) or length >= request.max_length:
                output.finish_reason = "stop" if stopped else "length"
                self._remove(request)
        return outputs

    def _continue_running(self, step: Step, budget: int) -> int:
        """This runs for every request in every step, so the usual case calls nothing."""
        block_size, lookahead = self.capacity.block_size, self._lookahead
        for request in self.running:  # preemption shortens the list from its end as we go
            length = len(request.tokens) + request.awaited
            if not budget or length == request.computed or length >= request.max_length:
                continue
            count = length - request.computed if length - request.computed < budget else budget
            room = request.computed + count + lookahead
            if room > len(request.blocks) * block_size and not self._make_room(step, request, room):
                continue
            if request.awaited:  # the one token to compute is still being sampled
                step.counts[request.id], request.computed = count, length
                request.awaited += 1
            else:
                self._compute(step, request, count)
            budget -= count
        return budget

    def _make_room(self, step: Step, request: Request, length: int) -> bool:
        """Preempt the last requests until `length` tokens fit. False if that took the request itself."""
        while (added := self.cache.grow(request, min(length, request.max_length))) is None:
            last = self.running.pop()
            self._release(last)
            self.waiting.add(last)
            self._totals.preemptions += 1
            if last is request:
                return False
        if added:
            step.new_blocks[request.id] = added
        return True

    def _admit_waiting(self, step: Step, budget: int) -> None:
        while self.waiting and budget and len(self.running) < self.capacity.max_num_seqs:
            request = self.waiting.first()
            # A preempted request resumes only once we know all its tokens.
            if request.awaited or (cached := self.cache.admit(request)) is None:
                return
            self.waiting.remove(request)
            bisect.insort(self.running, request, key=Request.precedence)
            request.computed = cached
            if request.cached_tokens is None:
                request.cached_tokens = min(cached, request.prompt_length)
                self._totals.prefix_cache_queries += len(request.tokens)
                self._totals.prefix_cache_hits += cached
            step.new.append(request.for_worker())
            count = min(len(request.tokens) - cached, budget)
            self._compute(step, request, count)
            budget -= count

    def _compute(self, step: Step, request: Request, count: int) -> None:
        step.counts[request.id] = count
        request.computed += count
        self.cache.publish(request)
        if request.computed == len(request.tokens) + request.awaited:
            request.awaited += 1

    def _release(self, request: Request) -> None:
        # A step in flight may still write these blocks, but it runs before any step that reuses them.
        self.cache.free(request)
        request.computed = 0
        self._released.append(request.id)

    def _remove(self, request: Request) -> None:
        del self.requests[request.id]
        if request.blocks:
            self.running.remove(request)
            self._release(request)
        else:
            self.waiting.remove(request)
