"""Making the entries of a cache: rotary, the write, and the weighted sum that compresses tokens."""

import numpy as np

from octavo_worker.kernels.cpu.attention import normalize
from octavo_worker.kernels.cpu.jit import Pointer, native
from octavo_worker.kernels.cpu.simd import LANES, at, exp, fma, load, load_within, maximum, splat, store, store_within
from octavo_worker.kernels.interface import PAGE

# A cache, the stride of its pages, one request's page table, the numbers in a page, and the tokens of an entry.
Place = tuple[Pointer, int, Pointer, int, int]


@native
def transfer(row: Pointer, width: int, place: Place, entry: int, storing: bool) -> None:
    """Between an entry and a row of floats. Reading fills whole vectors."""
    cache, page_stride, table, page_size, ratio = place
    position = entry * ratio
    stored = at(cache, table[position // PAGE] * page_stride + position % PAGE * (page_size // PAGE))
    for start in range(0, width, page_size):
        for column in range(start, min(start + page_size, width), LANES):
            if storing:
                store(stored, column - start, load_within(row, column, width))
            else:
                store(row, column, load(stored, column - start))
        stored = at(stored, page_stride)


def look_up_angles(
    first: int,
    last: int,
    part: int,
    scratch: Pointer,
    out: Pointer,
    out_stride: int,
    width: int,
    rotary: Pointer,
    positions: Pointer,
    shifts: Pointer,
    has_shifts: int,
    back: int,
) -> None:
    for token in range(first, last):
        row = max(positions[token] + (int(shifts[token]) if has_shifts else 0) - back, 0)
        for column in range(width):
            out[token * out_stride + column] = rotary[row * width + column]


def rotate(
    first: int,
    last: int,
    part: int,
    scratch: Pointer,
    x: Pointer,
    x_stride: int,
    width: int,
    angles: Pointer,
    angles_stride: int,
    pairs: int,
    size: int,
    first_turning: int,
    interleaved: int,
    sign: Pointer,
    scale: Pointer,
    has_scale: int,
    epsilon: Pointer,
) -> None:
    step, gap = (2, 1) if interleaved else (1, pairs)
    for token in range(first, last):
        cosines = at(angles, token * angles_stride)
        for start in range(token * x_stride, token * x_stride + width, size):
            if has_scale:
                normalize(at(x, start), size, scale, True, epsilon[0])
            for pair in range(pairs):
                low = start + first_turning + pair * step
                cosine = cosines[pair]
                sine = cosines[pairs + pair] * sign[0]
                x[low], x[low + gap] = x[low] * cosine - x[low + gap] * sine, x[low + gap] * cosine + x[low] * sine


def store_entries(
    first: int,
    last: int,
    part: int,
    scratch: Pointer,
    x: Pointer,
    x_stride: int,
    width: int,
    rows: Pointer,
    positions: Pointer,
    cache: Pointer,
    cache_stride: int,
    pages: Pointer,
    pages_stride: int,
    page_size: int,
    ratio: int,
) -> None:
    for token in range(first, last):
        if (positions[token] + 1) % ratio == 0:
            place = cache, cache_stride, at(pages, rows[token] * pages_stride), page_size, ratio
            transfer(at(x, token * x_stride), width, place, positions[token] // ratio, True)


def pool(
    token: int,
    next_token: int,
    part: int,
    scratch: Pointer,
    out: Pointer,
    out_stride: int,
    width: int,
    weights: Pointer,
    taps: int,
    pooled_tokens: int,
    dilation: int,
    is_gated: int,
    series: int,
    rows: Pointer,
    positions: Pointer,
    cache: Pointer,
    cache_stride: int,
    pages: Pointer,
    pages_stride: int,
    page_size: int,
    ratio: int,
) -> None:
    position = positions[token]
    place = cache, cache_stride, at(pages, rows[token] * pages_stride), page_size, ratio
    padded = page_size // PAGE
    first_tap = taps if (position + 1) % pooled_tokens else max(taps - 1 - position // dilation, 0)
    for tap in range(first_tap, taps):
        transfer(at(scratch, tap * padded), padded, place, position - (taps - 1 - tap) * dilation, False)
    for column in range(0, width, LANES):
        peak = splat(-np.inf)
        mass = splat(0 if is_gated and first_tap < taps else 1)
        total = splat(0)
        for tap in range(first_tap, taps if is_gated else 0):
            gates = at(scratch, tap * padded + (series + tap * series // taps) * width)
            logits = load_within(gates, column, width) + load_within(at(weights, tap * width), column, width)
            store_within(gates, column, width, logits)
            peak = maximum(peak, logits)
        for tap in range(first_tap, taps):
            values = at(scratch, tap * padded + tap * series // taps * width)
            if is_gated:
                weight = exp(load_within(at(values, series * width), column, width) - peak)
                mass = mass + weight
            else:
                weight = load_within(at(weights, tap * width), column, width)
            total = fma(load_within(values, column, width), weight, total)
        store_within(at(out, token * out_stride), column, width, total / mass)
