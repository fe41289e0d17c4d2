from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from octavo_api.requests.outputs import CompletionOutput, Logprob
from octavo_api.requests.prepared import PreparedRequest
from octavo_api.requests.replay import fingerprint_of, merged
from octavo_api.requests.routed_experts import RoutedExperts
from octavo_api.requests.sampling_params import PackingParams, RequestOutputKind
from octavo_api.text.parsers.reasoning import AnswerFinder
from octavo_api.text.tokenization.detokenizer import Detokenizer, StopStrings
from octavo_api.text.tokenization.tokenizer import Tokenizer
from octavo_proto import engine_pb2 as pb

_LOWEST_LOGPROB = -9999.0  # over HTTP, as in OpenAI's API, since JSON has no -inf


def _entry_of(token: int, logprobs: pb.Logprobs, tokenizer: Tokenizer) -> dict[int, Logprob]:
    """The token itself, then the likeliest ones."""
    text_of = tokenizer.token_text
    entry = {token: Logprob(logprob=logprobs.logprob, rank=logprobs.rank, decoded_token=text_of(token))}
    likeliest = zip(logprobs.top_tokens, logprobs.top_logprobs, strict=True)
    for rank, (other, logprob) in enumerate(likeliest, start=1):
        entry[other] = Logprob(logprob, rank, text_of(other))
    return entry


class PackedLogprobs(Sequence[Any]):
    """Makes each entry when it is read. Millions of objects would stop the loop to be made, collected and freed."""

    def __init__(self, tokenizer: Tokenizer, of_prompt: bool = False) -> None:
        self._tokenizer = tokenizer
        self._data = bytearray()
        self._tokens = array("I")
        self._bounds = array("Q", [0])  # of the entries in the data
        self._of_prompt = of_prompt  # whose first token has None, since nothing predicts it
        if of_prompt:
            self.add(0, pb.Logprobs())

    def add(self, token: int, logprobs: pb.Logprobs) -> None:
        top = logprobs.top_logprobs
        if top and top[-1] < _LOWEST_LOGPROB:
            top[:] = [max(logprob, _LOWEST_LOGPROB) for logprob in top]
        self._data += logprobs.SerializeToString()
        self._tokens.append(token)
        self._bounds.append(len(self._data))

    def __len__(self) -> int:
        return len(self._tokens)

    def __iter__(self) -> Iterator[Any]:
        return map(self._entry, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        places = range(len(self))[index]
        return list(map(self._entry, places)) if isinstance(places, range) else self._entry(places)

    def _entry(self, index: int) -> dict[int, Logprob] | None:
        if self._of_prompt and index == 0:
            return None
        packed = bytes(self._data[self._bounds[index] : self._bounds[index + 1]])
        return _entry_of(self._tokens[index], pb.Logprobs.FromString(packed), self._tokenizer)


class Choice:
    """One of a request's `n` outputs: tokens from an engine go in, and text comes out when the reader asks."""

    def __init__(self, index: int, prepared: PreparedRequest, tokenizer: Tokenizer, wake: Callable[[], None]) -> None:
        params = prepared.params
        self.index = index
        self.prepared = prepared
        self.request = prepared.message
        self.wake = wake  # tells the reader to look
        self.tokens: list[int] = []
        # Only the first choice asks for these. Nothing predicts the prompt's first token, hence the None.
        self.prompt_logprobs: list[Any] | PackedLogprobs = [None]
        if isinstance(params, PackingParams) and params.prompt_logprobs is not None and index == 0:
            self.prompt_logprobs = PackedLogprobs(tokenizer, of_prompt=True)
        self.vector = b""  # all that a model that pools gives
        self.cached_tokens = 0
        self.fingerprint: str | None = None  # None until it has been on a replica
        self.routed_experts = None
        if prepared.experts_shape:
            self.routed_experts = RoutedExperts(params.routed_experts_prompt_start, prepared.experts_shape)
        self.first_token_time = 0.0  # by time.monotonic; 0 before it
        self.finish_reason: str | None = None
        self.error: Exception | None = None
        self.has_news = False
        self.unread = 0  # tokens
        self._tokenizer = tokenizer
        self._params = params
        self._is_streamed = params.output_kind is not RequestOutputKind.FINAL_ONLY
        self._detokenizer = Detokenizer(tokenizer, prompt=prepared.prompt_tokens, hidden=prepared.hidden_tokens)
        self._stops = StopStrings(params.stop, include_stop=params.include_stop_str_in_output)
        self._finder = AnswerFinder(prepared.before_answer) if prepared.before_answer else None
        self._stop_reason: int | str | None = None
        self._pieces: list[str] = []  # of the text that the next `read` gives
        self._packs_logprobs = isinstance(params, PackingParams) and params.logprobs is not None
        self._logprobs: list[Any] | PackedLogprobs = PackedLogprobs(tokenizer) if self._packs_logprobs else []
        self._cumulative_logprob = 0.0

    @property
    def has_begun(self) -> bool:
        """Whether it holds anything that a replica computed, which ties it to that replica's weights."""
        return bool(self.tokens) or len(self.prompt_logprobs) > 1

    def note_replica(self, arithmetic: str) -> None:
        """It starts, or goes on, where `arithmetic` describes all that decides the bits."""
        there = fingerprint_of(self.prepared.conditions, arithmetic)
        self.fingerprint = merged(self.fingerprint, there) if self.has_begun else there

    def write_request(self, request: pb.Request) -> pb.Request:
        """For an engine to start this choice, or to go on from where it is."""
        request.CopyFrom(self.request)
        request.sampling.seed = self.prepared.seeds[self.index]
        request.output_tokens.extend(self.tokens)
        request.scored_tokens = len(self.prompt_logprobs)
        if self.index > 0:
            request.sampling.ClearField("prompt_logprobs")
        return request

    def add_prompt_logprobs(self, scores: Iterable[pb.Logprobs]) -> None:
        for logprobs in scores:
            token = self.prepared.prompt_tokens[len(self.prompt_logprobs)]
            self._keep(self.prompt_logprobs, token, logprobs)

    def add(self, token: int, logprobs: pb.Logprobs | None, engine_finish: str | None) -> None:
        """Take the next token, and the engine's reason if it is the last."""
        params = self._params
        if params.max_tokens == 0:  # an engine always samples one
            self.finish("length")
            return
        self.tokens.append(token)
        self.unread += 1
        if logprobs is not None:
            self._keep(self._logprobs, token, logprobs)
            self._cumulative_logprob += logprobs.logprob
        is_stop_token = engine_finish == "stop"
        is_hidden = is_stop_token and not params.include_stop_str_in_output
        text = "" if is_hidden else self._detokenizer.add(token)
        if engine_finish:
            text += self._detokenizer.flush()
        if self._finder and not self._finder.is_over:
            thought, text = self._finder.add(text, is_last=bool(engine_finish))
            self._pieces.append(thought)
        self._pieces.append(self._stops.add(text, may_stop=len(self.tokens) > params.min_tokens))
        if self._stops.matched is not None:
            self.finish_reason = "stop"
            self._stop_reason = self._stops.matched
        elif engine_finish:
            if is_stop_token and token in params.stop_token_ids:  # the model's own end tokens are not reported
                self._stop_reason = token
            self.finish(engine_finish)
        self.has_news = True
        if self._is_streamed or self.finish_reason:
            self.wake()

    def finish(self, reason: str) -> None:
        self._pieces.append(self._stops.flush())
        self.finish_reason = reason
        self.has_news = True
        self.wake()

    def fail(self, error: Exception) -> None:
        self.error = error
        self.wake()

    def read(self) -> CompletionOutput:
        """What is new since the last call, or everything so far, as `output_kind` says."""
        text = "".join(self._pieces) if self._params.detokenize else ""
        logprobs = self._logprobs
        if self._params.output_kind is RequestOutputKind.DELTA:
            tokens = self.tokens[len(self.tokens) - self.unread :]
            self._pieces = []
            self._logprobs = PackedLogprobs(self._tokenizer) if self._packs_logprobs else []
        else:
            tokens = self.tokens.copy()
            self._pieces = [text]
            if isinstance(logprobs, list):  # packed ones are read only at the end
                self._logprobs = logprobs.copy()
        self.unread = 0
        self.has_news = False
        wants_logprobs = self._params.logprobs is not None
        experts = None
        if self.routed_experts and self.finish_reason:  # its last token has not been through the model
            experts = self.routed_experts.before(len(self.prepared.prompt_tokens) + len(self.tokens) - 1)
        return CompletionOutput(
            index=self.index,
            text=text,
            token_ids=tokens,
            cumulative_logprob=self._cumulative_logprob if wants_logprobs else None,
            logprobs=logprobs if wants_logprobs else None,
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
            num_reasoning_tokens=self._finder.thought_tokens if self._finder else 0,
            routed_experts=experts,
        )

    def _keep(self, entries: list[Any] | PackedLogprobs, token: int, logprobs: pb.Logprobs) -> None:
        if isinstance(entries, list):
            entries.append(_entry_of(token, logprobs, self._tokenizer))
        else:
            entries.add(token, logprobs)
