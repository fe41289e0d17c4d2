"""A request can run only once the worker has compiled its grammar. A grammar is opaque here.

The worker cannot interrupt a compilation, and a compiled grammar takes up to 200 times the memory of its text. So
grammars queue here, each tenant's apart from the others', and its large ones apart from its small.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from hashlib import sha256

from octavo_engine.scheduling.request import Request
from octavo_proto import engine_pb2 as pb
from octavo_proto.steps import GrammarSource, Load, Loaded

_LARGE_CHARACTERS = 16 << 10
# For each queue
_MAX_COMPILING = 2
_MAX_CHARACTERS_IN_USE = 4 << 20
# What is kept compiled although no request uses it
_SPARE_GRAMMARS = 32
_SPARE_CHARACTERS = 2 << 20


@dataclass(eq=False)
class _Grammar:
    id: int
    key: bytes  # a hash of its text and vocabulary, so that equal grammars are compiled once
    size: int
    queue: "_Queue"  # of the request that brought it, or took it from the spares
    is_compiled: bool = False
    users: dict[int, Request] = field(default_factory=dict)  # by request id


@dataclass
class _Queue:
    waiting: dict[_Grammar, tuple[GrammarSource, pb.Vocabulary]] = field(default_factory=dict)  # oldest first
    num_compiling: int = 0
    characters: int = 0  # of its grammars that are compiling or in use


class Grammars:
    """The grammars that one worker has compiled or is to compile, and the requests that use each."""

    def __init__(self, send: Callable[[Load], None], ids: Iterator[int]) -> None:
        self._send = send
        self._ids = ids  # 0 means no grammar
        self._by_key: dict[bytes, _Grammar] = {}
        self._by_id: dict[int, _Grammar] = {}
        self._by_request: dict[int, _Grammar] = {}
        self._spares: dict[_Grammar, None] = {}  # least recently used first
        self._queues: defaultdict[tuple[str, bool], _Queue] = defaultdict(_Queue)
        self._sent_vocabularies: set[bytes] = set()

    def add(self, request: Request, text: str, vocabulary: pb.Vocabulary, vocabulary_key: bytes) -> bool:
        """Whether the request can run now. If not, `compiled` will hand it back."""
        key = sha256(vocabulary_key + text.encode()).digest()
        queue = self._queues[request.tenant, len(text) > _LARGE_CHARACTERS]
        grammar = self._by_key.get(key)
        if grammar is None:
            grammar = _Grammar(id=next(self._ids), key=key, size=len(text), queue=queue)
            self._by_key[key] = grammar
            self._by_id[grammar.id] = grammar
            queue.waiting[grammar] = GrammarSource(grammar=text, vocabulary_key=vocabulary_key), vocabulary
        elif grammar in self._spares:
            del self._spares[grammar]
            grammar.queue = queue
            queue.characters += grammar.size
        self._by_request[request.id] = grammar
        grammar.users[request.id] = request
        request.grammar = grammar.id
        self._advance(queue)
        return grammar.is_compiled

    def compiled(self, answer: Loaded) -> list[Request]:
        """The requests that were waiting for this answer."""
        grammar = self._by_id[answer.id]
        grammar.is_compiled = True
        grammar.queue.num_compiling -= 1
        if answer.error:
            self._drop(grammar)
        if not grammar.users:
            self._retire(grammar)
        self._advance(grammar.queue)
        return list(grammar.users.values())

    def release(self, request_id: int) -> None:
        grammar = self._by_request.pop(request_id, None)
        if grammar is None:
            return
        del grammar.users[request_id]
        if grammar.users:
            return
        if grammar.queue.waiting.pop(grammar, None):
            self._drop(grammar)
        elif grammar.is_compiled:
            self._retire(grammar)
        self._advance(grammar.queue)

    def _retire(self, grammar: _Grammar) -> None:
        grammar.queue.characters -= grammar.size
        if grammar.id in self._by_id:  # or else it failed to compile
            self._spares[grammar] = None

    def _advance(self, queue: _Queue) -> None:
        while queue.waiting and queue.num_compiling < _MAX_COMPILING and queue.characters < _MAX_CHARACTERS_IN_USE:
            grammar = next(iter(queue.waiting))
            message, vocabulary = queue.waiting.pop(grammar)
            queue.num_compiling += 1
            queue.characters += grammar.size
            if message.vocabulary_key not in self._sent_vocabularies:
                self._sent_vocabularies.add(message.vocabulary_key)
                message.tokenizer = vocabulary.tokenizer
                message.end_tokens = list(vocabulary.end_tokens)
            self._send(Load(grammar.id, message, self._evict()))

    def _evict(self) -> list[int]:
        """Drop the spares but for the most recent, and return their ids."""
        evicted = []
        characters = sum(grammar.size for grammar in self._spares)
        while len(self._spares) > _SPARE_GRAMMARS or characters > _SPARE_CHARACTERS:
            grammar = next(iter(self._spares))
            del self._spares[grammar]
            self._drop(grammar)
            characters -= grammar.size
            evicted.append(grammar.id)
        return evicted

    def _drop(self, grammar: _Grammar) -> None:
        del self._by_key[grammar.key]
        del self._by_id[grammar.id]
