"""Running what one HTTP request generates, with the counts and the log line that all dialects share."""

import logging
import secrets
import string
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager

from octavo_api.generation.async_llm import AsyncLLM, Outputs
from octavo_api.generation.outputs import CompletionOutput, RequestOutput
from octavo_api.generation.prepared import PreparedRequest
from octavo_api.loop_budget import yield_if_busy
from octavo_api.text.parsers.message import Event, MessageParser
from octavo_api.threads import off_loop

log = logging.getLogger("octavo_api.requests")

LONG_TOKENS = 4096  # a longer text is parsed or decoded off the event loop


def random_code(length: int = 9) -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(length))


class Run:
    def __init__(
        self, llm: AsyncLLM, reply_id: str, requests: list[PreparedRequest], tenant: str, model: str, operation: str
    ) -> None:
        """`operation` is its kind, as OpenTelemetry names it."""
        self.id = reply_id
        self.model = model
        self._operation = operation
        self.prompt_tokens = sum(len(request.prompt_tokens) for request in requests)
        self.completion_tokens = 0
        self._llm = llm
        self._requests = requests
        self._tenant = tenant
        self._n = requests[0].params.n
        self._cached_tokens = [0] * len(requests)
        self._reasoning_tokens: dict[int, int] = {}  # by choice

    @property
    def cached_tokens(self) -> int:
        return sum(self._cached_tokens)

    @property
    def reasoning_tokens(self) -> int:
        return sum(self._reasoning_tokens.values())

    @asynccontextmanager
    async def _outputs(self) -> AsyncIterator[Outputs]:
        """Runs the requests, and logs how they ended."""
        outcome = "cut short"
        num_choices = len(self._requests) * self._n
        tracer = self._llm.tracer
        trace = tracer.begin(self._requests, self.id, model=self.model, operation=self._operation) if tracer else None
        requests = [(self.id, request) for request in self._requests]
        try:
            with self._llm.stream(requests, tenant=self._tenant, trace=trace) as outputs:
                try:
                    yield outputs
                finally:
                    if num_choices > 1:  # each is ended on leaving, and a client can hang up on many requests at once
                        await yield_if_busy(size=num_choices)
            outcome = "finished"
        finally:
            self._log(outcome)
            if trace:
                trace.end(
                    self.prompt_tokens, cached_tokens=self.cached_tokens, completion_tokens=self.completion_tokens
                )

    def _log(self, outcome: str) -> None:
        seconds = time.monotonic() - self._requests[0].arrived
        fields = {
            "request_id": self.id,
            "tenant": self._tenant,
            "outcome": outcome,
            "prompt_tokens": self.prompt_tokens,
            "cached_tokens": self.cached_tokens,
            "completion_tokens": self.completion_tokens,
            "seconds": round(seconds, 4),
        }
        text = "%s: %d tokens in, %d out, %.2f s"
        log.info(text, outcome, self.prompt_tokens, self.completion_tokens, seconds, extra=fields)

    def _count(self, place: int, result: RequestOutput, output: CompletionOutput) -> int:
        """Add to the usage, and return the choice's index among those of all prompts."""
        self._cached_tokens[place] = result.num_cached_tokens
        self.completion_tokens += len(output.token_ids)
        index = place * self._n + output.index
        if output.num_reasoning_tokens:
            self._reasoning_tokens[index] = output.num_reasoning_tokens
        return index


class Answer(Run):
    """One choice, as the events of its message."""

    def __init__(
        self,
        llm: AsyncLLM,
        reply_id: str,
        request: PreparedRequest,
        tenant: str,
        parser: MessageParser,
        model: str,
        context: int,
    ) -> None:
        super().__init__(llm, reply_id, [request], tenant, model=model, operation="chat")
        self.finish_reason: str | None = None  # as in a chat completion
        self.stop_string: str | None = None
        self._parser = parser
        self._context = context

    @property
    def is_out_of_context(self) -> bool:
        """Whether the context ended it before its own `max_tokens` could."""
        is_full = self.prompt_tokens + self.completion_tokens >= self._context
        return (
            self.finish_reason == "length" and is_full and self.completion_tokens != self._requests[0].params.max_tokens
        )

    @property
    def may_be_refused(self) -> bool:
        """Only a worker can find some faults in a grammar, and those too deserve their status."""
        return bool(self._requests[0].grammar_field)

    async def events(self) -> AsyncGenerator[list[Event] | None, None]:
        """For each output, and None while there is a wait. The first None shows that the request is accepted."""
        async with self._outputs() as outputs:
            if not self.may_be_refused:
                yield None
            async for item in outputs:
                yield await self._read(*item) if item else None

    async def _read(self, place: int, result: RequestOutput) -> list[Event]:
        (output,) = result.outputs
        self._count(place, result, output)
        is_last = output.finish_reason is not None
        is_stopped = output.finish_reason == "stop"
        if len(output.token_ids) > LONG_TOKENS:
            events = await off_loop("long replies", self._parser.feed, output.text, is_last, is_stopped)
        else:
            events = self._parser.feed(output.text, is_last, is_stopped)
        has_calls = is_stopped and self._parser.message.has_whole_calls
        self.finish_reason = "tool_calls" if has_calls else output.finish_reason
        self.stop_string = output.stop_reason if isinstance(output.stop_reason, str) else None
        return events


class Vectors(Run):
    """Of a model that pools."""

    async def all(self) -> list[bytes]:
        async with self._outputs() as outputs:
            async for item in outputs:
                if item:
                    self._count(*item, item[1].outputs[0])
                    await yield_if_busy(size=len(self._requests))
        return [outputs.vectors[place] for place in range(len(self._requests))]
