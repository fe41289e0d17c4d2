"""A run as a completion or a chat completion. Logprobs are iterators, and so are made in slices as they are encoded."""

import asyncio
import time
from abc import abstractmethod
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from itertools import chain

from octavo_api.dialects.openai.reader import ChatBody, CompletionBody, GenerationBody
from octavo_api.generation.run import LONG_TOKENS, Delta, Run, Usage
from octavo_api.http.errors import describe
from octavo_api.http.routes import Json, Writer, random_code
from octavo_api.http.streaming import KEEP_ALIVE, event, long_event
from octavo_api.loop_budget import yield_if_busy
from octavo_api.requests.outputs import CompletionOutput, Logprob, RequestOutput
from octavo_api.requests.routed_experts import as_npy
from octavo_api.text.parsers.message import Begin, Text
from octavo_api.text.tools import NamedTool
from octavo_api.threads import off_loop

Entry = dict[int, Logprob] | None

# Work is counted in tokens and logprobs, which take a few microseconds each.
_SMALL_WORK = 2048  # is done at once, and more in pieces
_WORK_AN_EVENT = 8
_EXPERTS_A_WORK = 256
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))  # every other byte of UTF-8 starts a character
_FEW_TOKENS = 16


class ChoicesWriter(Writer):
    """What the APIs have in common: choices in an envelope."""

    prompt_in_choice: bool  # or else the prompt's token ids and logprobs go in the envelope

    def __init__(self, run: Run, body: GenerationBody, kind: str) -> None:
        super().__init__(run)
        self._body = body
        self._tokenizer = run.call.llm.processor.tokenizer
        self._envelope = {"id": run.id, "object": kind, "created": int(time.time()), "model": run.model}
        self._begun: set[int] = set()  # the choices that a stream has sent something for
        self._has_prompt = body.echo or body.return_token_ids or body.prompt_logprobs is not None
        options = body.stream_options
        self._usage_sent = Usage(run.requests) if options.include_usage and options.continuous_usage_stats else None

    @abstractmethod
    def content(self, delta: Delta) -> Json:
        """The fields of a choice that differ between the APIs."""

    def opening_choices(self, index: int) -> list[Json]:
        """What a stream sends for a choice before its first token."""
        return []

    async def whole(self) -> Json:
        deltas = await self.run.finished()
        prompt = {} if self.prompt_in_choice else self._prompt(deltas[0].result)

        async def choices() -> AsyncIterator[Json]:
            deltas.reverse()
            while deltas:
                delta = deltas.pop()  # so that they are freed one by one
                yield await self._long_choice(delta) | (self._prompt(delta.result) if self.prompt_in_choice else {})

        return self._envelope | self.run.replay | prompt | {"choices": choices(), "usage": self._usage(self.run.usage)}

    async def chunks(self) -> AsyncGenerator[bytes, None]:
        requests = self.run.requests
        # Such a stream has only text, and no more of it than a reader may fall behind by.
        is_plain = len(requests) * self._body.n == 1 and not self._has_prompt and requests[0].params.logprobs is None
        is_plain &= not requests[0].experts_shape
        work_since_pause = 0
        async with self.run.events() as events:
            if not self.run.may_be_refused:
                yield b""
            async for deltas in events:
                if is_plain and deltas and self._begun and not self._usage_sent:  # most tokens take this short way
                    yield event({**self._envelope, **self.run.replay, "choices": [self._choice(deltas[0])]})
                    continue
                work = 0 if is_plain else sum(map(self._work, deltas))
                if not deltas:
                    yield self.opening() + KEEP_ALIVE
                elif work <= _SMALL_WORK:
                    chunks = [event(chunk) for delta in deltas for chunk in self._chunks(delta, self._choice(delta))]
                    yield b"".join(chunks)
                else:
                    for delta in deltas:
                        for chunk in self._chunks(delta, await self._long_choice(delta)):
                            async for piece in long_event(chunk | {"choices": _in_pieces(chunk["choices"][0])}):
                                yield piece
                work_since_pause += work
                if work_since_pause > _SMALL_WORK:  # neither reading nor writing waits while there is more to send
                    work_since_pause = 0
                    await asyncio.sleep(0)
        if self._body.stream_options.include_usage:
            yield event(self._envelope | self.run.replay | {"choices": [], "usage": self._usage(self.run.usage)})

    def opening(self) -> bytes:
        if self._begun or self._has_prompt:  # a first chunk that has the prompt must wait for its result
            return b""
        choices = [choice for index in range(self._body.n) for choice in self.opening_choices(index)]
        self._begun.update(choice["index"] for choice in choices)
        return b"".join(event(self._chunk(choice)) for choice in choices)

    @staticmethod
    def ending(error: Exception | None) -> bytes:
        return (event(describe(error)) if error else b"") + b"data: [DONE]\n\n"

    def _work(self, delta: Delta) -> int:
        sampling = self.run.requests[delta.place].message.sampling
        work = _WORK_AN_EVENT + len(delta.output.token_ids) * (sampling.logprobs + 1)
        if self._has_prompt and delta.index not in self._begun:
            work += len(delta.result.prompt_token_ids) * (sampling.prompt_logprobs + 1)
        if delta.output.routed_experts is not None:
            work += delta.output.routed_experts.size // _EXPERTS_A_WORK
        return work

    def _chunks(self, delta: Delta, choice: Json) -> list[Json]:
        if self._usage_sent:
            self._usage_sent.add(delta)
        if delta.index in self._begun:
            return [self._chunk(choice)]
        self._begun.add(delta.index)
        chunks = list(map(self._chunk, [*self.opening_choices(delta.index), choice]))
        (choice if self.prompt_in_choice else chunks[0]).update(self._prompt(delta.result))
        return chunks

    def _chunk(self, choice: Json) -> Json:
        chunk = {**self._envelope, **self.run.replay, "choices": [choice]}
        if self._usage_sent:
            chunk["usage"] = self._usage(self._usage_sent)
        return chunk

    def _choice(self, delta: Delta) -> Json:
        output = delta.output
        choice: Json = {"index": delta.index, "finish_reason": delta.finish_reason, "stop_reason": output.stop_reason}
        choice |= self.content(delta)
        if self._body.return_token_ids:
            choice["token_ids"] = output.token_ids
        if output.routed_experts is not None:
            choice["routed_experts"] = as_npy(output.routed_experts)  # bytes are encoded in base64
        return choice

    async def _long_choice(self, delta: Delta) -> Json:
        is_echoed = self._body.echo and delta.index not in self._begun
        num_tokens = len(delta.output.token_ids) + (len(delta.result.prompt_token_ids) if is_echoed else 0)
        choice = await off_loop("long replies", self._choice, delta) if num_tokens > LONG_TOKENS else None
        await yield_if_busy(size=num_tokens)
        return choice or self._choice(delta)

    def _prompt(self, result: RequestOutput) -> Json:
        fields: Json = {}
        if self._body.return_token_ids:
            fields["prompt_token_ids"] = result.prompt_token_ids
        if self._body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = iter(result.prompt_logprobs or ())
        return fields

    def _usage(self, usage: Usage) -> Json:
        fields = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.total_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }
        if self.run.requests[0].before_answer:
            fields["completion_tokens_details"] = {"reasoning_tokens": usage.reasoning_tokens}
        return fields

    def _name(self, token: int) -> str:
        return f"token_id:{token}" if self._body.return_tokens_as_token_ids else self._tokenizer.token_text(token)

    def _token(self, token: int, logprob: Logprob) -> Json:
        spelling = list(self._tokenizer.token_bytes(token))
        return {"token": self._name(token), "logprob": logprob.logprob, "bytes": spelling}


async def _in_pieces(choice: Json) -> AsyncIterator[Json]:
    """A list of one item that is itself encoded in pieces."""
    yield choice


class CompletionWriter(ChoicesWriter):
    prompt_in_choice = True

    def __init__(self, run: Run, body: CompletionBody) -> None:
        super().__init__(run, body, kind="text_completion")
        self._top_logprobs = body.logprobs  # None for no logprobs at all
        self._offsets: dict[int, int] = {}  # for each choice that has begun, the `text_offset` of its next token

    def content(self, delta: Delta) -> Json:
        result = delta.result
        output = delta.output
        prompt = None
        if self._body.echo and delta.index not in self._offsets:
            prompt = self._tokenizer.decode(result.prompt_token_ids) if result.prompt is None else result.prompt
        offset = self._offsets.setdefault(delta.index, len(prompt or ""))
        text = prompt + output.text if prompt else output.text
        if self._top_logprobs is None:
            return {"text": text, "logprobs": None}
        tokens = output.token_ids
        offsets = self._text_offsets(offset, tokens)
        self._offsets[delta.index] = offsets.pop()
        runs: list[Sequence[Entry]] = [output.logprobs or []]
        if prompt is not None:
            tokens = result.prompt_token_ids + tokens
            offsets = self._text_offsets(0, result.prompt_token_ids, echoed=prompt)[:-1] + offsets
            runs.insert(0, result.prompt_logprobs or [])
        if len(tokens) <= _FEW_TOKENS:  # two columns read them, and so few may as well be unpacked once
            runs = [list(chain(*runs))]

        def scored() -> Iterator[tuple[int, Entry]]:
            return zip(tokens, chain(*runs), strict=True)

        columns = {
            "text_offset": offsets,
            "token_logprobs": (entry and entry[token].logprob for token, entry in scored()),
            "tokens": map(self._name, tokens),
            "top_logprobs": (entry and self._by_name(token, entry) for token, entry in scored()),
        }
        return {"text": text, "logprobs": columns}

    def _text_offsets(self, offset: int, tokens: list[int], echoed: str = "") -> list[int]:
        """Each token's, and then the offset after them. `echoed` is their text if they are a prompt."""
        textless = self._tokenizer.special_ids if echoed else self.run.requests[0].hidden_tokens
        offsets = [offset]
        for token in tokens:
            spelling = self._tokenizer.token_bytes(token)
            if echoed and not offset and not echoed.startswith(" "):  # SentencePiece adds a space of its own
                spelling = spelling.removeprefix(b" ")
            # A prompt's special token is in its text only if the caller wrote it there.
            is_in_text = token not in textless or echoed.startswith(spelling.decode(), offset)
            if is_in_text:
                offset += len(spelling.translate(None, _CONTINUATION_BYTES))
            offsets.append(offset)
        return offsets

    def _by_name(self, chosen: int, entry: dict[int, Logprob]) -> dict[str, float]:
        """Of two tokens with one spelling, the likelier counts."""
        top: dict[str, float] = {}
        for token, logprob in sorted(entry.items(), key=lambda item: -item[1].logprob):
            if token == chosen or (logprob.rank or 0) <= (self._top_logprobs or 0):
                top.setdefault(self._name(token), logprob.logprob)
        return top


class ChatWriter(ChoicesWriter):
    prompt_in_choice = False

    def __init__(self, run: Run, body: ChatBody) -> None:
        super().__init__(run, body, kind="chat.completion.chunk" if body.stream else "chat.completion")
        self._top_logprobs = body.top_logprobs
        self._is_call_named = isinstance(body.tool_choice, NamedTool)
        self._call_id_prefix = "" if run.call.llm.processor.chat_template.capabilities.takes_short_ids else "call_"
        self._num_calls = Counter[int]()  # that have begun, by choice

    def opening_choices(self, index: int) -> list[Json]:
        delta = {"role": "assistant", "content": ""}
        return [{"index": index, "delta": delta, "logprobs": None, "finish_reason": None}]

    def content(self, delta: Delta) -> Json:
        message = self._message(delta)
        logprobs = None if delta.output.logprobs is None else self._logprobs(delta.output)
        if self.run.is_streamed:
            content: Json = {"delta": message, "logprobs": logprobs}
        else:
            for call in message.get("tool_calls", ()):
                del call["index"]
            content = {"message": {"role": "assistant", "content": None} | message, "logprobs": logprobs}
        if self._is_call_named:  # OpenAI ends such a call with "stop", and not "tool_calls"
            content["finish_reason"] = delta.output.finish_reason
        return content

    def _message(self, delta: Delta) -> Json:
        message: Json = {}
        calls: list[Json] = []
        for each in delta.events:
            if isinstance(each, Begin) and each.kind == "call":
                call = {"index": self._num_calls[delta.index], "id": self._call_id_prefix + random_code()}
                calls.append(call | {"type": "function", "function": {"name": each.name, "arguments": ""}})
                self._num_calls[delta.index] += 1
            elif isinstance(each, Text) and each.kind == "call":
                if not calls:  # it began in an earlier chunk
                    calls.append({"index": self._num_calls[delta.index] - 1, "function": {"arguments": ""}})
                calls[-1]["function"]["arguments"] += each.text
            elif isinstance(each, Text):
                message[each.kind] = message.get(each.kind, "") + each.text
        if calls:
            message["tool_calls"] = calls
        return message or {"content": ""}

    def _logprobs(self, output: CompletionOutput) -> Json:
        scored = zip(output.token_ids, output.logprobs or [], strict=True)
        return {"content": (self._with_likeliest(token, entry) for token, entry in scored)}

    def _with_likeliest(self, token: int, entry: dict[int, Logprob]) -> Json:
        by_rank = sorted(entry.items(), key=lambda item: item[1].rank or 0)
        likeliest = [self._token(other, logprob) for other, logprob in by_rank[: self._top_logprobs]]
        return self._token(token, entry[token]) | {"top_logprobs": likeliest}
