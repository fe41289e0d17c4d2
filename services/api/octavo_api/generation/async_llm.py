import asyncio
import math
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Self

from octavo_api.fleet.fleet import Fleet
from octavo_api.fleet.job import Job, JobState, Siblings, Trace
from octavo_api.generation.administration import Administration
from octavo_api.generation.processor import Processor, Prompt, RouteOptions
from octavo_api.requests.choice import Choice
from octavo_api.requests.outputs import RequestOutput
from octavo_api.requests.prepared import PreparedRequest
from octavo_api.requests.replay import merged
from octavo_api.requests.sampling_params import RequestOutputKind, SamplingParams

if TYPE_CHECKING:
    from octavo_api.tracing import Tracer

# A reader may fall this far behind, over all its choices, before they give up their place in the batch.
_MAX_UNREAD_TOKENS = 2048
_MIN_UNREAD_TOKENS_A_CHOICE = 16
_BYTES_A_TURN = 1 << 20  # of the event loop


class AsyncLLM(Administration):
    """Tokenizes requests, submits them to the fleet and streams their results. It lives on one event loop."""

    def __init__(self, processor: Processor, fleet: Fleet) -> None:
        super().__init__(processor, fleet)
        self.tracer: Tracer | None = None
        self.open_streams: set[Outputs] = set()

    async def prepare(
        self, prompt: Prompt, params: SamplingParams, options: RouteOptions, place: int = 0
    ) -> PreparedRequest:
        """Tokenize and check a request, so that its errors come before any output."""
        self.processor.check_generates()
        limits = await self.fleet.limits()
        request = await self.processor.prepare(prompt, params, limits, options, place)
        self.fleet.check_needs(request.needs)
        return request

    def stream(
        self, requests: Sequence[tuple[str, PreparedRequest]], tenant: str = "", trace: Trace | None = None
    ) -> "Outputs":
        """For requests given with their ids, which callers may reuse."""
        return Outputs(self, requests, tenant, trace)

    def abort(self, request_id: str) -> None:
        for outputs in self.open_streams:
            outputs.abort(request_id)


class Outputs:
    """Entering this begins to submit the requests, and leaving it aborts what is left.

    It yields results with their places among the requests, and now and then None while one waits for a replica.
    Tokens that arrive while the reader is busy join the next result.
    """

    def __init__(
        self, llm: AsyncLLM, requests: Sequence[tuple[str, PreparedRequest]], tenant: str, trace: Trace | None
    ) -> None:
        self._llm = llm
        self._requests = requests
        self._unfinished = set(range(len(requests)))
        self._news: dict[int, None] = {}  # the places with something to read, oldest first
        self._reader: asyncio.Future[None] | None = None  # what the reader last waited on
        num_choices = sum(request.params.n for _, request in requests)
        self._siblings = Siblings(tenant=tenant, is_single=num_choices == 1, trace=trace)
        self._max_unread = max(_MAX_UNREAD_TOKENS / max(num_choices, 1), _MIN_UNREAD_TOKENS_A_CHOICE)
        self._jobs_by_place: dict[int, list[Job]] = {}  # the choices of each request that is under way, by its place
        self.vectors: dict[int, bytes] = {}  # from a model that pools: of the finished requests, by place
        self._feeder = _Feeder(llm.fleet, groups=self._new_groups())

    def abort(self, request_id: str | None = None, *, error: Exception | None = None) -> None:
        """End the requests with this id, or else all of them: with the finish reason "abort", or with an error."""
        for place in self._unfinished:
            if request_id not in (None, self._requests[place][0]):
                continue
            for job in self._jobs_by_place.get(place) or self._make_jobs(place):
                if job.choice.finish_reason:
                    continue
                self._llm.fleet.placement.withdraw(job)
                if error:
                    job.choice.fail(error)
                else:
                    job.choice.finish("abort")

    def has_ended(self) -> bool:
        jobs = self._jobs_by_place
        return all(
            place in jobs and all(job.state is JobState.ENDED for job in jobs[place]) for place in self._unfinished
        )

    @property
    def siblings(self) -> Siblings:
        return self._siblings

    def __enter__(self) -> Self:
        self._llm.open_streams.add(self)
        self._llm.fleet.calls.open(self._siblings, outputs=self)
        self._feeder.feed()
        return self

    def __exit__(self, *exception: object) -> None:
        self._llm.open_streams.discard(self)
        self._llm.fleet.calls.close(self._siblings)
        self._feeder.stop()
        for place in list(self._jobs_by_place):
            self._end(place)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, RequestOutput] | None:
        if not self._unfinished:
            raise StopAsyncIteration
        if not self._news:
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        place = next(iter(self._news))
        del self._news[place]
        output = self._read(place)
        self._feeder.feed()
        return (place, output) if output else None

    def _new_groups(self) -> Iterator[list[Job]]:
        by_priority = sorted(range(len(self._requests)), key=lambda place: self._requests[place][1].params.priority)
        for place in by_priority:
            was_aborted = place in self._jobs_by_place or place not in self._unfinished
            if not was_aborted:
                yield self._make_jobs(place)

    def _make_jobs(self, place: int) -> list[Job]:
        request_id, request = self._requests[place]
        max_unread = self._max_unread
        if request.params.output_kind is RequestOutputKind.FINAL_ONLY:
            max_unread = math.inf  # it is read only at its end
        wake = partial(self._wake, place)
        jobs = []
        for index in range(request.params.n):
            choice = Choice(index=index, prepared=request, tokenizer=self._llm.processor.tokenizer, wake=wake)
            jobs.append(Job(request_id=request_id, choice=choice, siblings=self._siblings, max_unread=max_unread))
        self._jobs_by_place[place] = jobs
        return jobs

    def _end(self, place: int) -> None:
        """Jobs refer back to this, so any that stayed would wait for the garbage collector."""
        self._unfinished.discard(place)
        for job in self._jobs_by_place.pop(place):
            self._llm.fleet.placement.withdraw(job)
            self._llm.fleet.metrics.note_end(job)
            job.note_end()

    def _wake(self, place: int) -> None:
        self._news[place] = None
        if self._reader and not self._reader.done():
            self._reader.set_result(None)

    def _read(self, place: int) -> RequestOutput | None:
        """One request's next result, if it has one. Its paused jobs go on, since their reader is back."""
        request_id, request = self._requests[place]
        jobs = self._jobs_by_place[place]
        finished = True
        has_news = False
        fingerprint = None
        for job in jobs:
            choice = job.choice
            if choice.error:
                raise choice.error
            if choice.finish_reason is None:
                finished = False
            else:
                self._feeder.note_ended(job)
            if choice.has_news:
                has_news = True
            if choice.tokens or choice.finish_reason:  # until then it may still move to any replica
                fingerprint = merged(fingerprint, choice.fingerprint)
            job.behind_since = 0
            if job.state is JobState.PAUSED:
                self._llm.fleet.placement.submit([job])
        kind = request.params.output_kind
        if not has_news or (kind is RequestOutputKind.FINAL_ONLY and not finished):
            return None
        first = jobs[0].choice
        wants_prompt_logprobs = request.params.prompt_logprobs is not None
        if wants_prompt_logprobs and not (first.tokens or first.finish_reason):
            return None  # they come with the first choice, and are complete only at its first token
        if finished:
            self._end(place)
        if first.vector:
            self.vectors[place] = first.vector
        return RequestOutput(
            request_id=request_id,
            prompt=request.prompt,
            prompt_token_ids=request.prompt_tokens,
            prompt_logprobs=first.prompt_logprobs if wants_prompt_logprobs else None,
            outputs=[job.choice.read() for job in jobs if job.choice.has_news or kind is not RequestOutputKind.DELTA],
            finished=finished,
            seed=request.seed,
            system_fingerprint=fingerprint,
            num_cached_tokens=first.cached_tokens,
        )


class _Feeder:
    """Submits a call's jobs in a window, so that its size costs the engines nothing."""

    def __init__(self, fleet: Fleet, groups: Iterator[list[Job]]) -> None:
        """Each of `groups` has the jobs of one prompt. It is asked for only when the window has reached it."""
        self._fleet = fleet
        self._groups = groups
        self._unsubmitted: deque[Job] = deque()  # of the latest group
        self._is_exhausted = False
        self._submitted: set[Job] = set()  # and not yet ended
        self._submitted_bytes = 0

    def note_ended(self, job: Job) -> None:
        if job in self._submitted:
            self._submitted.remove(job)
            self._submitted_bytes -= job.choice.prepared.size

    def stop(self) -> None:
        self._is_exhausted = True
        self._groups = iter(())
        self._unsubmitted.clear()
        self._submitted.clear()

    def feed(self) -> None:
        """Fill the window."""
        if self._is_exhausted:
            return
        window = self._fleet.window(num_submitted=len(self._submitted))
        bytes_at_start = self._submitted_bytes
        while len(self._submitted) < window.jobs and self._submitted_bytes < window.size:
            turn_bytes_left = _BYTES_A_TURN - (self._submitted_bytes - bytes_at_start)
            if turn_bytes_left <= 0:
                asyncio.get_running_loop().call_soon(self.feed)
                return
            if not self._unsubmitted:
                self._unsubmitted.extend(next(self._groups, ()))
            if not self._unsubmitted:
                self._is_exhausted = True
                return
            self._submit(
                max_jobs=window.jobs - len(self._submitted),
                max_bytes=min(window.size - self._submitted_bytes, turn_bytes_left),
            )

    def _submit(self, max_jobs: int, max_bytes: int) -> None:
        size = self._unsubmitted[0].choice.prepared.size
        count = min(len(self._unsubmitted), max_jobs, max(max_bytes // size, 1))
        taken = [self._unsubmitted.popleft() for _ in range(count)]
        jobs = [job for job in taken if job.state is not JobState.ENDED]  # unless it was aborted meanwhile
        self._submitted.update(jobs)
        self._submitted_bytes += size * len(jobs)
        if jobs:
            self._fleet.placement.submit(jobs)
