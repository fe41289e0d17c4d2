"""Paged attention for prompt and decode tokens in one kernel.

A program takes one job of the plan and one KV head. Its queries are all the heads that share that KV head, so each key
is loaded once for the group. The jobs of a split tile leave their parts, and the last of them to end merges those.

A latent is a key's last SIZE dimensions, and the value too. The LEAD dimensions before it get a product of their own.

Each span gets an online softmax of its own, and the spans are merged in order, also within one job. The arithmetic is
then the same whether a tile is split or not, and so are the bits.
"""

import triton
import triton.language as tl

from octavo_worker.kernels import interface
from octavo_worker.kernels.triton import launch
from octavo_worker.kernels.triton.attention import plan
from octavo_worker.kernels.triton.attention.softmax import Softmax, empty, finish, merge
from octavo_worker.kernels.triton.kv_cache import widened

_PAGE = tl.constexpr(interface.PAGE)
_NARROWEST_PRODUCT = tl.constexpr(16)


@triton.jit
def _add_keys(
    softmax: Softmax,
    queries: tl.tensor,
    query_leads: tl.tensor,
    positions: tl.tensor,
    horizons: tl.tensor,
    table: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_tiles: tl.tensor_descriptor,  # None without TMA
    value_tiles: tl.tensor_descriptor,
    kv_head: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    log2_scale: float,
    PAGE_STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    LEAD: tl.constexpr,
    WINDOW: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
    SUMS_BY_PRODUCT: tl.constexpr,
) -> Softmax:
    """Unless MASKED, every query sees every key from `begin` to `end`, and they are whole tiles."""
    BY_TMA: tl.constexpr = key_tiles is not None and not MASKED
    peak, mass, sums = softmax
    if SUMS_BY_PRODUCT:
        mass = tl.broadcast_to(mass[:, None], (mass.shape[0], _NARROWEST_PRODUCT))
    lanes = tl.arange(0, KEYS)
    columns = tl.arange(0, queries.shape[1])[None, :]
    within_page = (lanes % _PAGE * (LEAD + SIZE) + LEAD)[:, None] + columns
    # The masked tiles are a few at the edges. Fetching them ahead would only cost shared memory.
    for start in tl.range(begin, end, KEYS, num_stages=1 if MASKED else None):
        key = start + lanes
        exists = key < end if MASKED else tl.full((KEYS,), 1, tl.int1)
        page = tl.load(table + start // _PAGE + lanes // _PAGE, exists, 0)
        slots = (page.to(tl.int64) * PAGE_STRIDE)[:, None] + within_page
        written = exists[:, None] & (columns < SIZE)
        if BY_TMA:
            first_page = tl.load(table + start // _PAGE)
            tile_keys = tl.reshape(key_tiles.load([first_page, kv_head * _PAGE, 0]), (KEYS, SIZE))
        else:
            tile_keys = widened(tl.load(keys + slots, written, 0.0), queries.dtype)
        scores = tl.dot(queries, tl.trans(tile_keys), input_precision="ieee")
        if LEAD:
            lead_columns = tl.arange(0, query_leads.shape[1])[None, :]
            lead_slots = (page.to(tl.int64) * PAGE_STRIDE + lanes % _PAGE * (LEAD + SIZE))[:, None] + lead_columns
            key_leads = widened(tl.load(keys + lead_slots, exists[:, None] & (lead_columns < LEAD), 0.0), queries.dtype)
            scores = tl.dot(query_leads, tl.trans(key_leads), scores, input_precision="ieee")
        if MASKED:
            visible = key[None, :] <= horizons[:, None]
            if WINDOW:
                visible &= key[None, :] > positions[:, None] - WINDOW
            scores = tl.where(visible, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * log2_scale)
        scale = tl.full(scores.shape, log2_scale, tl.float32)
        weights = tl.exp2(tl.fma(scores, scale, tl.broadcast_to(-higher[:, None], scores.shape)))
        shrink = tl.exp2(peak - higher)
        peak = higher
        if SUMS_BY_PRODUCT:  # `tl.sum` adds in an order that follows the tile's height, and a product does not
            ones = tl.full((KEYS, _NARROWEST_PRODUCT), 1.0, queries.dtype)
            mass = tl.dot(weights.to(queries.dtype), ones, mass * shrink[:, None], input_precision="ieee")
        else:
            mass = tl.fma(mass, shrink, tl.sum(weights, 1))
        if BY_TMA:
            tile_values = tl.reshape(value_tiles.load([first_page, kv_head * _PAGE, 0]), (KEYS, SIZE))
        else:
            tile_values = tile_keys if LEAD else widened(tl.load(values + slots, written, 0.0), queries.dtype)
        sums = tl.dot(weights.to(tile_values.dtype), tile_values, sums * shrink[:, None], input_precision="ieee")
    if SUMS_BY_PRODUCT:
        mass = tl.max(mass, 1)  # its columns are all alike
    return peak, mass, sums


@launch.kernel("is_reversed", "pages_stride")
def attend(
    out: tl.tensor,
    part_sums: tl.tensor,
    part_stats: tl.tensor,
    arrivals: tl.tensor,
    sinks: tl.tensor | None,
    qkv: tl.tensor,
    jobs: tl.tensor,
    is_reversed: int,
    lookaheads: tl.tensor | None,
    pages: tl.tensor,
    pages_stride: int,
    keys: tl.tensor,
    values: tl.tensor,
    key_tiles: tl.tensor_descriptor | None,
    value_tiles: tl.tensor_descriptor | None,
    log2_scale: float,
    value_scale: float | None,
    QKV_HEADS: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    LEAD: tl.constexpr,
    WINDOW: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    PADDED: tl.constexpr,
    PADDED_LEAD: tl.constexpr,
    SUMS_BY_PRODUCT: tl.constexpr,
) -> None:
    launch.begin_short()
    GROUP: tl.constexpr = QUERY_HEADS // KV_HEADS
    program = tl.where(is_reversed != 0, tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(0))
    job = jobs + program // KV_HEADS * plan.COLUMNS
    kv_head = tl.program_id(0) % KV_HEADS
    tokens = tl.load(job + plan.TOKENS)
    if tokens == 0:
        return
    position = tl.load(job + plan.POSITION)
    first_key = tl.load(job + plan.FIRST_KEY)
    end_key = tl.load(job + plan.END_KEY)
    table = pages + tl.load(job + plan.ROW).to(tl.int64) * pages_stride

    lanes = tl.arange(0, QUERIES)
    columns = tl.arange(0, PADDED)[None, :]
    token = tl.load(job + plan.FIRST_TOKEN).to(tl.int64) + lanes // GROUP
    head = kv_head * GROUP + lanes % GROUP
    is_query = lanes // GROUP < tokens
    inside = is_query[:, None] & (columns < SIZE)
    query_heads = qkv + ((token * QKV_HEADS + head) * (LEAD + SIZE))[:, None]
    queries = tl.load(query_heads + LEAD + columns, inside, 0.0)
    lead_columns = tl.arange(0, PADDED_LEAD)[None, :]
    query_leads = (
        tl.load(query_heads + lead_columns, is_query[:, None] & (lead_columns < LEAD), 0.0) if LEAD else queries
    )
    sheet = 0 if LEAD else kv_head * _PAGE * SIZE

    # The last key that each query sees, and the earliest of those.
    positions = position + lanes // GROUP
    horizons = positions
    horizon = position
    if lookaheads is not None:
        horizons += tl.load(lookaheads + token, is_query, 0)
        horizon += tl.load(lookaheads + tl.load(job + plan.FIRST_TOKEN))
    # The whole tiles of keys that all the queries see.
    clear_begin = tl.cdiv(tl.maximum(position + tokens - WINDOW, 0), KEYS) * KEYS if WINDOW else 0
    clear_end = (horizon + 1) // KEYS * KEYS
    whole = empty(QUERIES, PADDED)
    for span in range(plan.span_of(first_key), plan.span_of(end_key - 1) + 1):
        begin = tl.maximum(first_key, plan.span_start(span))
        end = tl.minimum(end_key, plan.span_start(span + 1))
        softmax = empty(QUERIES, PADDED)
        for stretch in tl.static_range(0 if WINDOW else 1, 3):  # the window's edge, the clear tiles, the diagonal
            stop = tl.minimum(tl.maximum((clear_begin, clear_end, end)[stretch], begin), end)
            softmax = _add_keys(
                softmax=softmax,
                queries=queries,
                query_leads=query_leads,
                positions=positions,
                horizons=horizons,
                table=table,
                keys=keys + sheet,
                values=values + sheet,
                key_tiles=key_tiles,
                value_tiles=value_tiles,
                kv_head=kv_head,
                begin=begin,
                end=stop,
                log2_scale=log2_scale,
                PAGE_STRIDE=PAGE_STRIDE,
                SIZE=SIZE,
                LEAD=LEAD,
                WINDOW=WINDOW,
                KEYS=KEYS,
                MASKED=stretch != 1,
                SUMS_BY_PRODUCT=SUMS_BY_PRODUCT,
            )
            begin = stop
        whole = merge(whole, softmax)

    finish(
        out=out,
        softmax=whole,
        part_sums=part_sums,
        part_stats=part_stats,
        arrivals=arrivals,
        sinks=sinks,
        value_scale=value_scale,
        first_token=tl.load(job + plan.FIRST_TOKEN).to(tl.int64),
        tokens=tokens,
        kv_head=kv_head,
        first_slot=tl.load(job + plan.FIRST_SLOT),
        part=tl.load(job + plan.PART),
        parts=tl.load(job + plan.PARTS),
        QUERY_HEADS=QUERY_HEADS,
        KV_HEADS=KV_HEADS,
        SIZE=SIZE,
    )
