import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import Response

from octavo_api.async_llm import AsyncLLM
from octavo_api.http.formats import Format, Json
from octavo_api.http.schemas import GenerationBody
from octavo_api.http.transport import EventStream, LateResponse
from octavo_api.outputs import CompletionOutput, RequestOutput
from octavo_api.processor import PreparedRequest


class Reply:
    """The answer to one HTTP request for generation, whole or streamed."""

    def __init__(self, llm: AsyncLLM, model: str, body: GenerationBody, requests: list[PreparedRequest], form: Format):
        self._llm, self._body, self._requests, self._format = llm, body, requests, form
        self._id = f"{form.id_prefix}-{body.request_id or uuid.uuid4().hex}"
        kind = form.chunk_object if body.stream else form.whole_object
        self._envelope = {"id": self._id, "object": kind, "created": int(time.time()), "model": model}
        self._cached_tokens = [0] * len(requests)
        self._completion_tokens = 0

    def response(self) -> Response:
        return EventStream(self._events()) if self._body.stream else LateResponse(self._whole)

    async def _whole(self) -> Json:
        reply = self._envelope.copy()
        choices: dict[int, Json] = {}
        async with self._outputs() as outputs:
            async for place, result in outputs:
                for output in result.outputs:
                    index = self._count(place, result, output)
                    choices[index] = self._choice(index, output, self._format.whole(index, output))
                    self._add_prompt_ids(reply, choices[index], result)
        return reply | {"choices": [choices[index] for index in sorted(choices)], "usage": self._usage()}

    async def _events(self) -> AsyncGenerator[Json, None]:
        options, begun = self._body.stream_options, set()
        async with self._outputs() as outputs:
            async for place, result in outputs:
                for output in result.outputs:
                    index = self._count(place, result, output)
                    choices = [self._choice(index, output, self._format.chunk(index, output))]
                    if (is_first := index not in begun) and (opening := self._format.opening(index)):
                        choices.insert(0, opening)
                    for choice in choices:
                        event = self._envelope | {"choices": [choice]}
                        if is_first and choice is choices[0]:
                            begun.add(index)
                            self._add_prompt_ids(event, choice, result)
                        if options.include_usage and options.continuous_usage_stats:
                            event["usage"] = self._usage()
                        yield event
        if options.include_usage:
            yield self._envelope | {"choices": [], "usage": self._usage()}

    def _outputs(self) -> aclosing[AsyncGenerator[tuple[int, RequestOutput], None]]:
        return aclosing(self._llm.stream([(self._id, request) for request in self._requests]))

    def _count(self, place: int, result: RequestOutput, output: CompletionOutput) -> int:
        """Add to the usage, and return the choice's index among those of all prompts."""
        self._cached_tokens[place] = result.num_cached_tokens
        self._completion_tokens += len(output.token_ids)
        return place * self._body.n + output.index

    def _choice(self, index: int, output: CompletionOutput, content: Json) -> Json:
        choice = {"index": index, **content, "finish_reason": output.finish_reason, "stop_reason": output.stop_reason}
        if self._body.return_token_ids:
            choice["token_ids"] = output.token_ids
        return choice

    def _add_prompt_ids(self, envelope: Json, choice: Json, result: RequestOutput) -> None:
        if self._body.return_token_ids:
            (choice if self._format.prompt_ids_in_choice else envelope)["prompt_token_ids"] = result.prompt_token_ids

    def _usage(self) -> Json:
        prompt_tokens = sum(len(request.prompt_tokens) for request in self._requests)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached_tokens)},
        }
