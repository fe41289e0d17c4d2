import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator

import msgspec
from fastapi import Response

from octavo_api.dialects.openai.errors import stream_ending
from octavo_api.dialects.openai.formats import Format, Json
from octavo_api.dialects.openai.schemas import ChatBody, GenerationBody
from octavo_api.dialects.runs import LONG_TOKENS, Run
from octavo_api.generation.async_llm import AsyncLLM
from octavo_api.generation.outputs import CompletionOutput, RequestOutput
from octavo_api.generation.prepared import PreparedRequest
from octavo_api.http.json_pieces import encode_in_pieces
from octavo_api.http.streaming import KEEP_ALIVE, EventStream, event, id_header, long_event, long_json_response
from octavo_api.loop_budget import yield_if_busy
from octavo_api.threads import off_loop

# Work is counted in tokens and logprobs, which take a few microseconds each.
_SMALL_WORK = 2048  # is done at once, and more in turns
_WORK_AN_EVENT = 8


async def _only(choice: Json) -> AsyncIterator[Json]:
    """A list of one item that is itself encoded in pieces."""
    yield choice


class Reply(Run):
    """The answer to one HTTP request for generation, whole or streamed."""

    def __init__(
        self,
        llm: AsyncLLM,
        model: str,
        body: GenerationBody,
        requests: list[PreparedRequest],
        reply_format: Format,
        tenant: str,
    ) -> None:
        operation = "chat" if isinstance(body, ChatBody) else "text_completion"
        reply_id = f"{reply_format.id_prefix}-{body.request_id}"
        super().__init__(llm, reply_id, requests, tenant, model=model, operation=operation)
        self._body = body
        self._format = reply_format
        kind = reply_format.chunk_object if body.stream else reply_format.whole_object
        self._envelope = {"id": self.id, "object": kind, "created": int(time.time()), "model": model}
        self._begun: set[int] = set()  # the choices that a stream has sent something for
        self._has_prompt = body.echo or body.return_token_ids or body.prompt_logprobs is not None
        self._has_logprobs = requests[0].params.logprobs is not None

    async def response(self) -> Response:
        headers = id_header(self._body.request_id or "")
        if self._body.stream:
            return EventStream(self._chunks(), headers, ending=stream_ending, opening=self._openings)
        return await long_json_response(await self._content(), headers)

    async def whole(self) -> Json:
        pieces = [piece async for piece in encode_in_pieces(await self._content())]
        return msgspec.json.decode(b"".join(pieces), type=Json)

    async def _content(self) -> Json:
        """Once all is generated. Its choices are made as they are encoded."""
        reply = self._envelope.copy()
        ended: dict[int, tuple[RequestOutput, CompletionOutput]] = {}
        async with self._outputs() as outputs:
            async for item in outputs:
                if item:
                    place, result = item
                    for output in result.outputs:
                        ended[self._count(place, result, output)] = (result, output)
                    if not self._format.prompt_in_choice:
                        self._add_prompt(reply, result)
                await yield_if_busy(size=self.completion_tokens)

        async def choices() -> AsyncIterator[Json]:
            for index in sorted(ended):
                result, output = ended.pop(index)  # so that they are freed one by one
                choice = await self._long_choice(self._format.whole, index, result, output)
                if self._format.prompt_in_choice:
                    self._add_prompt(choice, result)
                yield choice

        return reply | {"choices": choices(), "usage": self._usage()}

    async def _chunks(self) -> AsyncGenerator[bytes, None]:
        # Such a stream has only text, and no more of it than a reader may fall behind by.
        is_plain = len(self._requests) * self._body.n == 1 and not self._has_prompt and not self._has_logprobs
        work_since_pause = 0
        async with self._outputs() as outputs:
            # The first chunk commits the stream to a 200. Only a worker can find some faults in a grammar, and those
            # too deserve their status, so then it waits a while for an output.
            if not self._requests[0].grammar_field:
                yield b""
            async for item in outputs:
                if is_plain:
                    yield b"".join(self._events(*item)) if item else self._openings() + KEEP_ALIVE
                    continue
                work = self._work(*item) if item else _WORK_AN_EVENT
                if item and work > _SMALL_WORK:
                    async for piece in self._long_events(*item):
                        yield piece
                else:
                    yield b"".join(self._events(*item)) if item else self._openings() + KEEP_ALIVE
                work_since_pause += work
                if work_since_pause > _SMALL_WORK:  # neither reading nor writing waits while there is more to send
                    work_since_pause = 0
                    await asyncio.sleep(0)
        if self._body.stream_options.include_usage:
            yield event(self._envelope | {"choices": [], "usage": self._usage()})

    def _openings(self) -> bytes:
        """Each choice's first chunk, ahead of any output. One that has the prompt must wait for its result."""
        if self._begun or self._has_prompt:
            return b""
        openings = filter(None, map(self._format.opening, range(self._n)))
        return b"".join(event(self._chunk(opening["index"], None, opening)) for opening in openings)

    def _work(self, place: int, result: RequestOutput) -> int:
        """What the events for a result take."""
        sampling = self._requests[place].message.sampling
        work = 0
        for output in result.outputs:
            work += _WORK_AN_EVENT + len(output.token_ids) * (sampling.logprobs + 1)
            if self._has_prompt and place * self._body.n + output.index not in self._begun:
                work += len(result.prompt_token_ids) * (sampling.prompt_logprobs + 1)
        return work

    def _events(self, place: int, result: RequestOutput) -> Iterator[bytes]:
        for output in result.outputs:
            index = self._count(place, result, output)
            choice = self._choice(index, output, self._format.chunk(index, result, output))
            if index not in self._begun and (opening := self._format.opening(index)):
                yield event(self._chunk(index, result, opening))
            yield event(self._chunk(index, result, choice))

    async def _long_events(self, place: int, result: RequestOutput) -> AsyncIterator[bytes]:
        """`_events`, in turns."""
        for output in result.outputs:
            index = self._count(place, result, output)
            choices = [await self._long_choice(self._format.chunk, index, result, output)]
            if index not in self._begun and (opening := self._format.opening(index)):
                choices.insert(0, opening)
            for choice in choices:
                async for piece in long_event(self._chunk(index, result, choice) | {"choices": _only(choice)}):
                    yield piece

    def _chunk(self, index: int, result: RequestOutput | None, choice: Json) -> Json:
        content = self._envelope | {"choices": [choice]}
        if result and index not in self._begun:
            self._add_prompt(choice if self._format.prompt_in_choice else content, result)
        self._begun.add(index)
        options = self._body.stream_options
        if options.include_usage and options.continuous_usage_stats:
            content["usage"] = self._usage()
        return content

    async def _long_choice(
        self, form: Callable[..., Json], index: int, result: RequestOutput, output: CompletionOutput
    ) -> Json:
        """`form` is the format's `whole` or `chunk`."""
        is_echoed = self._body.echo and index not in self._begun
        num_tokens = len(output.token_ids) + (len(result.prompt_token_ids) if is_echoed else 0)
        if num_tokens > LONG_TOKENS:
            content = await off_loop("long replies", form, index, result, output)
            await yield_if_busy(size=num_tokens)
        else:
            await yield_if_busy(size=num_tokens)
            content = form(index, result, output)
        return self._choice(index, output, content)

    def _choice(self, index: int, output: CompletionOutput, content: Json) -> Json:
        choice = {"index": index, "finish_reason": output.finish_reason, "stop_reason": output.stop_reason, **content}
        if self._body.return_token_ids:
            choice["token_ids"] = output.token_ids
        return choice

    def _add_prompt(self, target: Json, result: RequestOutput) -> None:
        if self._body.return_token_ids:
            target["prompt_token_ids"] = result.prompt_token_ids
        if self._body.prompt_logprobs is not None:
            target["prompt_logprobs"] = iter(result.prompt_logprobs or ())

    def _usage(self) -> Json:
        usage = {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }
        if self._requests[0].before_answer:
            usage["completion_tokens_details"] = {"reasoning_tokens": self.reasoning_tokens}
        return usage
