"""How one choice looks in each of OpenAI's two APIs."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, Protocol

from octavo_api.dialects.runs import random_code
from octavo_api.generation.outputs import CompletionOutput, Logprob, RequestOutput
from octavo_api.text.parsers.message import Begin, Event, MessageParser, Text
from octavo_api.text.tokenizer import Tokenizer

Json = dict[str, Any]
Entry = dict[int, Logprob] | None

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))  # every other byte of UTF-8 starts a character
_FEW_TOKENS = 16


class Format(Protocol):
    """`index` is the choice's among those of all prompts. What is returned may override `finish_reason`.

    Logprobs are returned as iterators, so that they are made in slices as the reply is encoded.
    """

    id_prefix: str
    whole_object: str
    chunk_object: str
    prompt_in_choice: bool  # where the prompt's token ids and logprobs go

    def whole(self, index: int, result: RequestOutput, output: CompletionOutput) -> Json: ...

    def opening(self, index: int) -> Json | None:
        """What a stream sends for a choice before its first token."""

    def chunk(self, index: int, result: RequestOutput, output: CompletionOutput) -> Json: ...


class _TokenNames:
    def __init__(self, tokenizer: Tokenizer, as_ids: bool) -> None:
        self._tokenizer = tokenizer
        self._as_ids = as_ids

    def _name(self, token: int) -> str:
        return f"token_id:{token}" if self._as_ids else self._tokenizer.token_text(token)


class CompletionFormat(_TokenNames):
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"
    prompt_in_choice = True

    def __init__(
        self, tokenizer: Tokenizer, as_ids: bool, echo: bool, hidden_tokens: frozenset[int], top_logprobs: int | None
    ) -> None:
        super().__init__(tokenizer, as_ids)
        self._echo = echo
        self._hidden_tokens = hidden_tokens
        self._top_logprobs = top_logprobs  # None for no logprobs at all
        self._offsets: dict[int, int] = {}  # for each choice that has begun, the `text_offset` of its next token

    def whole(self, index: int, result: RequestOutput, output: CompletionOutput) -> Json:
        prompt = None
        if self._echo and index not in self._offsets:
            prompt = self._tokenizer.decode(result.prompt_token_ids) if result.prompt is None else result.prompt
        offset = self._offsets.setdefault(index, len(prompt or ""))
        text = prompt + output.text if prompt else output.text
        if self._top_logprobs is None:
            return {"text": text, "logprobs": None}
        tokens = output.token_ids
        offsets = self._text_offsets(offset, tokens)
        self._offsets[index] = offsets.pop()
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

    chunk = whole

    def opening(self, index: int) -> None:
        return None

    def _text_offsets(self, offset: int, tokens: list[int], echoed: str = "") -> list[int]:
        """Each token's, and then the offset after them. `echoed` is their text if they are a prompt."""
        textless = self._tokenizer.special_ids if echoed else self._hidden_tokens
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


class ChatFormat(_TokenNames):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    prompt_in_choice = False

    def __init__(
        self,
        tokenizer: Tokenizer,
        as_ids: bool,
        top_logprobs: int,
        make_parser: Callable[[], MessageParser],
        call_id_prefix: str,
        reason_after_calls: str,
    ) -> None:
        super().__init__(tokenizer, as_ids)
        self._top_logprobs = top_logprobs
        self._call_id_prefix = call_id_prefix
        self._reason_after_calls = reason_after_calls
        self._parsers: defaultdict[int, MessageParser] = defaultdict(make_parser)

    def whole(self, index: int, result: RequestOutput, output: CompletionOutput) -> Json:
        choice = self.chunk(index, result, output)
        message = {"role": "assistant", "content": None} | choice.pop("delta")
        for call in message.get("tool_calls", ()):
            del call["index"]
        return {"message": message} | choice

    def opening(self, index: int) -> Json:
        return {"index": index, "delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}

    def chunk(self, index: int, result: RequestOutput, output: CompletionOutput) -> Json:
        parser = self._parsers[index]
        first_call = parser.message.num_calls
        is_stopped = output.finish_reason == "stop"
        delta = self._delta(parser.feed(output.text, output.finish_reason is not None, is_stopped), first_call)
        choice = {"delta": delta, "logprobs": None if output.logprobs is None else self._logprobs(output)}
        if is_stopped and parser.message.has_whole_calls:
            return choice | {"finish_reason": self._reason_after_calls}
        return choice

    def _delta(self, events: list[Event], first_call: int) -> Json:
        """`first_call` is the index of the next call to begin."""
        delta: Json = {}
        calls: list[Json] = []
        for event in events:
            if isinstance(event, Begin) and event.kind == "call":
                function = {"name": event.name, "arguments": ""}
                calls.append(
                    {
                        "index": first_call,
                        "id": self._call_id_prefix + random_code(),
                        "type": "function",
                        "function": function,
                    }
                )
                first_call += 1
            elif isinstance(event, Text) and event.kind == "call":
                calls = calls or [
                    {"index": first_call - 1, "function": {"arguments": ""}}
                ]  # it began in an earlier chunk
                calls[-1]["function"]["arguments"] += event.text
            elif isinstance(event, Text):
                delta[event.kind] = delta.get(event.kind, "") + event.text
        if calls:
            delta["tool_calls"] = calls
        return delta or {"content": ""}

    def _logprobs(self, output: CompletionOutput) -> Json:
        scored = zip(output.token_ids, output.logprobs or [], strict=True)
        return {"content": (self._with_likeliest(token, entry) for token, entry in scored)}

    def _with_likeliest(self, token: int, entry: dict[int, Logprob]) -> Json:
        by_rank = sorted(entry.items(), key=lambda item: item[1].rank or 0)
        likeliest = [self._token(other, logprob) for other, logprob in by_rank[: self._top_logprobs]]
        return self._token(token, entry[token]) | {"top_logprobs": likeliest}

    def _token(self, token: int, logprob: Logprob) -> Json:
        return {
            "token": self._name(token),
            "logprob": logprob.logprob,
            "bytes": list(self._tokenizer.token_bytes(token)),
        }
