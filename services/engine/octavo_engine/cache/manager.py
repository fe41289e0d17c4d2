from octavo_engine.cache.block_pool import BlockPool
from octavo_engine.scheduling.request import Request
from octavo_proto.block_hashes import extend_hashes


class KVCacheManager:
    """Gives each request an append-only table of blocks, sharing the full ones that hold a common prefix."""

    def __init__(self, num_blocks: int, block_size: int, prefix_caching: bool) -> None:
        self.pool = BlockPool(num_blocks)
        self.block_size = block_size
        self._prefix_caching = prefix_caching
        self._blocked: Request | None = None
        self._free_then = 0

    def admit(self, request: Request) -> int | None:
        """Allocate for all of a request's tokens, and return how many are cached; None if they do not fit."""
        if request is self._blocked and self.pool.num_free <= self._free_then:
            return None  # looking its prefix up in every step would cost in proportion to its length
        hits = self._cached_prefix(request)
        missing = self._blocks_for(len(request.tokens)) - len(hits)
        if missing + sum(not self.pool.references(block) for block in hits) > self.pool.num_free:
            self._blocked, self._free_then = request, self.pool.num_free
            return None
        self._blocked = None
        for block in hits:
            self.pool.share(block)
        request.blocks = hits + [self.pool.allocate() for _ in range(missing)]
        request.published_blocks = len(hits)
        return len(hits) * self.block_size

    def grow(self, request: Request, length: int) -> list[int] | None:
        """Make room for `length` tokens, and return the blocks added; None if too few are free."""
        missing = self._blocks_for(length) - len(request.blocks)
        if missing > self.pool.num_free:
            return None
        added = [self.pool.allocate() for _ in range(missing)]
        request.blocks += added
        return added

    def publish(self, request: Request) -> None:
        """Offer the request's newly filled blocks to others.

        A block is offered as soon as it is scheduled: steps run in order, and a step writes all its keys before it
        reads any. A block that waits for a token still being sampled has no hash yet.
        """
        full = min(request.computed, len(request.tokens), request.max_length - 1) // self.block_size
        if self._prefix_caching and request.published_blocks < full:
            hashes = self._hashes(request)
            for index in range(request.published_blocks, full):
                self.pool.publish(request.blocks[index], hashes[index])
            request.published_blocks = full
        request.publish_at = (full + 1) * self.block_size if self._prefix_caching else request.max_length + 1

    def free(self, request: Request) -> None:
        # Tail first, so that a prefix outlives what follows it.
        for block in reversed(request.blocks):
            self.pool.release(block)
        request.blocks = []

    def _blocks_for(self, length: int) -> int:
        return -(-length // self.block_size)

    def _cached_prefix(self, request: Request) -> list[int]:
        hits: list[int] = []
        # The cache holds no logits, so the token before the first that needs some is always computed.
        scoring = request.scored is not None and request.scored < request.prompt_length
        reusable = (request.scored or 1 if scoring else len(request.tokens)) - 1
        for block_hash in self._hashes(request) if self._prefix_caching else ():
            if len(hits) == reusable // self.block_size or (block := self.pool.find(block_hash)) is None:
                break
            hits.append(block)
        return hits

    def _hashes(self, request: Request) -> list[bytes]:
        if (known := len(request.tokens) // self.block_size) > len(request.block_hashes):
            extend_hashes(request.block_hashes, known, request.tokens, self.block_size, request.cache_salt)
        return request.block_hashes
