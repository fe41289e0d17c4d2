"""Which replica gets a request. Engines tell every gateway the same things, so gateways agree without talking."""

import itertools
from array import array
from collections.abc import Callable, Sequence
from hashlib import blake2b

from octavo_api.fleet.replica import Replica
from octavo_proto import engine_pb2 as pb
from octavo_proto.block_hashes import extend_hashes, short_hash

# Gives the replica, and how many prompt tokens it will have to compute.
Router = Callable[[Sequence[Replica], pb.Request], tuple[Replica, int]]

_TOKENS_PER_REQUEST = 128  # what sharing a replica with one more request is taken to cost
# Waiting costs one request. Computing a token again delays all on that replica, and evicts another from its cache.
_UNCACHED_WEIGHT = 4
_OPENING_TOKENS = 64
# A prefix that many requests share is computed once for all of them, so it must not keep them off an idle replica.
_SPARE_REQUESTS = 4


def _uncached_tokens(replica: Replica, request: pb.Request, known_hashes: dict[int, list[bytes]]) -> int:
    tokens, size = request.prompt_tokens, replica.info.block_size
    hashes, blocks, hits = known_hashes.setdefault(size, []), (len(tokens) - 1) // size, 0
    while replica.cached_blocks and hits < blocks:
        if hits == len(hashes):  # hash no further than needed: most of a new prompt is on no replica
            extend_hashes(hashes, min(2 * hits + 4, blocks), tokens, size, request.cache_salt)
        if short_hash(hashes[hits]) not in replica.cached_blocks:
            break
        hits += 1
    return len(tokens) - hits * size


def by_cache(replicas: Sequence[Replica], request: pb.Request) -> tuple[Replica, int]:
    """Weighs what a cache saves against the load. A tie goes by the prompt's opening, alike on every gateway."""
    most = 2 * min(replica.num_requests for replica in replicas) + _SPARE_REQUESTS
    replicas = [replica for replica in replicas if replica.num_requests <= most]
    hashes: dict[int, list[bytes]] = {}
    uncached = {replica: _uncached_tokens(replica, request, hashes) for replica in replicas}
    opening = array("I", request.prompt_tokens[:_OPENING_TOKENS]).tobytes()

    def cost(replica: Replica) -> tuple[int, bytes]:
        load = replica.backlog + _TOKENS_PER_REQUEST * replica.num_requests
        return _UNCACHED_WEIGHT * uncached[replica] + load, blake2b(opening + replica.address.encode()).digest()

    best = min(replicas, key=cost)
    return best, uncached[best]


def round_robin() -> Router:
    turns = itertools.count()
    return lambda replicas, request: (replicas[next(turns) % len(replicas)], len(request.prompt_tokens))
