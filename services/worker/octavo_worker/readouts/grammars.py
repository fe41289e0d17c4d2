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
    pass


class Guide:
    """One request's place in its grammar. It is rebuilt from the output so far wherever the request resumes."""

    def __init__(self, matcher: LLMatcher, request: NewRequest, vocab_size: int) -> None:
        sampling = request.sampling
        self._matcher, self._mask = matcher, np.empty(mask_words(vocab_size), np.int32)
        self._allowed = mask_of(sampling.allowed_tokens, vocab_size) if sampling.allowed_tokens else None
        self._not_stops = ~mask_of(sampling.stop_tokens, vocab_size)
        self._unread = request.tokens[request.prompt_length :]
        self._until_minimum = sampling.min_tokens - len(self._unread)

    def add(self, token: int) -> None:
        self._unread.append(token)
        self._until_minimum -= 1

    def next_mask(self) -> np.ndarray:
        self._matcher.consume_tokens(self._unread)
        self._unread.clear()
        self._matcher.unsafe_compute_mask_ptr(self._mask.ctypes.data, self._mask.nbytes)
        if self._matcher.is_error():
            raise GrammarError(first_line(GrammarError(self._matcher.get_error())))
        mask: np.ndarray = self._mask if self._allowed is None else self._mask & self._allowed
        # min_tokens gives way when the grammar allows nothing but the end.
        if not self._matcher.is_accepting() or (self._until_minimum > 0 and (mask & self._not_stops).any()):
            mask = mask & self._not_stops
        if not mask.any():
            raise GrammarError("no token that is allowed can continue the output")
        return mask


class Grammars:
    """Compiles off the step's thread."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._threads = ThreadPoolExecutor(_COMPILERS, "grammar")
        self._vocabularies: dict[bytes, Future[LLTokenizer]] = {}
        self._matchers: dict[int, Future[LLMatcher]] = {}
        self.unreported: set[int] = set()

    def compile(self, message: Compile) -> None:
        for grammar in message.forget:
            self._matchers.pop(grammar, None)
            self.unreported.discard(grammar)
        if message.vocabulary_key not in self._vocabularies:
            self._vocabularies[message.vocabulary_key] = self._threads.submit(self._load, message)
        vocabulary = self._vocabularies[message.vocabulary_key]
        self._matchers[message.id] = self._threads.submit(_compile, vocabulary, message.grammar)
        self.unreported.add(message.id)

    def take_compiled(self) -> list[Compiled]:
        answers = []
        for grammar in [grammar for grammar in self.unreported if self._matchers[grammar].done()]:
            self.unreported.remove(grammar)
            if error := self._matchers[grammar].exception():
                del self._matchers[grammar]
            answers.append(Compiled(grammar, first_line(error) if error else ""))
        return answers

    def guide(self, request: NewRequest) -> Guide:
        return Guide(self._matchers[request.grammar].result().deep_copy(), request, self._vocab_size)

    def reset(self) -> None:
        for matcher in self._matchers.values():
            matcher.cancel()
        self._matchers.clear()
        self.unreported.clear()

    def _load(self, message: Compile) -> LLTokenizer:
        text = zlib.decompress(message.tokenizer).decode()
        if not text.startswith("{"):  # llguidance would take it for a name or a path
            raise GrammarError("the vocabulary is not a tokenizer.json")
        return LLTokenizer(text, n_vocab=self._vocab_size, eos_token=message.end_tokens)


def _compile(vocabulary: Future[LLTokenizer], grammar: str) -> LLMatcher:
    matcher = LLMatcher(vocabulary.result(), grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    if matcher.is_error():
        raise GrammarError(matcher.get_error())
    return matcher
