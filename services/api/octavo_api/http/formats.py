"""How one choice looks in each of OpenAI's two APIs."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Protocol

from octavo_api.outputs import CompletionOutput, Logprob
from octavo_api.tokenizer import Tokenizer

Json = dict[str, Any]


class Format(Protocol):
    id_prefix: str
    whole_object: str
    chunk_object: str
    prompt_ids_in_choice: bool

    def whole(self, index: int, output: CompletionOutput) -> Json: ...

    def opening(self, index: int) -> Json | None:
        """What a stream sends for a choice before its first token."""

    def chunk(self, index: int, output: CompletionOutput) -> Json: ...


class _TokenNames:
    def __init__(self, tokenizer: Tokenizer, as_ids: bool) -> None:
        self._tokenizer, self._as_ids = tokenizer, as_ids

    def _name(self, token: int, logprob: Logprob) -> str:
        return f"token_id:{token}" if self._as_ids else logprob.decoded_token or ""


def _with_logprobs(output: CompletionOutput) -> Iterator[tuple[int, dict[int, Logprob]]]:
    return zip(output.token_ids, output.logprobs or [], strict=True)


class CompletionFormat(_TokenNames):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"
    prompt_ids_in_choice = True

    def __init__(self, tokenizer: Tokenizer, as_ids: bool) -> None:
        super().__init__(tokenizer, as_ids)
        self._offsets: defaultdict[int, int] = defaultdict(int)

    def whole(self, index: int, output: CompletionOutput) -> Json:
        return {"text": output.text, "logprobs": None if output.logprobs is None else self._logprobs(index, output)}

    chunk = whole

    def opening(self, index: int) -> None:
        return None

    def _logprobs(self, index: int, output: CompletionOutput) -> Json:
        columns: Json = {"text_offset": [], "token_logprobs": [], "tokens": [], "top_logprobs": []}
        for token, entry in _with_logprobs(output):
            columns["text_offset"].append(self._offsets[index])
            columns["token_logprobs"].append(entry[token].logprob)
            columns["tokens"].append(self._name(token, entry[token]))
            top: dict[str, float] = {}
            for other, logprob in entry.items():  # of two tokens with one spelling, the first counts
                top.setdefault(self._name(other, logprob), logprob.logprob)
            columns["top_logprobs"].append(top)
            self._offsets[index] += len(self._tokenizer.token_bytes(token).translate(None, _CONTINUATION_BYTES))
        return columns


_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))  # every other byte of UTF-8 starts a character


class ChatFormat(_TokenNames):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    prompt_ids_in_choice = False

    def __init__(self, tokenizer: Tokenizer, as_ids: bool, top_logprobs: int) -> None:
        super().__init__(tokenizer, as_ids)
        self._top_logprobs = top_logprobs

    def whole(self, index: int, output: CompletionOutput) -> Json:
        return {"message": {"role": "assistant", "content": output.text}, "logprobs": self._logprobs(output)}

    def opening(self, index: int) -> Json:
        return {"index": index, "delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}

    def chunk(self, index: int, output: CompletionOutput) -> Json:
        return {"delta": {"content": output.text}, "logprobs": self._logprobs(output)}

    def _logprobs(self, output: CompletionOutput) -> Json | None:
        if output.logprobs is None:
            return None
        content = []
        for token, entry in _with_logprobs(output):
            likeliest = sorted(entry.items(), key=lambda item: item[1].rank or 0)[: self._top_logprobs]
            content.append(self._token(token, entry[token]) | {"top_logprobs": [self._token(*t) for t in likeliest]})
        return {"content": content}

    def _token(self, token: int, logprob: Logprob) -> Json:
        spelling = list(self._tokenizer.token_bytes(token))
        return {"token": self._name(token, logprob), "logprob": logprob.logprob, "bytes": spelling}
