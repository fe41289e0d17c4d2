"""Making the entries of a cache: rotary, the write, and the weighted sum that compresses tokens."""

from typing import NamedTuple

import triton
import triton.language as tl

from octavo_worker.kernels import interface
from octavo_worker.kernels.triton import launch, rowwise
from octavo_worker.kernels.triton.kv_cache import narrowed

_PAGE = tl.constexpr(interface.PAGE)


class Paged(NamedTuple):
    pages: tl.tensor
    tables: tl.tensor  # [rows, pages] int32
    rows: tl.tensor  # [tokens] int32
    table_stride: tl.tensor
    page_stride: tl.constexpr
    page_size: tl.constexpr
    ratio: tl.constexpr
    window: tl.constexpr


@triton.jit
def table_of(cache: Paged, token: tl.tensor) -> tl.tensor:
    return cache.tables + tl.load(cache.rows + token).to(tl.int64) * cache.table_stride


@triton.jit
def starts_of(cache: Paged, table: tl.tensor, entries: tl.tensor, exists: tl.tensor) -> tl.tensor:
    positions = entries * cache.ratio
    page = tl.load(table + positions // _PAGE, exists, 0).to(tl.int64)
    return cache.pages + page * cache.page_stride + positions % _PAGE * (cache.page_size // _PAGE)


@triton.jit
def offsets_of(cache: Paged, columns: tl.tensor) -> tl.tensor:
    """From an entry's start. One that is larger than a page goes on in the block's next pages."""
    if cache.ratio > _PAGE:
        columns = columns // cache.page_size * cache.page_stride + columns % cache.page_size
    return columns


@launch.kernel()
def look_up_angles(
    out: tl.tensor,
    rotary: tl.tensor,
    positions: tl.tensor,
    shifts: tl.tensor | None,
    BACK: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    launch.begin_short()
    token, columns = rowwise.own_block()
    row = tl.load(positions + token).to(tl.int64)
    if shifts is not None:
        row += tl.load(shifts + token, row >= 0, 0)
    angles = tl.load(rotary + tl.maximum(row - BACK, 0) * WIDTH + columns, columns < WIDTH)
    tl.store(out + token * WIDTH + columns, angles, columns < WIDTH)


@launch.kernel()
def rotate(
    x: tl.tensor,
    angles: tl.tensor,
    scale: tl.tensor | None,
    epsilon: float,
    sign: float,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    FIRST: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    launch.begin_short()
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    columns = tl.arange(0, PADDED)[None, :]
    place = columns - FIRST
    turns = (place >= 0) & (place < 2 * PAIRS)
    is_low = place % 2 == 0 if INTERLEAVED else place < PAIRS
    pair = place // 2 if INTERLEAVED else place % PAIRS
    partners = columns + tl.where(is_low, 1, -1) * (1 if INTERLEAVED else PAIRS)
    changes = (head < HEADS) & (turns if scale is None else columns < SIZE)
    source = x + token * STRIDE + head * SIZE
    own = tl.load(source + columns, changes, 0.0).to(tl.float32)
    other = tl.load(source + partners, changes & turns, 0.0).to(tl.float32)
    if scale is not None:
        factor = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / SIZE + epsilon)
        own = own * factor * tl.load(scale + columns, columns < SIZE, 0.0)
        other = other * factor * tl.load(scale + partners, turns, 0.0)
    cosine = tl.load(angles + token * 2 * PAIRS + pair, turns, 1.0)
    sine = tl.load(angles + token * 2 * PAIRS + PAIRS + pair, turns, 0.0) * tl.where(is_low, -sign, sign)
    turned = own * cosine + other * sine
    tl.debug_barrier()  # another thread reads each number as its partner
    tl.store(source + columns, turned, changes)


@launch.kernel()
def store_entries(x: tl.tensor, positions: tl.tensor, cache: Paged, STRIDE: tl.constexpr, WIDTH: tl.constexpr) -> None:
    launch.begin_short()
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + token)
    if position >= 0 and (position + 1) % cache.ratio == 0:
        _, columns = rowwise.own_block()
        values = tl.load(x + token * STRIDE + columns, columns < WIDTH, 0.0).to(tl.float32)
        start = starts_of(cache, table_of(cache, token), position // cache.ratio, position >= 0)
        places = start + offsets_of(cache, columns)
        tl.store(places, narrowed(values, 1.0, cache.pages.dtype.element_ty), columns < WIDTH)


@launch.kernel()
def pool(
    out: tl.tensor,
    weights: tl.tensor,
    positions: tl.tensor,
    cache: Paged,
    TAPS: tl.constexpr,
    RATIO: tl.constexpr,
    DILATION: tl.constexpr,
    IS_GATED: tl.constexpr,
    SERIES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    launch.begin_short()
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + token)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    sums = tl.zeros((BLOCK,), tl.float32)
    if position >= 0 and (position + 1) % RATIO == 0:
        taps = tl.arange(0, triton.next_power_of_2(TAPS))[:, None]
        entries = position - (TAPS - 1 - taps) * DILATION
        exists = (taps < TAPS) & (entries >= 0)
        inside = exists & (columns < WIDTH)[None, :]
        values = starts_of(cache, table_of(cache, token), entries, exists) + taps * SERIES // TAPS * WIDTH + columns
        factors = tl.load(weights + taps * WIDTH + columns, inside, 0.0)
        if IS_GATED:
            logits = tl.where(exists, factors + tl.load(values + SERIES * WIDTH, inside, 0.0), float("-inf"))
            factors = tl.exp(logits - tl.max(logits, 0, keep_dims=True))
            factors /= tl.sum(factors, 0, keep_dims=True)
        sums = tl.sum(factors * tl.load(values, inside, 0.0), 0)
    tl.store(out + token * WIDTH + columns, sums, columns < WIDTH)
