from collections.abc import Hashable
from dataclasses import dataclass, field

from octavo_engine.cache.forks import Forks
from octavo_proto.block_hashes import Marks
from octavo_proto.steps import Image, NewRequest, Sampling

# The priority, whether the request is new to the fleet, and its id, which is its order of arrival.
Precedence = tuple[int, bool, int]


@dataclass(slots=True)
class BlockTable:
    """A request's blocks in one cache group, by position. It is only ever appended to."""

    blocks: list[int] = field(default_factory=list)
    first: int = 0  # the entries before this one are behind a window, and mean nothing

    @property
    def held(self) -> list[int]:
        return self.blocks[self.first :]


@dataclass(slots=True, eq=False)
class Request:
    """One sequence, as the scheduler sees it."""

    id: int
    tokens: list[int]  # the prompt, then the output so far
    prompt_length: int
    max_length: int  # of `tokens`
    sampling: Sampling
    cache_salt: bytes = b""
    priority: int = 0
    moved: bool = False  # it has had its wait on another replica
    grammar: int = 0  # the id of a grammar that the worker has compiled; 0 for none
    scored: int | None = None  # if it wants prompt logprobs, how many tokens have theirs
    token_types: list[int] = field(default_factory=list)
    images: list[Image] = field(default_factory=list)
    adapter: int = 0  # the id of one that the worker has loaded; 0 for none
    marks: Marks = ()
    tenant: str = ""
    call: Hashable = None  # the same for the requests of one call; by default it is a call by itself
    shared: object = None  # keeps alive what it has in common with its siblings

    # Kept by the Scheduler
    computed: int = 0  # tokens whose KV is in the cache, or will be once the steps in flight have run
    awaited: int = 0  # tokens that the steps in flight will sample
    cached_tokens: int | None = None  # the prefix cache's hit at first admission
    answered: bool = False  # whether any token has been reported

    # Kept by the KVCacheManager
    tables: list[BlockTable] = field(default_factory=list)  # one for each cache group
    room: int = 0  # the tokens that all its tables reach
    forks: Forks = field(init=False)
    block_hashes: list[bytes] = field(default_factory=list)
    num_fetches: int = 0  # from lower tiers, since it last ran
    published_blocks: int = 0  # the leading blocks that have been offered to the prefix cache
    publish_at: int = 0  # the length at which the next block is full; until then there is nothing to offer

    def __post_init__(self) -> None:
        if self.call is None:
            self.call = self.id

    @property
    def is_running(self) -> bool:
        """As against waiting: only a request in the batch holds blocks."""
        return bool(self.tables)

    @property
    def num_uncomputed(self) -> int:
        """Counting a token that is still being sampled."""
        return len(self.tokens) + self.awaited - self.computed

    @property
    def num_skippable_tokens(self) -> int:
        """How many leading tokens may come from the prefix cache.

        The cache holds no logits, so a token must be computed if the one after it is to be scored or sampled.
        """
        if self.scored is not None and self.scored < self.prompt_length:
            return max(self.scored - 1, 0)
        return len(self.tokens) - 1

    @property
    def size(self) -> int:
        """About how many numbers `for_worker` holds."""
        sampling = self.sampling
        lists = self.tokens, sampling.allowed_tokens, sampling.logit_bias, sampling.stop_tokens, *sampling.bad_words
        return sum(map(len, lists))

    def chunk_end(self, end: int) -> int:
        """The last place up to `end` that is not within a run of an image's tokens."""
        for image in self.images:
            for start in image.starts:
                if start < end < start + image.run_length:
                    return max(start, self.computed)  # the cache may hold the run's first tokens
        return end

    def precedence(self) -> Precedence:
        """Other things being equal (turns.py), the lowest is served first and preempted last."""
        return self.priority, not self.moved, self.id

    def for_worker(self) -> NewRequest:
        return NewRequest(
            id=self.id,
            tokens=self.tokens.copy(),
            prompt_length=self.prompt_length,
            computed=self.computed,
            blocks=[table.blocks.copy() for table in self.tables],
            sampling=self.sampling,
            max_length=self.max_length,
            grammar=self.grammar,
            tenant=self.tenant,
            call=hash(self.call),
            scored=self.scored or 0,
            token_types=self.token_types,
            images=self.images,
            adapter=self.adapter,
        )
