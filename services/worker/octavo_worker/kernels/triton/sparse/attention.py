"""Attention of one token over its window and its selected entries. A program takes some heads that share their keys.

The window is one span, and each `SPAN` of the other entries is one. As in dense attention, every span has a softmax of
its own and they are merged in order, so that a small step can split them among programs and get the same bits.
"""

import triton
import triton.language as tl

from octavo_worker.kernels.triton import launch
from octavo_worker.kernels.triton.attention.softmax import Output, Softmax, empty, finish, merge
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
    tile: tl.tuple,  # the queries, their leads, their KV head's first column in an entry, and the scale
    EACH: tl.constexpr,
    TO_VALUES: tl.constexpr,
    SHAPE: tl.constexpr,
) -> Softmax:
    """Over the entries from `begin` to `end`, which count through the selected ones if there are such."""
    LEAD: tl.constexpr = SHAPE.lead
    queries, query_leads, first_column, log2_scale = tile
    table = table_of(cache, token)
    columns = tl.arange(0, queries.shape[1])[None, :]
    peak, mass, sums = empty(queries.shape[0], queries.shape[1])
    for start in range(begin, end, SHAPE.keys):
        entries = start + tl.arange(0, SHAPE.keys)
        exists = entries < end
        if selected is not None:
            entries = tl.load(selected + entries // EACH, exists, 0) * EACH + entries % EACH
        starts = starts_of(cache, table, entries, exists)[:, None] + first_column
        inside = exists[:, None] & (columns < SHAPE.size)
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
    out: Output,
    all_queries: tl.tensor,
    positions: tl.tensor,
    cache: Paged | None,
    selected: tl.tensor | None,
    recent: Paged | None,
    log2_scale: float,
    STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    TO_VALUES: tl.constexpr,
    TOP_K: tl.constexpr,
    EACH: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    """An index stands for EACH entries. TO_VALUES is how far a value lies after its key, and 0 for a latent."""
    launch.begin_short()
    NEAR_SPANS: tl.constexpr = 0 if recent is None else 1
    token = (tl.program_id(0) // SHAPE.groups).to(tl.int64)
    group = tl.program_id(0) % SHAPE.groups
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

    lanes = tl.arange(0, SHAPE.queries)[:, None]
    columns = tl.arange(0, SHAPE.padded)[None, :]
    lead_columns = tl.arange(0, SHAPE.padded_lead)[None, :]
    heads = all_queries + token * STRIDE + (group * SHAPE.group + lanes) * (SHAPE.lead + SHAPE.size)
    queries = tl.load(heads + SHAPE.lead + columns, (lanes < SHAPE.group) & (columns < SHAPE.size), 0.0)
    leads = queries
    if SHAPE.lead:
        leads = tl.load(heads + lead_columns, (lanes < SHAPE.group) & (lead_columns < SHAPE.lead), 0.0)
    tile = queries, leads, group // (SHAPE.groups // KV_HEADS) * SHAPE.size, log2_scale
    whole = empty(SHAPE.queries, SHAPE.padded)
    if recent is not None:
        oldest = tl.where(part == 0, tl.maximum(end - recent.window, 0), end)
        whole = _softmax_over(recent, token, None, oldest, end, tile, 1, TO_VALUES, SHAPE)
    if cache is not None:
        for span in range(tl.maximum(part, NEAR_SPANS), tl.where(parts == 1, spans, part + 1)):
            begin = (span - NEAR_SPANS) * SPAN
            stop = tl.minimum(begin + SPAN, count)
            whole = merge(whole, _softmax_over(cache, token, selected, begin, stop, tile, EACH, TO_VALUES, SHAPE))
    finish(out, whole, token, 1, group, token * tl.num_programs(1), part, parts, SHAPE)
