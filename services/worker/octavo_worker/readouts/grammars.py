"""Structured output, with llguidance. Every rank keeps its own state, so that no mask or token crosses between them."""

import zlib
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from octavo_proto.steps import Compile, Compiled, NewRequest
from octavo_runtime.errors import first_line
from octavo_worker.readouts.masks import mask_of, mask_words

_COMPILERS = 8  # so that a few slow grammars keep no quick one waiting


class GrammarError(Exception):
    """A grammar does not compile, or a request cannot go on in it."""


class Guide:
    """One request's place in its grammar. It is rebuilt from the output so far wherever the request resumes."""

    def __init__(self, matcher: LLMatcher, request: NewRequest, vocab_size: int) -> None:
        sampling = request.sampling
        self._matcher = matcher
        self._mask = np.empty(mask_words(vocab_size), np.int32)
        self._allowed = mask_of(sampling.allowed_tokens, vocab_size) if sampling.allowed_tokens else None
        self._not_stops = ~mask_of(sampling.stop_tokens, vocab_size)
        self._unread = request.tokens[request.prompt_length :]  # output that the matcher has yet to consume
        self._until_minimum = sampling.min_tokens - len(self._unread)

    def add(self, token: int) -> None:
        self._unread.append(token)
        self._until_minimum -= 1

    def next_mask(self) -> np.ndarray:
        """The tokens that may come next."""
        self._matcher.consume_tokens(self._unread)
        self._unread.clear()
        self._matcher.unsafe_compute_mask_ptr(self._mask.ctypes.data, self._mask.nbytes)
        if self._matcher.is_error():
            raise GrammarError(first_line(GrammarError(self._matcher.get_error())))
        mask: np.ndarray = self._mask if self._allowed is None else self._mask & self._allowed
        if not self._may_stop(mask):
            mask = mask & self._not_stops
        if not mask.any():
            raise GrammarError("no token that is allowed can continue the output")
        return mask

    def _may_stop(self, mask: np.ndarray) -> bool:
        if not self._matcher.is_accepting():
            return False
        # min_tokens gives way when the grammar allows nothing but the end.
        return self._until_minimum <= 0 or not (mask & self._not_stops).any()


class Grammars:
    """The engine's grammars, by id. They compile on other threads, so that no step waits for one."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._threads = ThreadPoolExecutor(max_workers=_COMPILERS, thread_name_prefix="grammar")
        self._vocabularies: dict[bytes, Future[LLTokenizer]] = {}
        self._matchers: dict[int, Future[LLMatcher]] = {}
        self.unreported: set[int] = set()  # those whose outcome the engine is waiting for

    def compile(self, message: Compile) -> None:
        for grammar in message.forget:
            self._matchers.pop(grammar, None)
            self.unreported.discard(grammar)
        if message.vocabulary_key not in self._vocabularies:
            self._vocabularies[message.vocabulary_key] = self._threads.submit(self._load_vocabulary, message)
        vocabulary = self._vocabularies[message.vocabulary_key]
        self._matchers[message.id] = self._threads.submit(_compile, vocabulary, message.grammar)
        self.unreported.add(message.id)

    def take_compiled(self) -> list[Compiled]:
        """The outcomes that are new since the last call."""
        finished = [grammar for grammar in self.unreported if self._matchers[grammar].done()]
        answers = []
        for grammar in finished:
            self.unreported.remove(grammar)
            if error := self._matchers[grammar].exception():
                del self._matchers[grammar]
            answers.append(Compiled(id=grammar, error=first_line(error) if error else ""))
        return answers

    def guide(self, request: NewRequest) -> Guide:
        matcher = self._matchers[request.grammar].result().deep_copy()  # the original stays at the grammar's start
        return Guide(matcher=matcher, request=request, vocab_size=self._vocab_size)

    def reset(self) -> None:
        for matcher in self._matchers.values():
            matcher.cancel()
        self._matchers.clear()
        self.unreported.clear()

    def _load_vocabulary(self, message: Compile) -> LLTokenizer:
        text = zlib.decompress(message.tokenizer).decode()
        if not text.startswith("{"):  # llguidance would take it for a name or a path
            raise GrammarError("the vocabulary is not a tokenizer.json")
        return LLTokenizer(text, n_vocab=self._vocab_size, eos_token=message.end_tokens)


def _compile(vocabulary: Future[LLTokenizer], grammar: str) -> LLMatcher:
    matcher = LLMatcher(vocabulary.result(), grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    if matcher.is_error():
        raise GrammarError(matcher.get_error())
    return matcher
