"""Paged attention for prompt and decode tokens in one kernel.

A program takes one job of the plan and one KV head. Its queries are all the heads that share that KV head, so each key
is loaded once for the group. The jobs of a split tile leave their parts, and the last of them to end merges those.

A latent is a key's last dimensions, and the value too. The dimensions before it, its lead, get a product of their own.

Each span gets an online softmax of its own, and the spans are merged in order, also within one job. The arithmetic is
then the same whether a tile is split or not, and so are the bits.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from octavo_worker.kernels import interface
from octavo_worker.kernels.triton import launch
from octavo_worker.kernels.triton.attention import plan
from octavo_worker.kernels.triton.attention.softmax import Output, Softmax, empty, finish, merge
from octavo_worker.kernels.triton.kv_cache import widened

_PAGE = tl.constexpr(interface.PAGE)
_NARROWEST_PRODUCT = tl.constexpr(16)


class Layer(NamedTuple):
    """What else is compiled in, beside a tile's `Shape`."""

    qkv_heads: int
    page_stride: int
    window: int
    sums_by_product: bool


@triton.jit
def _add_keys(
    softmax: Softmax,
    tile: tl.tuple,  # the queries, their leads, their positions and their horizons
    cache: tl.tuple,  # the page table, one KV head's keys and values, and its index
    key_tiles: tl.tensor_descriptor,  # None without TMA
    value_tiles: tl.tensor_descriptor,
    begin: tl.tensor,
    end: tl.tensor,
    log2_scale: float,
    SHAPE: tl.constexpr,
    LAYER: tl.constexpr,
    MASKED: tl.constexpr,
) -> Softmax:
    """Unless MASKED, every query sees every key from `begin` to `end`, and they are whole tiles."""
    BY_TMA: tl.constexpr = key_tiles is not None and not MASKED
    SIZE: tl.constexpr = SHAPE.size
    LEAD: tl.constexpr = SHAPE.lead
    KEYS: tl.constexpr = SHAPE.keys
    queries, query_leads, positions, horizons = tile
    table, keys, values, kv_head = cache
    peak, mass, sums = softmax
    if LAYER.sums_by_product:
        mass = tl.broadcast_to(mass[:, None], (mass.shape[0], _NARROWEST_PRODUCT))
    lanes = tl.arange(0, KEYS)
    columns = tl.arange(0, queries.shape[1])[None, :]
    within_page = (lanes % _PAGE * (LEAD + SIZE) + LEAD)[:, None] + columns
    # The masked tiles are a few at the edges. Fetching them ahead would only cost shared memory.
    for start in tl.range(begin, end, KEYS, num_stages=1 if MASKED else None):
        key = start + lanes
        exists = key < end if MASKED else tl.full((KEYS,), 1, tl.int1)
        page = tl.load(table + start // _PAGE + lanes // _PAGE, exists, 0)
        slots = (page.to(tl.int64) * LAYER.page_stride)[:, None] + within_page
        written = exists[:, None] & (columns < SIZE)
        if BY_TMA:
            first_page = tl.load(table + start // _PAGE)
            tile_keys = tl.reshape(key_tiles.load([first_page, kv_head * _PAGE, 0]), (KEYS, SIZE))
        else:
            tile_keys = widened(tl.load(keys + slots, written, 0.0), queries.dtype)
        scores = tl.dot(queries, tl.trans(tile_keys), input_precision="ieee")
        if LEAD:
            lead_columns = tl.arange(0, query_leads.shape[1])[None, :]
            lead_slots = (page.to(tl.int64) * LAYER.page_stride + lanes % _PAGE * (LEAD + SIZE))[:, None] + lead_columns
            key_leads = widened(tl.load(keys + lead_slots, exists[:, None] & (lead_columns < LEAD), 0.0), queries.dtype)
            scores = tl.dot(query_leads, tl.trans(key_leads), scores, input_precision="ieee")
        if MASKED:
            visible = key[None, :] <= horizons[:, None]
            if LAYER.window:
                visible &= key[None, :] > positions[:, None] - LAYER.window
            scores = tl.where(visible, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * log2_scale)
        scale = tl.full(scores.shape, log2_scale, tl.float32)
        weights = tl.exp2(tl.fma(scores, scale, tl.broadcast_to(-higher[:, None], scores.shape)))
        shrink = tl.exp2(peak - higher)
        peak = higher
        if LAYER.sums_by_product:  # `tl.sum` adds in an order that follows the tile's height, and a product does not
            ones = tl.full((KEYS, _NARROWEST_PRODUCT), 1.0, queries.dtype)
            mass = tl.dot(weights.to(queries.dtype), ones, mass * shrink[:, None], input_precision="ieee")
        else:
            mass = tl.fma(mass, shrink, tl.sum(weights, 1))
        if BY_TMA:
            tile_values = tl.reshape(value_tiles.load([first_page, kv_head * _PAGE, 0]), (KEYS, SIZE))
        else:
            tile_values = tile_keys if LEAD else widened(tl.load(values + slots, written, 0.0), queries.dtype)
        sums = tl.dot(weights.to(tile_values.dtype), tile_values, sums * shrink[:, None], input_precision="ieee")
    if LAYER.sums_by_product:
        mass = tl.max(mass, 1)  # its columns are all alike
    return peak, mass, sums


@launch.kernel("is_reversed", "pages_stride")
def attend(
    out: Output,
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
    SHAPE: tl.constexpr,
    LAYER: tl.constexpr,
) -> None:
    launch.begin_short()
    program = tl.where(is_reversed != 0, tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(0))
    job = jobs + program // SHAPE.groups * plan.COLUMNS
    kv_head = tl.program_id(0) % SHAPE.groups
    tokens = tl.load(job + plan.TOKENS)
    if tokens == 0:
        return
    position = tl.load(job + plan.POSITION)
    first_key = tl.load(job + plan.FIRST_KEY)
    end_key = tl.load(job + plan.END_KEY)
    table = pages + tl.load(job + plan.ROW).to(tl.int64) * pages_stride

    lanes = tl.arange(0, SHAPE.queries)
    columns = tl.arange(0, SHAPE.padded)[None, :]
    token = tl.load(job + plan.FIRST_TOKEN).to(tl.int64) + lanes // SHAPE.group
    head = kv_head * SHAPE.group + lanes % SHAPE.group
    is_query = lanes // SHAPE.group < tokens
    inside = is_query[:, None] & (columns < SHAPE.size)
    heads = qkv + ((token * LAYER.qkv_heads + head) * (SHAPE.lead + SHAPE.size))[:, None]
    queries = tl.load(heads + SHAPE.lead + columns, inside, 0.0)
    lead_columns = tl.arange(0, SHAPE.padded_lead)[None, :]
    query_leads = queries
    if SHAPE.lead:
        query_leads = tl.load(heads + lead_columns, is_query[:, None] & (lead_columns < SHAPE.lead), 0.0)
    sheet = 0 if SHAPE.lead else kv_head * _PAGE * SHAPE.size

    # The last key that each query sees, and the earliest of those.
    positions = position + lanes // SHAPE.group
    horizons = positions
    horizon = position
    if lookaheads is not None:
        horizons += tl.load(lookaheads + token, is_query, 0)
        horizon += tl.load(lookaheads + tl.load(job + plan.FIRST_TOKEN))
    # The whole tiles of keys that all the queries see.
    oldest = tl.maximum(position + tokens - LAYER.window, 0)
    clear_begin = tl.cdiv(oldest, SHAPE.keys) * SHAPE.keys if LAYER.window else 0
    clear_end = (horizon + 1) // SHAPE.keys * SHAPE.keys
    tile = queries, query_leads, positions, horizons
    whole = empty(SHAPE.queries, SHAPE.padded)
    for span in range(plan.span_of(first_key), plan.span_of(end_key - 1) + 1):
        begin = tl.maximum(first_key, plan.span_start(span))
        end = tl.minimum(end_key, plan.span_start(span + 1))
        softmax = empty(SHAPE.queries, SHAPE.padded)
        for stretch in tl.static_range(0 if LAYER.window else 1, 3):  # the window's edge, the clear tiles, the diagonal
            stop = tl.minimum(tl.maximum((clear_begin, clear_end, end)[stretch], begin), end)
            cache = table, keys + sheet, values + sheet, kv_head
            softmax = _add_keys(
                softmax, tile, cache, key_tiles, value_tiles, begin, stop, log2_scale, SHAPE, LAYER, MASKED=stretch != 1
            )
            begin = stop
        whole = merge(whole, softmax)

    first_token = tl.load(job + plan.FIRST_TOKEN).to(tl.int64)
    first_slot = tl.load(job + plan.FIRST_SLOT)
    part = tl.load(job + plan.PART)
    finish(out, whole, first_token, tokens, kv_head, first_slot, part, tl.load(job + plan.PARTS), SHAPE)
