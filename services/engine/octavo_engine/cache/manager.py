from octavo_engine.cache.block_pool import BlockPool
from octavo_engine.scheduling.request import Request
from octavo_proto.block_hashes import extend_hashes


class KVCacheManager:
    """Gives each request an append-only table of blocks, sharing the full ones that hold a common prefix."""

    def __init__(self, num_blocks: int, block_size: int, prefix_caching: bool) -> None:
        self.pool = BlockPool(num_blocks)
        self.block_size = block_size
        self._prefix_caching = prefix_caching
        # The last request that did not fit is offered again in every step. Looking up its prefix costs in proportion
        # to its length, so that is put off until more blocks are free than when it was refused.
        self._refused: Request | None = None
        self._free_at_refusal = 0

    def fits(self, request: Request) -> bool:
        return self._hits_if_it_fits(request) is not None

    def admit(self, request: Request) -> int | None:
        """Allocate for all of a request's tokens, and return how many are cached; None if they do not fit."""
        hits = self._hits_if_it_fits(request)
        if hits is None:
            return None
        num_missing = self._blocks_for(len(request.tokens)) - len(hits)
        for block in hits:
            self.pool.share(block)
        request.blocks = hits + [self.pool.allocate() for _ in range(num_missing)]
        request.published_blocks = len(hits)
        return len(hits) * self.block_size

    def grow(self, request: Request, length: int) -> list[int] | None:
        """Make room for `length` tokens, and return the blocks added; None if too few are free."""
        num_missing = self._blocks_for(length) - len(request.blocks)
        if num_missing > self.pool.num_free:
            return None
        added = [self.pool.allocate() for _ in range(num_missing)]
        request.blocks += added
        return added

    def publish(self, request: Request) -> None:
        """Offer the request's newly filled blocks to others.

        A block is offered as soon as it is scheduled: steps run in order, and a step writes all its keys before it
        reads any. A block that waits for a token still being sampled has no hash yet.
        """
        if not self._prefix_caching:
            request.publish_at = request.max_length + 1  # never
            return
        # The last token of all is sampled but never computed, so it has no keys.
        num_filled = min(request.computed, len(request.tokens), request.max_length - 1)
        num_full_blocks = num_filled // self.block_size
        if request.published_blocks < num_full_blocks:
            hashes = self._hashes(request)
            for index in range(request.published_blocks, num_full_blocks):
                self.pool.publish(request.blocks[index], hashes[index])
            request.published_blocks = num_full_blocks
        request.publish_at = (num_full_blocks + 1) * self.block_size

    def free(self, request: Request) -> None:
        # Tail first, so that a prefix is evicted after what follows it.
        for block in reversed(request.blocks):
            self.pool.release(block)
        request.blocks = []

    def _blocks_for(self, length: int) -> int:
        return (length + self.block_size - 1) // self.block_size

    def _hits_if_it_fits(self, request: Request) -> list[int] | None:
        if request is self._refused and self.pool.num_free <= self._free_at_refusal:
            return None
        hits = self._cached_prefix(request)
        num_missing = self._blocks_for(len(request.tokens)) - len(hits)
        num_free_hits = sum(not self.pool.references(block) for block in hits)  # sharing these uses them up too
        if num_missing + num_free_hits > self.pool.num_free:
            self._refused = request
            self._free_at_refusal = self.pool.num_free
            return None
        self._refused = None
        return hits

    def _cached_prefix(self, request: Request) -> list[int]:
        """The blocks that already hold the request's first tokens."""
        if not self._prefix_caching:
            return []
        max_hits = request.num_skippable_tokens // self.block_size
        hits: list[int] = []
        for block_hash in self._hashes(request)[:max_hits]:
            block = self.pool.find(block_hash)
            if block is None:
                break
            hits.append(block)
        return hits

    def _hashes(self, request: Request) -> list[bytes]:
        """One for each block whose tokens are all known."""
        num_known = len(request.tokens) // self.block_size
        if num_known > len(request.block_hashes):
            extend_hashes(
                request.block_hashes,
                count=num_known,
                tokens=request.tokens,
                block_size=self.block_size,
                salt=request.cache_salt,
            )
        return request.block_hashes
