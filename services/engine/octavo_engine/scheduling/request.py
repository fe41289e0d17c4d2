from dataclasses import dataclass, field

from octavo_proto.steps import NewRequest, Sampling


@dataclass(slots=True, eq=False)
class Request:
    id: int
    tokens: list[int]  # the prompt, then the output so far
    prompt_length: int
    max_length: int  # of `tokens`
    sampling: Sampling
    cache_salt: bytes = b""
    priority: int = 0
    moved: bool = False  # it has had its wait on another replica
    grammar: int = 0
    scored: int | None = None  # if it wants prompt logprobs, the tokens that have theirs

    computed: int = 0  # tokens whose KV is in the cache, or will be once the steps in flight have run
    awaited: int = 0  # tokens that the steps in flight will sample
    cached_tokens: int | None = None  # the prefix cache's hit at first admission
    answered: bool = False  # whether any token has been reported

    # KVCacheManager's
    blocks: list[int] = field(default_factory=list)
    block_hashes: list[bytes] = field(default_factory=list)
    published_blocks: int = 0  # the leading blocks that have been offered to the prefix cache
    publish_at: int = 0  # how many tokens it takes to fill the next; until then there is no need to ask

    def precedence(self) -> tuple[int, bool, int]:
        """The lowest is served first and preempted last."""
        return self.priority, not self.moved, self.id

    def for_worker(self) -> NewRequest:
        state = self.tokens.copy(), self.prompt_length, self.computed, self.blocks.copy()
        return NewRequest(self.id, *state, self.sampling, self.max_length, self.grammar, self.scored or 0)
