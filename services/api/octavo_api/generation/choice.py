from collections.abc import Callable, Iterable

from octavo_api.generation.outputs import CompletionOutput, Logprob
from octavo_api.generation.prepared import PreparedRequest
from octavo_api.generation.sampling_params import RequestOutputKind
from octavo_api.text.detokenizer import Detokenizer
from octavo_api.text.stop_strings import StopStrings
from octavo_api.text.tokenizer import Tokenizer
from octavo_proto import engine_pb2 as pb


class Choice:
    """One of a request's `n` outputs: tokens from an engine go in, and text comes out when the reader asks."""

    def __init__(self, index: int, prepared: PreparedRequest, tokenizer: Tokenizer, wake: Callable[[], None]) -> None:
        self.index, self.prepared, self.request, self.wake = index, prepared, prepared.message, wake
        self.tokens: list[int] = []
        self.prompt_logprobs: list[dict[int, Logprob] | None] = [None]  # only the first choice asks for them
        self.cached_tokens = 0
        self.finish_reason: str | None = None
        self.error: Exception | None = None
        self.has_news = False
        self.unread = 0  # tokens
        self._tokenizer = tokenizer
        self._params = params = prepared.params
        self._streamed = params.output_kind is not RequestOutputKind.FINAL_ONLY
        self._detokenizer = Detokenizer(tokenizer, prepared.prompt_tokens, prepared.hidden_tokens)
        self._stops = StopStrings(params.stop, params.include_stop_str_in_output)
        self._stop_reason: int | str | None = None
        self._pieces: list[str] = []
        self._logprobs: list[dict[int, Logprob]] = []
        self._cumulative_logprob = 0.0

    @property
    def has_begun(self) -> bool:
        return bool(self.tokens) or len(self.prompt_logprobs) > 1

    def write_request(self, request: pb.Request) -> pb.Request:
        """For an engine to start this choice, or to go on from where it is."""
        request.CopyFrom(self.request)
        request.sampling.seed = self.prepared.seeds[self.index]
        request.output_tokens.extend(self.tokens)
        request.scored_tokens = len(self.prompt_logprobs)
        if self.index:
            request.sampling.ClearField("prompt_logprobs")
        return request

    def add_prompt_logprobs(self, scores: Iterable[pb.Logprobs]) -> None:
        for logprobs in scores:
            self.prompt_logprobs.append(self._entry(self.prepared.prompt_tokens[len(self.prompt_logprobs)], logprobs))

    def add(self, token: int, logprobs: pb.Logprobs | None, engine_finish: str | None) -> None:
        """Take the next token, and the engine's reason if it is the last."""
        if self._params.max_tokens == 0:
            self.finish("length")
            return
        self.tokens.append(token)
        self.unread += 1
        if logprobs is not None:
            self._logprobs.append(self._entry(token, logprobs))
            self._cumulative_logprob += logprobs.logprob
        is_stop_token = engine_finish == "stop"
        text = "" if is_stop_token and not self._params.include_stop_str_in_output else self._detokenizer.add(token)
        if engine_finish:
            text += self._detokenizer.flush()
        self._pieces.append(self._stops.add(text, may_stop=len(self.tokens) > self._params.min_tokens))
        if self._stops.matched is not None:
            self.finish_reason, self._stop_reason = "stop", self._stops.matched
        elif engine_finish:
            self._stop_reason = token if is_stop_token and token in self._params.stop_token_ids else None
            self.finish(engine_finish)
        self.has_news = True
        if self._streamed or self.finish_reason:
            self.wake()

    def finish(self, reason: str) -> None:
        self._pieces.append(self._stops.flush())
        self.finish_reason, self.has_news = reason, True
        self.wake()

    def fail(self, error: Exception) -> None:
        self.error = error
        self.wake()

    def read(self) -> CompletionOutput:
        text, logprobs = "".join(self._pieces) if self._params.detokenize else "", self._logprobs
        if self._params.output_kind is RequestOutputKind.DELTA:
            tokens, self._pieces, self._logprobs = self.tokens[len(self.tokens) - self.unread :], [], []
        else:
            tokens, self._pieces, self._logprobs = self.tokens.copy(), [text], logprobs.copy()
        self.unread, self.has_news = 0, False
        output = CompletionOutput(self.index, text, tokens, None, None, self.finish_reason, self._stop_reason)
        if self._params.logprobs is not None:
            output.cumulative_logprob, output.logprobs = self._cumulative_logprob, logprobs
        return output

    def _entry(self, token: int, logprobs: pb.Logprobs) -> dict[int, Logprob]:
        text_of = self._tokenizer.token_text
        entry = {token: Logprob(logprobs.logprob, logprobs.rank, text_of(token))}
        for rank, (other, logprob) in enumerate(zip(logprobs.top_tokens, logprobs.top_logprobs, strict=True), 1):
            entry[other] = Logprob(logprob, rank, text_of(other))
        return entry
