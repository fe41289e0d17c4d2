import logging
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from urllib.parse import quote

from fastapi import Response

from octavo_api.dialects.openai.formats import Format, Json
from octavo_api.dialects.openai.schemas import GenerationBody
from octavo_api.generation.async_llm import AsyncLLM, Outputs
from octavo_api.generation.outputs import CompletionOutput, RequestOutput
from octavo_api.generation.prepared import PreparedRequest
from octavo_api.http.streaming import KEEP_ALIVE, EventStream, event, json_response

log = logging.getLogger(__name__)


class Reply:
    """The answer to one HTTP request for generation, whole or streamed."""

    def __init__(
        self, llm: AsyncLLM, model: str, body: GenerationBody, requests: list[PreparedRequest], reply_format: Format
    ) -> None:
        self._llm = llm
        self._body = body
        self._requests = requests
        self._format = reply_format
        self._id = f"{reply_format.id_prefix}-{body.request_id}"
        kind = reply_format.chunk_object if body.stream else reply_format.whole_object
        self._envelope = {"id": self._id, "object": kind, "created": int(time.time()), "model": model}
        self._prompt_tokens = sum(len(request.prompt_tokens) for request in requests)
        self._cached_tokens = [0] * len(requests)
        self._completion_tokens = 0
        self._begun: set[int] = set()  # the choices that a stream has sent something for

    async def response(self) -> Response:
        headers = {"x-request-id": quote(self._body.request_id or "", safe="/:=;,+@")}
        if self._body.stream:
            return EventStream(self._chunks(), headers)
        return json_response(await self.whole(), headers)

    async def whole(self) -> Json:
        reply = self._envelope.copy()
        choices: dict[int, Json] = {}
        with self._outputs() as outputs:
            async for place, result in (item async for item in outputs if item):
                for output in result.outputs:
                    index = self._count(place, result, output)
                    choices[index] = self._choice(index, output, self._format.whole(index, result, output))
                    self._add_prompt(reply, choices[index], result)
        return reply | {"choices": [choices[index] for index in sorted(choices)], "usage": self._usage()}

    async def _chunks(self) -> AsyncGenerator[bytes, None]:
        with self._outputs() as outputs:
            # The first chunk commits the stream to a 200. Only a worker can find some faults in a grammar, and those
            # too deserve their status, so then it waits for an output.
            has_grammar = bool(self._requests[0].grammar_field)
            first = await anext(outputs) if has_grammar else None
            yield b"".join(self._events(*first)) if first else b""
            async for item in outputs:
                yield b"".join(self._events(*item)) if item else KEEP_ALIVE
        if self._body.stream_options.include_usage:
            yield event(self._envelope | {"choices": [], "usage": self._usage()})

    def _events(self, place: int, result: RequestOutput) -> Iterator[bytes]:
        options = self._body.stream_options
        for output in result.outputs:
            index = self._count(place, result, output)
            choices = [self._choice(index, output, self._format.chunk(index, result, output))]
            if index not in self._begun and (opening := self._format.opening(index)):
                choices.insert(0, opening)
            for choice in choices:
                content = self._envelope | {"choices": [choice]}
                if index not in self._begun:
                    self._begun.add(index)
                    self._add_prompt(content, choice, result)
                if options.include_usage and options.continuous_usage_stats:
                    content["usage"] = self._usage()
                yield event(content)

    @contextmanager
    def _outputs(self) -> Iterator[Outputs]:
        """Runs the requests, and logs how they ended."""
        start = time.monotonic()
        outcome = "cut short"
        try:
            with self._llm.stream([(self._id, request) for request in self._requests]) as outputs:
                yield outputs
            outcome = "finished"
        finally:
            log.info(
                "%s: %d tokens in, %d out, %.2f s",
                outcome,
                self._prompt_tokens,
                self._completion_tokens,
                time.monotonic() - start,
                extra={"request_id": self._id},
            )

    def _count(self, place: int, result: RequestOutput, output: CompletionOutput) -> int:
        """Add to the usage, and return the choice's index among those of all prompts."""
        self._cached_tokens[place] = result.num_cached_tokens
        self._completion_tokens += len(output.token_ids)
        return place * self._body.n + output.index

    def _choice(self, index: int, output: CompletionOutput, content: Json) -> Json:
        choice = {"index": index, "finish_reason": output.finish_reason, "stop_reason": output.stop_reason, **content}
        if self._body.return_token_ids:
            choice["token_ids"] = output.token_ids
        return choice

    def _add_prompt(self, envelope: Json, choice: Json, result: RequestOutput) -> None:
        target = choice if self._format.prompt_in_choice else envelope
        if self._body.return_token_ids:
            target["prompt_token_ids"] = result.prompt_token_ids
        if self._body.prompt_logprobs is not None:
            target["prompt_logprobs"] = result.prompt_logprobs

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached_tokens)},
        }
