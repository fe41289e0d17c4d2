"""From SamplingParams to `engine.proto`'s Sampling."""

from collections.abc import Collection, Sequence
from typing import Any

from octavo_api.errors import InvalidRequestError
from octavo_api.requests.sampling_params import SamplingParams
from octavo_api.text.parsers.reader import pieces_of
from octavo_api.text.parsers.reasoning import THINK, Marks
from octavo_api.text.structured_output.grammars import OutputSyntax
from octavo_api.text.tokenization.tokenizer import Tokenizer
from octavo_proto import engine_pb2 as pb
from octavo_proto.sampling import PARAMETERS

MAX_BAD_WORD_TOKENS = 16384
_QUICK_ALLOWED_TOKENS = 4096


class SamplingWriter:
    def __init__(
        self, tokenizer: Tokenizer, end_tokens: frozenset[int], marks: Marks | None, max_logprobs: int
    ) -> None:
        """`marks` are the chat template's, around a thought."""
        self._tokenizer = tokenizer
        self._end_tokens = end_tokens
        self._max_logprobs = max_logprobs
        self._chats_have_marks = marks is not None
        self._marks = marks or THINK
        # A tag that is spelt in ordinary tokens has many spellings, so a thought's end could go unseen.
        added_tokens = tokenizer.added_tokens()
        self._think_open = added_tokens.get(pieces_of(self._marks.open)[0])
        self._think_close = added_tokens.get(self._marks.close)
        self.can_limit_thinking = self._chats_have_marks and None not in (self._think_open, self._think_close)

    def is_quick(self, params: SamplingParams) -> bool:
        """Whether `write` may run on the event loop."""
        return not params.bad_words and len(params.allowed_token_ids or ()) <= _QUICK_ALLOWED_TOKENS

    def write(self, params: SamplingParams, vocab_size: int) -> pb.Sampling:
        """All but what depends on the prompt or the choice: the thinking budget and the seed."""
        vocab_limit = min(self._tokenizer.vocab_size, vocab_size)  # a model may pad its embedding past the tokenizer
        check_token_ids("logit_bias", params.logit_bias, vocab_size)
        check_token_ids("stop_token_ids", params.stop_token_ids, vocab_size)
        check_token_ids("allowed_token_ids", params.allowed_token_ids or (), vocab_limit)
        allowed = set(params.allowed_token_ids or ())
        stops = set(params.stop_token_ids)
        if not params.ignore_eos:
            stops.update(token for token in self._end_tokens if token < vocab_size)
        if params.min_tokens and allowed and allowed <= stops:
            raise InvalidRequestError("allowed_token_ids", "they all end the output, which min_tokens forbids")
        return pb.Sampling(
            **_parameters_to_send(params, vocab_size),
            logit_bias={token: min(max(bias, -100), 100) for token, bias in params.logit_bias.items()},
            min_tokens=params.min_tokens,
            stop_tokens=sorted(stops),
            logprobs=self.logprobs_count("logprobs", params.logprobs, vocab_size),
            vocab_limit=vocab_limit,
            allowed_tokens=allowed,
            prompt_logprobs=self.logprobs_count("prompt_logprobs", params.prompt_logprobs, vocab_size),
            bad_words=self._bad_words(params.bad_words, vocab_size),
        )

    def logprobs_count(self, field: str, wanted: int | None, vocab_size: int) -> int | None:
        """How many top logprobs to ask an engine for. Both `wanted` and --max-logprobs may be -1, for all."""
        count = vocab_size if wanted == -1 else wanted
        limit = vocab_size if self._max_logprobs == -1 else min(self._max_logprobs, vocab_size)
        if count is not None and count > limit:
            raise InvalidRequestError(field, f"it is {count}, and the most is {limit} (--max-logprobs)")
        return count

    def thinking_budget(
        self, max_tokens: int, prompt: Sequence[int], output_syntax: OutputSyntax | None, vocab_size: int
    ) -> pb.ThinkingBudget | None:
        """A chat, which has an output syntax, is not searched for tags, since its messages may mention them."""
        if output_syntax is None:
            marks = (token for token in reversed(prompt) if token in (self._think_open, self._think_close))
            starts_open = next(marks, -1) == self._think_open
        elif not self._chats_have_marks:
            problem = "the chat template has no think tags: start the server with --reasoning-parser"
            raise InvalidRequestError("thinking_token_budget", problem)
        elif output_syntax.thinking:
            starts_open = output_syntax.thinking.state == "begun"
        else:  # it is too late to think
            return None
        if self._think_open is None or self._think_close is None:
            problem = f"it needs a model with tokens for {self._marks.open} and {self._marks.close}"
            raise InvalidRequestError("thinking_token_budget", problem)
        check_token_ids("thinking_token_budget", [self._think_open, self._think_close], vocab_size)
        opening = [self._think_open]
        if len(pieces_of(self._marks.open)) > 1:
            opening = self._tokenizer.encode(self._marks.open, add_special_tokens=False)
        return pb.ThinkingBudget(
            max_tokens=max_tokens, open_tokens=opening, close_tokens=[self._think_close], starts_open=starts_open
        )

    def _bad_words(self, words: Sequence[str], vocab_size: int) -> list[pb.Tokens]:
        """Each as it is tokenized at the start of a text, and after a space."""
        spellings: dict[tuple[int, ...], None] = {}
        num_tokens = 0
        for word in words:
            bare = word.lstrip() or word
            for text in (bare, f" {bare}"):
                tokens = self._tokenizer.encode(text, add_special_tokens=False)
                check_token_ids("bad_words", tokens, vocab_size)
                num_tokens += len(tokens)
                if num_tokens > MAX_BAD_WORD_TOKENS:
                    raise InvalidRequestError("bad_words", f"they take more than {MAX_BAD_WORD_TOKENS} tokens")
                if not tokens:
                    raise InvalidRequestError("bad_words", "one of them has no tokens")
                spellings[tuple(tokens)] = None
        return [pb.Tokens(ids=tokens) for tokens in spellings]


def check_token_ids(field: str, tokens: Collection[int], vocab_size: int) -> None:
    if tokens and not 0 <= min(tokens) <= max(tokens) < vocab_size:
        wrong = next(token for token in tokens if not 0 <= token < vocab_size)
        raise InvalidRequestError(field, f"token id {wrong} is outside the vocabulary (0 to {vocab_size - 1})")


def _parameters_to_send(params: SamplingParams, vocab_size: int) -> dict[str, Any]:
    """A value that the field's absence also means is left out, so that a request names only what it uses."""
    given = {name: getattr(params, name) for name in PARAMETERS}
    if params.top_p == 0:  # which keeps only the likeliest token, as greedy sampling does
        given |= {"top_p": 1.0, "temperature": 0.0}
    values = {}
    for name, value in given.items():
        if PARAMETERS[name].kind is int:
            value = min(max(value, 0), vocab_size)  # vLLM takes -1 for off, as well as 0
        if value != PARAMETERS[name].when_absent:
            values[name] = value
    return values
