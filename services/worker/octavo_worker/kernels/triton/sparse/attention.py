"""Attention of one token over its window and its selected entries. A program takes some heads that share their keys.

The window is one span, and each `SPAN` of the other entries is one. As in dense attention, every span has a softmax of
its own and they are merged in order, so that a small step can split them among programs and get the same bits.
"""

import triton
import triton.language as tl

from octavo_worker.kernels.triton import launch
from octavo_worker.kernels.triton.attention.softmax import Softmax, empty, finish, merge
from octavo_worker.kernels.triton.kv_cache import widened
from octavo_worker.kernels.triton.sparse.entries import Paged, offsets_of, starts_of, table_of

SPAN = tl.constexpr(256)


@triton.jit
def _softmax_over(
    cache: Paged,
    token: tl.tensor,
    selected: tl.tensor | None,
    begin: tl.tensor,
    end: tl.tensor,
    queries: tl.tensor,
    query_leads: tl.tensor,
    first_column: tl.tensor,
    log2_scale: float,
    EACH: tl.constexpr,
    SIZE: tl.constexpr,
    LEAD: tl.constexpr,
    TO_VALUES: tl.constexpr,
    KEYS: tl.constexpr,
) -> Softmax:
    """Over the entries from `begin` to `end`, which count through the selected ones if there are such."""
    table = table_of(cache, token)
    columns = tl.arange(0, queries.shape[1])[None, :]
    peak, mass, sums = empty(queries.shape[0], queries.shape[1])
    for start in range(begin, end, KEYS):
        entries = start + tl.arange(0, KEYS)
        exists = entries < end
        if selected is not None:
            entries = tl.load(selected + entries // EACH, exists, 0) * EACH + entries % EACH
        starts = starts_of(cache, table, entries, exists)[:, None] + first_column
        inside = exists[:, None] & (columns < SIZE)
        keys = widened(tl.load(starts + offsets_of(cache, LEAD + columns), inside, 0.0), queries.dtype)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if LEAD:
            lead_columns = tl.arange(0, query_leads.shape[1])[None, :]
            leads = tl.load(starts + offsets_of(cache, lead_columns), exists[:, None] & (lead_columns < LEAD), 0.0)
            scores = tl.dot(query_leads, tl.trans(widened(leads, queries.dtype)), scores, input_precision="ieee")
        scores = tl.where(exists[None, :], scores * log2_scale, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - higher[:, None])
        shrink = tl.exp2(peak - higher)
        peak = higher
        mass = tl.fma(mass, shrink, tl.sum(weights, 1))
        values = widened(tl.load(starts + TO_VALUES + columns, inside, 0.0), queries.dtype) if TO_VALUES else keys
        sums = tl.dot(weights.to(values.dtype), values, sums * shrink[:, None], input_precision="ieee")
    return peak, mass, sums


@launch.kernel()
def attend_selected(
    out: tl.tensor,
    part_sums: tl.tensor,
    part_stats: tl.tensor,
    arrivals: tl.tensor,
    sinks: tl.tensor | None,
    all_queries: tl.tensor,
    positions: tl.tensor,
    cache: Paged | None,
    selected: tl.tensor | None,
    recent: Paged | None,
    log2_scale: float,
    STRIDE: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    LEAD: tl.constexpr,
    TO_VALUES: tl.constexpr,
    TOP_K: tl.constexpr,
    EACH: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    PADDED: tl.constexpr,
    PADDED_LEAD: tl.constexpr,
) -> None:
    """An index stands for EACH entries. TO_VALUES is how far a value lies after its key, and 0 for a latent."""
    launch.begin_short()
    GROUPS: tl.constexpr = QUERY_HEADS // GROUP
    NEAR_SPANS: tl.constexpr = 0 if recent is None else 1
    token = (tl.program_id(0) // GROUPS).to(tl.int64)
    group = tl.program_id(0) % GROUPS
    end = tl.load(positions + token) + 1
    count = end * 0
    if cache is not None:
        count = end // cache.ratio
    if selected is not None:
        count = tl.minimum(count // EACH, TOP_K) * EACH + count % EACH
        selected += token * (TOP_K + 1)
    spans = NEAR_SPANS + tl.cdiv(count, SPAN)
    part = tl.program_id(1)
    parts = tl.minimum(spans, tl.num_programs(1))  # a split token has a program for each span
    if end == 0 or part >= parts:
        return

    lanes = tl.arange(0, QUERIES)[:, None]
    columns = tl.arange(0, PADDED)[None, :]
    lead_columns = tl.arange(0, PADDED_LEAD)[None, :]
    heads = all_queries + token * STRIDE + (group * GROUP + lanes) * (LEAD + SIZE)
    queries = tl.load(heads + LEAD + columns, (lanes < GROUP) & (columns < SIZE), 0.0)
    leads = tl.load(heads + lead_columns, (lanes < GROUP) & (lead_columns < LEAD), 0.0) if LEAD else queries
    column = group // (GROUPS // KV_HEADS) * SIZE
    whole = empty(QUERIES, PADDED)
    if recent is not None:
        oldest = tl.where(part == 0, tl.maximum(end - recent.window, 0), end)
        whole = _softmax_over(
            recent, token, None, oldest, end, queries, leads, column, log2_scale, 1, SIZE, LEAD, TO_VALUES, KEYS
        )
    if cache is not None:
        for span in range(tl.maximum(part, NEAR_SPANS), tl.where(parts == 1, spans, part + 1)):
            begin = (span - NEAR_SPANS) * SPAN
            stop = tl.minimum(begin + SPAN, count)
            softmax = _softmax_over(
                cache,
                token,
                selected,
                begin,
                stop,
                queries,
                leads,
                column,
                log2_scale,
                EACH,
                SIZE,
                LEAD,
                TO_VALUES,
                KEYS,
            )
            whole = merge(whole, softmax)
    slot = token * tl.num_programs(1)
    finish(
        out,
        whole,
        part_sums,
        part_stats,
        arrivals,
        sinks,
        None,
        token,
        1,
        group,
        slot,
        part,
        parts,
        QUERY_HEADS,
        GROUPS,
        SIZE,
    )
