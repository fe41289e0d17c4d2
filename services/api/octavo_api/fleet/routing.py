"""Which replica gets a request. Engines tell every gateway the same things, so gateways agree without talking."""

import itertools
from array import array
from collections.abc import Callable, Sequence
from hashlib import blake2b

from octavo_api.fleet.replica import Replica
from octavo_proto import engine_pb2 as pb
from octavo_proto.block_hashes import extend_hashes, marks_of, short_hash, snapshot_hash

# Gives the replica, and how many prompt tokens it will have to compute.
Router = Callable[[Sequence[Replica], pb.Request], tuple[Replica, int]]

_TOKENS_PER_REQUEST = 128  # what sharing a replica with one more request is taken to cost
# Waiting costs one request. Computing a token again delays all on that replica, and evicts another from its cache.
_UNCACHED_WEIGHT = 4
_OPENING_TOKENS = 64  # how much of a prompt breaks a tie
# A prefix that many requests share is computed once for all of them, so it must not keep them off an idle replica.
_SPARE_REQUESTS = 4


def _uncached_tokens(replica: Replica, request: pb.Request, known_hashes: dict[int, list[bytes]]) -> int:
    """`known_hashes` has the prompt's block hashes so far, by block size, so that replicas share the hashing."""
    tokens = request.prompt_tokens
    block_size = replica.info.block_size
    hashes = known_hashes.setdefault(block_size, [])
    max_hits = (len(tokens) - 1) // block_size  # the last token is always computed
    hits = 0
    while replica.cached_blocks and hits < max_hits:
        if hits == len(hashes):  # hash no further than needed: most of a new prompt is on no replica
            count = min(2 * hits + 4, max_hits)
            extend_hashes(hashes, count, tokens, block_size, request.cache_salt, marks_of(request))
        if short_hash(hashes[hits]) not in replica.cached_blocks:
            break
        hits += 1
    if replica.info.resumes_at_snapshots:
        while hits and short_hash(snapshot_hash(hashes[hits - 1])) not in replica.cached_blocks:
            hits -= 1
    return len(tokens) - hits * block_size


def by_cache(replicas: Sequence[Replica], request: pb.Request) -> tuple[Replica, int]:
    """Weighs what a cache saves against the load. A tie goes by the prompt's opening, alike on every gateway."""
    max_requests = 2 * min(replica.num_requests for replica in replicas) + _SPARE_REQUESTS
    candidates = [replica for replica in replicas if replica.num_requests <= max_requests]
    known_hashes: dict[int, list[bytes]] = {}
    uncached = {replica: _uncached_tokens(replica, request, known_hashes) for replica in candidates}
    opening = array("I", request.prompt_tokens[:_OPENING_TOKENS]).tobytes()

    def cost(replica: Replica) -> tuple[int, bytes]:
        load = replica.backlog + _TOKENS_PER_REQUEST * replica.num_requests
        tie_breaker = blake2b(opening + replica.address.encode()).digest()
        return _UNCACHED_WEIGHT * uncached[replica] + load, tie_breaker

    best = min(candidates, key=cost)
    return best, uncached[best]


def round_robin() -> Router:
    counter = itertools.count()

    def route(replicas: Sequence[Replica], request: pb.Request) -> tuple[Replica, int]:
        return replicas[next(counter) % len(replicas)], len(request.prompt_tokens)

    return route
