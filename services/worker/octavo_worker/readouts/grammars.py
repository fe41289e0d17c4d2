"""Structured output, with llguidance. Every rank keeps its own state, so that no mask or token crosses between them."""

import re
import threading
import time
import zlib
from collections.abc import Container
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from octavo_proto.steps import GrammarSource
from octavo_runtime.errors import first_line
from octavo_worker.kernels.sampling_tables import mask_of, mask_words

_COMPILERS = 8  # so that a few slow grammars keep no quick one waiting
_STACK_BYTES = 64 << 20  # llguidance recurses along a grammar's references; the gateway has tried it with an eighth
_TOKEN_MARKER = b"\xff"  # among the bytes that a grammar forces, it begins a token that the grammar names
_LOOKAHEAD_BYTES = 256  # of forced text, which is enough for its first token
_TOKEN_IDS = re.compile(r"<\[([-^*,\d\s]+)\]>")  # as Lark names tokens: <[7]>, or a set such as <[^7-9,12]>


class GrammarError(Exception):
    """A grammar does not compile, or a request cannot go on in it."""


class CompiledGrammar(NamedTuple):
    start: LLMatcher  # only copies of it advance
    vocabulary: LLTokenizer
    first_mask_seconds: float
    named_tokens: Container[int]  # at least those that the grammar has by their ids


class Parser:
    """One request's place in its grammar. Any call may be slow, so none is for the step thread."""

    def __init__(self, grammar: Future[CompiledGrammar], vocab_size: int) -> None:
        self._grammar = grammar  # which only rank 0 is sure to have finished
        self._vocab_size = vocab_size
        self._own_copy: LLMatcher | None = None

    @property
    def first_mask_seconds(self) -> float:
        """0 while it is not known. This alone never waits."""
        return self._grammar.result().first_mask_seconds if self._grammar.done() else 0.0

    def add(self, token: int) -> None:
        """This holds the GIL, for no longer than the mask that allowed the token took."""
        self._matcher.consume_token(token)

    def can_take_back(self, token: int) -> bool:
        """llguidance rolls back wrongly, and with no error, over an ordinary token that it matched by its id."""
        grammar = self._grammar.result()
        return token not in grammar.named_tokens or grammar.vocabulary.is_special_token(token)

    def take_back(self, count: int) -> bool:
        """False if it cannot, which it cannot after an error or in some grammars. It is then useless."""
        return self._matcher.rollback(count) and not self._matcher.is_error()

    def restart(self) -> None:
        self._own_copy = None

    def next_mask(self) -> np.ndarray:
        mask = _next_mask(self._matcher, self._vocab_size)
        if self._matcher.is_error():
            problem = first_line(GrammarError(self._matcher.get_error()))
            raise GrammarError(problem.replace("NoExtensionBias", "the grammar allows no next token"))
        return self._spelt_out(mask)

    def is_complete(self) -> bool:
        return self._matcher.is_accepting()

    def _spelt_out(self, mask: np.ndarray) -> np.ndarray:
        """The mask, unless it forces an added token where the grammar has only that token's text.

        llguidance gives forced text to the tokenizer, which finds added tokens in it. It then refuses such a token,
        since it matches one only by its id. So the text goes in ordinary tokens instead.
        """
        if np.count_nonzero(mask) != 1:
            return mask
        word = int(mask.nonzero()[0][0])
        token = 32 * word + int(mask.view(np.uint32)[word]).bit_length() - 1
        vocabulary = self._grammar.result().vocabulary
        if not vocabulary.is_special_token(token):
            return mask
        forced = self._matcher.compute_ff_bytes()[:_LOOKAHEAD_BYTES].partition(_TOKEN_MARKER)[0]
        if not forced or self._matcher.validate_tokens([token]):
            return mask
        return mask_of(vocabulary.greedy_tokenize(forced.decode(errors="ignore"))[:1], self._vocab_size)

    @property
    def _matcher(self) -> LLMatcher:
        if self._own_copy is None:
            self._own_copy = self._grammar.result().start.deep_copy()
        return self._own_copy


class GrammarCompiler:
    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        threading.stack_size(_STACK_BYTES)  # for all later threads, those for masks too
        self._threads = ThreadPoolExecutor(max_workers=_COMPILERS, thread_name_prefix="grammar")
        self._vocabularies: dict[bytes, Future[LLTokenizer]] = {}

    def start(self, source: GrammarSource) -> Future[CompiledGrammar]:
        if source.vocabulary_key not in self._vocabularies:
            self._vocabularies[source.vocabulary_key] = self._threads.submit(self._load_vocabulary, source)
        return self._threads.submit(self._compile, self._vocabularies[source.vocabulary_key], source.grammar)

    def _load_vocabulary(self, source: GrammarSource) -> LLTokenizer:
        text = zlib.decompress(source.tokenizer).decode()
        if not text.startswith("{"):  # llguidance would take it for a name or a path
            raise GrammarError("the vocabulary is not a tokenizer.json")
        return LLTokenizer(text, n_vocab=self._vocab_size, eos_token=source.end_tokens)

    def _compile(self, vocabulary: Future[LLTokenizer], grammar: str) -> CompiledGrammar:
        matcher = LLMatcher(vocabulary.result(), grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        if matcher.is_error():
            raise GrammarError(matcher.get_error())
        # A trial, so that a grammar that is slow from its start is never taken for a quick one.
        started = time.thread_time()
        _next_mask(matcher.deep_copy(), self._vocab_size)
        seconds = time.thread_time() - started
        named = _TOKEN_IDS.findall(grammar)
        has_sets = not all(ids.isdigit() and len(ids) < 10 for ids in named)
        return CompiledGrammar(
            start=matcher,
            vocabulary=vocabulary.result(),
            first_mask_seconds=seconds,
            named_tokens=range(self._vocab_size) if has_sets else frozenset(map(int, named)),
        )


def _next_mask(matcher: LLMatcher, vocab_size: int) -> np.ndarray:
    mask = np.empty(mask_words(vocab_size), np.int32)
    matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)  # without the GIL
    return mask
