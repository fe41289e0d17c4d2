"""Running a call's prepared requests, with the parsing, the counts and the log line that all dialects share."""

import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from operator import attrgetter

from octavo_api.errors import EngineUnavailableError
from octavo_api.generation.async_llm import Outputs
from octavo_api.generation.call import Call
from octavo_api.loop_budget import yield_if_busy
from octavo_api.requests.outputs import CompletionOutput, RequestOutput
from octavo_api.requests.prepared import Limits, PreparedRequest
from octavo_api.requests.replay import merged
from octavo_api.requests.sampling_params import RequestOutputKind
from octavo_api.text.parsers.message import Event, MessageParser
from octavo_api.threads import off_loop

log = logging.getLogger("octavo_api.requests")

LONG_TOKENS = 4096  # a longer text is parsed or decoded off the event loop
_QUICK_CHOICES = 128  # a stream parses this many that come together without yielding the loop


@dataclass(slots=True)
class Delta:
    """What one choice has added. Unless its run is streamed, that is all of it."""

    place: int  # of its prompt
    index: int  # among the choices of all prompts
    result: RequestOutput
    output: CompletionOutput
    finish_reason: str | None  # the output's, or "tool_calls"
    events: list[Event]  # in a chat: its text, as pieces of reasoning, content and tool calls


class Usage:
    def __init__(self, requests: list[PreparedRequest]) -> None:
        self.prompt_tokens = sum(len(request.prompt_tokens) for request in requests)
        self.completion_tokens = 0
        self._cached_tokens: dict[int, int] = {}  # by prompt
        self._reasoning_tokens: dict[int, int] = {}  # by choice

    def add(self, delta: Delta) -> None:
        self.completion_tokens += len(delta.output.token_ids)
        self._cached_tokens[delta.place] = delta.result.num_cached_tokens
        self._reasoning_tokens[delta.index] = delta.output.num_reasoning_tokens

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    @property
    def cached_tokens(self) -> int:
        return sum(self._cached_tokens.values())

    @property
    def reasoning_tokens(self) -> int:
        return sum(self._reasoning_tokens.values())


@dataclass
class Run:
    call: Call
    requests: list[PreparedRequest]
    limits: Limits
    id_prefix: str
    operation: str  # its kind, as OpenTelemetry names it
    make_parser: Callable[[], MessageParser] | None = None  # only a chat has parsers

    def __post_init__(self) -> None:
        first = self.requests[0]
        self.id = self.id_prefix + self.call.id
        self.model = self.call.adapter or self.call.names[0]
        self.usage = Usage(self.requests)
        self.is_streamed = first.params.output_kind is RequestOutputKind.DELTA
        # Only a worker can find some faults in a grammar. They deserve their status, so a stream waits for an output.
        self.may_be_refused = bool(first.grammar_field)
        self.vectors: dict[int, bytes] = {}  # from a model that pools, by prompt
        self.fingerprint: str | None = None  # of its outputs so far
        self._n = first.params.n
        self._parsers = defaultdict[int, MessageParser](self.make_parser) if self.make_parser else None

    @property
    def replay(self) -> dict[str, object]:
        """The fields of a reply with which a client can have the same tokens again."""
        return {"seed": self.requests[0].seed, "system_fingerprint": self.fingerprint}

    @asynccontextmanager
    async def events(self) -> AsyncIterator[AsyncIterator[list[Delta]]]:
        """Entering submits the requests, and leaving aborts what is left.

        It gives the deltas that came together, and now and then none while the requests wait for a replica.
        """
        call = self.call
        llm = call.llm
        outcome = "cut short"
        num_choices = len(self.requests) * self._n
        trace = None
        if llm.tracer:
            trace = llm.tracer.begin(self.requests[0], self.id, self.model, self.operation, call.headers)
        requests = [(self.id, request) for request in self.requests]
        try:
            with llm.stream(requests, tenant=call.claim.tenant.name, trace=trace) as outputs:
                self.vectors = outputs.vectors
                call.siblings = outputs.siblings
                try:
                    yield self._deltas(outputs)
                finally:
                    if num_choices > 1:  # each is ended on leaving, and a client can hang up on many requests at once
                        await yield_if_busy(size=num_choices)
            outcome = "finished"
        finally:
            self._log(outcome)
            if trace:
                trace.end(self.usage.prompt_tokens, self.usage.cached_tokens, self.usage.completion_tokens)

    async def finished(self) -> list[Delta]:
        """For a run that is not streamed: each choice, in order."""
        async with self.events() as events:
            choices = [delta async for deltas in events for delta in deltas]
        return sorted(choices, key=attrgetter("index"))

    async def _deltas(self, outputs: Outputs) -> AsyncIterator[list[Delta]]:
        async for item in outputs:
            if item is None:
                yield []
                continue
            place, result = item
            self.fingerprint = merged(self.fingerprint, result.system_fingerprint)
            deltas = []
            for output in result.outputs:
                if output.finish_reason == "abort":
                    self._check_abort(result)
                if not self.is_streamed or len(result.outputs) > _QUICK_CHOICES:
                    await yield_if_busy(size=len(self.requests) + self.usage.completion_tokens)
                delta = Delta(place, place * self._n + output.index, result, output, output.finish_reason, [])
                self.usage.add(delta)
                if self._parsers is not None and len(output.token_ids) > LONG_TOKENS:
                    await off_loop("long replies", _parse, delta, self._parsers[delta.index])
                elif self._parsers is not None:
                    _parse(delta, self._parsers[delta.index])
                deltas.append(delta)
            yield deltas

    def _check_abort(self, result: RequestOutput) -> None:
        scores = result.prompt_logprobs
        lacks_scores = scores is not None and len(scores) < len(result.prompt_token_ids)
        if lacks_scores or not self.call.reports_aborts:
            raise EngineUnavailableError("the request was aborted, for a pause or for new weights")

    def _log(self, outcome: str) -> None:
        usage = self.usage
        seconds = time.monotonic() - self.requests[0].arrived
        fields = {
            "request_id": self.id,
            "tenant": self.call.claim.tenant.name,
            "outcome": outcome,
            "prompt_tokens": usage.prompt_tokens,
            "cached_tokens": usage.cached_tokens,
            "completion_tokens": usage.completion_tokens,
            "seconds": round(seconds, 4),
        }
        text = "%s: %d tokens in, %d out, %.2f s"
        log.info(text, outcome, usage.prompt_tokens, usage.completion_tokens, seconds, extra=fields)


def _parse(delta: Delta, parser: MessageParser) -> None:
    is_stopped = delta.finish_reason == "stop"
    delta.events = parser.feed(delta.output.text, delta.finish_reason is not None, is_stopped)
    if is_stopped and parser.message.has_whole_calls:
        delta.finish_reason = "tool_calls"
