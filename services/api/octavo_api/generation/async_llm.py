import asyncio
import math
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Self

from octavo_api.fleet.fleet import Fleet
from octavo_api.fleet.job import Family, Job
from octavo_api.generation.choice import Choice
from octavo_api.generation.outputs import RequestOutput
from octavo_api.generation.prepared import PreparedRequest
from octavo_api.generation.processor import Processor, Prompt, Shape
from octavo_api.generation.sampling_params import RequestOutputKind, SamplingParams

# A reader may fall this far behind, over all its choices, before they give up their place in the batch.
_MAX_UNREAD_TOKENS, _MIN_UNREAD_TOKENS = 2048, 16


class AsyncLLM:
    """Tokenizes requests, submits them to the fleet and streams their results. It lives on one event loop."""

    def __init__(self, processor: Processor, fleet: Fleet) -> None:
        self.processor, self.fleet = processor, fleet
        self.open_streams: set[Outputs] = set()

    async def prepare(self, prompt: Prompt, params: SamplingParams, shape: Shape | None = None) -> PreparedRequest:
        """Tokenize and check a request, so that its errors come before any output."""
        return await self.processor.prepare(prompt, params, await self.fleet.limits(), shape or Shape())

    def stream(self, requests: Sequence[tuple[str, PreparedRequest]]) -> "Outputs":
        """For requests given with their ids, which callers may reuse."""
        return Outputs(self, requests)

    def abort(self, request_id: str) -> None:
        for outputs in self.open_streams:
            outputs.abort(request_id)


class Outputs:
    """Entering this submits the requests, and leaving it aborts what is left.

    It yields results with their places among the requests, and now and then None while one waits for a replica.
    Tokens that arrive while the reader is busy join the next result.
    """

    def __init__(self, llm: AsyncLLM, requests: Sequence[tuple[str, PreparedRequest]]) -> None:
        self._llm, self._requests = llm, requests
        self._unfinished = set(range(len(requests)))
        self._news: dict[int, None] = {}  # the places with something to read, oldest first
        self._reader: asyncio.Future[None] | None = None
        self._family = Family()
        share = _MAX_UNREAD_TOKENS / max(sum(request.params.n for _, request in requests), 1)
        self._groups = [self._make_jobs(place, max(share, _MIN_UNREAD_TOKENS)) for place in range(len(requests))]

    def abort(self, request_id: str) -> None:
        for job in chain.from_iterable(self._groups):
            if job.request_id == request_id and not job.choice.finish_reason:
                self._llm.fleet.withdraw(job)
                job.choice.finish("abort")

    def __enter__(self) -> Self:
        self._llm.open_streams.add(self)
        for group in self._groups:
            self._llm.fleet.submit(group)
        return self

    def __exit__(self, *exception: object) -> None:
        self._llm.open_streams.discard(self)
        for job in chain.from_iterable(self._groups):
            self._llm.fleet.withdraw(job)
            self._llm.fleet.metrics.note_end(job)
        self._groups = []  # they refer back to this, and would wait for the garbage collector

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
        return (place, output) if output else None

    def _make_jobs(self, place: int, max_unread: float) -> list[Job]:
        request_id, request = self._requests[place]
        tokenizer, wake = self._llm.processor.tokenizer, partial(self._wake, place)
        if request.params.output_kind is RequestOutputKind.FINAL_ONLY:
            max_unread = math.inf
        return [
            Job(request_id, Choice(index, request, tokenizer, wake), self._family, max_unread)
            for index in range(request.params.n)
        ]

    def _wake(self, place: int) -> None:
        self._news[place] = None
        if self._reader and not self._reader.done():
            self._reader.set_result(None)

    def _read(self, place: int) -> RequestOutput | None:
        (request_id, request), jobs = self._requests[place], self._groups[place]
        finished, has_news = True, False
        for job in jobs:
            choice = job.choice
            if choice.error:
                raise choice.error
            finished, has_news = finished and choice.finish_reason is not None, has_news or choice.has_news
            if job.paused:
                job.paused = False
                self._llm.fleet.submit([job])
        kind = request.params.output_kind
        if not has_news or (kind is RequestOutputKind.FINAL_ONLY and not finished):
            return None
        first, scored = jobs[0].choice, request.params.prompt_logprobs is not None
        if scored and not (first.tokens or first.finish_reason):
            return None
        if finished:
            self._unfinished.discard(place)
        outputs = [job.choice.read() for job in jobs if job.choice.has_news or kind is not RequestOutputKind.DELTA]
        prompt = request.prompt, request.prompt_tokens, first.prompt_logprobs if scored else None
        return RequestOutput(request_id, *prompt, outputs, finished, first.cached_tokens)
