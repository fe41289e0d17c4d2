"""The indexer. Some programs score a token's entries, and the last of them to end selects the best.

An entry's score comes from the same tile whichever program makes it. In a large step each program takes whole tokens,
one after another, so the scores need a row for each program and not for each token.
"""

import triton
import triton.language as tl

from octavo_worker.kernels.triton import launch
from octavo_worker.kernels.triton.kv_cache import widened
from octavo_worker.kernels.triton.sparse.entries import Paged, offsets_of, starts_of, table_of

_BINS = tl.constexpr(256)
_BLOCK = tl.constexpr(1024)  # ranks


@triton.jit
def _take_best(out: tl.tensor, ranks: tl.tensor, count: tl.tensor, TOP_K: tl.constexpr) -> None:
    """Their indices, in order. The lowest of their ranks is found a byte at a time."""
    bins = tl.arange(0, _BINS)
    lowest = tl.full((), -_BINS // 2, tl.int32)  # of the ranks that are still in question, in units of the byte
    ties = tl.full((), TOP_K, tl.int32)  # how many of those are taken
    for byte in tl.static_range(4):
        counts = tl.zeros((_BINS,), tl.int32)
        for start in range(0, count, _BLOCK):
            indices = start + tl.arange(0, _BLOCK)
            digits = (tl.load(ranks + indices, indices < count, 0, cache_modifier=".cg") >> (24 - 8 * byte)) - lowest
            counts += tl.histogram(digits & (_BINS - 1), _BINS, (indices < count) & (digits >= 0) & (digits < _BINS))
        digit = tl.sum((tl.cumsum(counts, reverse=True) >= ties).to(tl.int32)) - 1
        ties -= tl.sum(tl.where(bins > digit, counts, 0))
        lowest = (lowest + digit) * (_BINS if byte < 3 else 1)
    taken = 0
    for start in range(0, count, _BLOCK):
        indices = start + tl.arange(0, _BLOCK)
        values = tl.load(ranks + indices, indices < count, 0, cache_modifier=".cg")
        is_tie = ((indices < count) & (values == lowest)).to(tl.int32)
        is_taken = ((indices < count) & (values > lowest)) | ((is_tie > 0) & (tl.cumsum(is_tie) <= ties))
        tl.store(out + taken + tl.cumsum(is_taken.to(tl.int32)) - 1, indices, is_taken)
        taken += tl.sum(is_taken.to(tl.int32))
        ties -= tl.sum(is_tie)


@launch.kernel("tokens", "ranks_stride")
def select(
    out: tl.tensor,
    all_ranks: tl.tensor,
    arrivals: tl.tensor,
    queries: tl.tensor,
    weights: tl.tensor | None,
    positions: tl.tensor,
    cache: Paged,
    tokens: int,
    ranks_stride: int,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TOP_K: tl.constexpr,
    KEYS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """A rank is an integer that orders as its score does."""
    launch.begin_long()
    part = tl.program_id(1)
    parts = tl.num_programs(1)
    ranks = all_ranks + tl.program_id(0).to(tl.int64) * ranks_stride
    heads = tl.arange(0, PADDED_HEADS)
    columns = tl.arange(0, PADDED)[None, :]
    for turn in range(tl.cdiv(tokens - tl.program_id(0), tl.num_programs(0))):
        token = (turn * tl.num_programs(0) + tl.program_id(0)).to(tl.int64)
        finished = (tl.load(positions + token) + 1) // cache.ratio
        selected = out + token * (TOP_K + 1)
        if part == 0:
            tl.store(selected + tl.minimum(finished, TOP_K), finished)
            for start in range(0, tl.where(finished > TOP_K, 0, finished), _BLOCK):
                indices = start + tl.arange(0, _BLOCK)
                tl.store(selected + indices, indices, indices < finished)
        if finished > TOP_K:
            is_query = (heads < HEADS)[:, None] & (columns < SIZE)
            own_queries = tl.load(queries + token * STRIDE + heads[:, None] * SIZE + columns, is_query, 0.0)
            table = table_of(cache, token)
            factors = tl.full((PADDED_HEADS,), 1.0, tl.float32)
            if weights is not None:
                factors = tl.load(weights + token * HEADS + heads, heads < HEADS, 0.0).to(tl.float32)
            for tile in range(tl.cdiv(finished - part * KEYS, parts * KEYS)):
                entries = (tile * parts + part) * KEYS + tl.arange(0, KEYS)
                exists = entries < finished
                places = starts_of(cache, table, entries, exists)[:, None] + offsets_of(cache, columns)
                keys = widened(tl.load(places, exists[:, None] & (columns < SIZE), 0.0), own_queries.dtype)
                products = tl.dot(keys, tl.trans(own_queries), input_precision="ieee")
                scores = tl.sum(tl.maximum(products, 0.0) * factors[None, :], 1)
                bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))  # or -0 would rank below 0
                tl.store(ranks + entries, bits ^ ((bits >> 31) & 0x7FFFFFFF), exists)
            if launch.is_last_to_arrive(arrivals + tl.program_id(0), parts):
                _take_best(selected, ranks, finished, TOP_K)
            tl.debug_barrier()  # the next token's ranks overwrite these
