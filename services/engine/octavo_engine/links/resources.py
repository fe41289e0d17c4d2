"""Keeps a request from the scheduler until the worker has compiled its grammar, which is opaque here."""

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
    key: bytes
    is_compiled: bool = False
    users: dict[int, Request] = field(default_factory=dict)


class Grammars:
    """Those of one worker."""

    def __init__(self, send: Callable[[Compile], None]) -> None:
        self._send = send
        self._ids = itertools.count(1)
        self._by_key: dict[bytes, _Grammar] = {}  # least recently asked for first
        self._by_id: dict[int, _Grammar] = {}
        self._by_request: dict[int, _Grammar] = {}
        self._vocabularies: set[bytes] = set()

    def add(self, request: Request, text: str, vocabulary: pb.Vocabulary, vocabulary_key: bytes) -> bool:
        """Whether the request can run now. If not, `compiled` will hand it back."""
        key = sha256(vocabulary_key + text.encode()).digest()
        if (grammar := self._by_key.pop(key, None)) is None:
            grammar = _Grammar(next(self._ids), key)
            message = Compile(grammar.id, text, vocabulary_key, forget=self._evict())
            if vocabulary_key not in self._vocabularies:
                self._vocabularies.add(vocabulary_key)
                message.tokenizer, message.end_tokens = vocabulary.tokenizer, list(vocabulary.end_tokens)
            self._send(message)
        self._by_key[key] = self._by_id[grammar.id] = self._by_request[request.id] = grammar
        grammar.users[request.id], request.grammar = request, grammar.id
        return grammar.is_compiled

    def compiled(self, answer: Compiled) -> list[Request]:
        grammar = self._by_id[answer.id]
        grammar.is_compiled = True
        if answer.error:
            self._drop(grammar)
        return list(grammar.users.values())

    def release(self, request_id: int) -> None:
        if grammar := self._by_request.pop(request_id, None):
            del grammar.users[request_id]

    def _evict(self) -> list[int]:
        unused = [grammar for grammar in self._by_key.values() if grammar.is_compiled and not grammar.users]
        return [self._drop(grammar) for grammar in unused[:-_SPARE_GRAMMARS]]

    def _drop(self, grammar: _Grammar) -> int:
        del self._by_key[grammar.key], self._by_id[grammar.id]
        return grammar.id
