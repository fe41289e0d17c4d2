"""What the worker must have before a request can run: its grammar, compiled. A grammar is opaque here."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import sha256

from octavo_engine.scheduling.request import Request
from octavo_proto import engine_pb2 as pb
from octavo_proto.steps import Compile, Compiled

_SPARE_GRAMMARS = 32  # kept compiled although no request uses them


@dataclass
class _Grammar:
    id: int
    key: bytes  # a hash of its text and vocabulary, so that equal grammars are compiled once
    is_compiled: bool = False
    users: dict[int, Request] = field(default_factory=dict)  # by request id


class Grammars:
    """The grammars that one worker has compiled or is compiling, and the requests that use each."""

    def __init__(self, send: Callable[[Compile], None]) -> None:
        self._send = send
        self._ids = itertools.count(1)  # 0 means no grammar
        self._by_key: dict[bytes, _Grammar] = {}  # least recently asked for first
        self._by_id: dict[int, _Grammar] = {}
        self._by_request: dict[int, _Grammar] = {}
        self._sent_vocabularies: set[bytes] = set()

    def add(self, request: Request, text: str, vocabulary: pb.Vocabulary, vocabulary_key: bytes) -> bool:
        """Whether the request can run now. If not, `compiled` will hand it back."""
        key = sha256(vocabulary_key + text.encode()).digest()
        grammar = self._by_key.pop(key, None)  # and put back below, as the most recent
        if grammar is None:
            grammar = _Grammar(id=next(self._ids), key=key)
            self._compile(grammar, text, vocabulary, vocabulary_key)
        self._by_key[key] = grammar
        self._by_id[grammar.id] = grammar
        self._by_request[request.id] = grammar
        grammar.users[request.id] = request
        request.grammar = grammar.id
        return grammar.is_compiled

    def compiled(self, answer: Compiled) -> list[Request]:
        """The requests that were waiting for this answer."""
        grammar = self._by_id[answer.id]
        grammar.is_compiled = True
        if answer.error:
            self._drop(grammar)
        return list(grammar.users.values())

    def release(self, request_id: int) -> None:
        if grammar := self._by_request.pop(request_id, None):
            del grammar.users[request_id]

    def _compile(self, grammar: _Grammar, text: str, vocabulary: pb.Vocabulary, vocabulary_key: bytes) -> None:
        message = Compile(id=grammar.id, grammar=text, vocabulary_key=vocabulary_key, forget=self._evict())
        if vocabulary_key not in self._sent_vocabularies:
            self._sent_vocabularies.add(vocabulary_key)
            message.tokenizer = vocabulary.tokenizer
            message.end_tokens = list(vocabulary.end_tokens)
        self._send(message)

    def _evict(self) -> list[int]:
        """Drop the unused grammars but for the most recent, and return their ids."""
        unused = [grammar for grammar in self._by_key.values() if grammar.is_compiled and not grammar.users]
        evicted = unused[:-_SPARE_GRAMMARS]
        for grammar in evicted:
            self._drop(grammar)
        return [grammar.id for grammar in evicted]

    def _drop(self, grammar: _Grammar) -> None:
        del self._by_key[grammar.key]
        del self._by_id[grammar.id]
