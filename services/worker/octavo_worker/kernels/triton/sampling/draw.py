"""The sampler's second read of a row: the exact floors of top-k and top-p, and the draw. The noise is the CPU's.

The tokens in the windows are candidates, and are listed. Those above the windows are kept, and those below are not.
Those between the two windows pass top-k, and so count towards top-p's total, but fail top-p.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from octavo_worker.kernels.triton import launch
from octavo_worker.kernels.triton.sampling import rows
from octavo_worker.kernels.triton.sampling.rows import BANNED, INFINITE, PEAK_WEIGHT, SEED, SLICE, Curve, Inputs, Row
from octavo_worker.kernels.triton.sampling.scan import Grid, Survey, Windows, bin_of, load_grid, load_windows

_LIST_BLOCK = tl.constexpr(2048)  # candidates that are handled at once


class Tallies(NamedTuple):
    """What `tally_slices` leaves for `draw_tokens`."""

    candidates: Tensor  # [rows, vocabulary] float32: their values, a run for each slice, in the order of arrival
    starts: Tensor  # [rows, slices] int32: of the slice's run, unless it is empty
    sizes: Tensor  # [rows, slices] int32: of the slice's run
    masses_above: Tensor  # [rows, slices] int64
    masses_between: Tensor  # [rows, slices] int64
    counts_outside: Tensor  # [rows, slices] int32: the tokens above the windows or between them
    floors: Tensor  # [rows] float32: the lowest candidate that is kept, which `draw_tokens` finds


class Candidates(NamedTuple):
    listed: tl.tensor  # a pointer to their values
    size: tl.tensor
    head: tl.tensor  # the first block of values, which is usually all, so that a search stays in registers


@triton.jit
def _mixed(state: tl.tensor) -> tl.tensor:
    """SplitMix64's finalizer."""
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
    state = (state ^ (state >> 27)) * 0x94D049BB133111EB
    return state ^ (state >> 31)


@triton.jit
def _uniform(seed: tl.tensor, position: tl.tensor) -> tl.tensor:
    bits = _mixed(_mixed(seed.to(tl.uint64, bitcast=True)) + position.to(tl.uint64) * 0x9E3779B97F4A7C15)
    return (bits >> 11).to(tl.float64) / 9007199254740992


@triton.jit
def _classify(values: tl.tensor, grid: Grid, windows: Windows) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Which tokens are above the windows, which are between them, and which are in them."""
    bins = tl.where(values > BANNED, bin_of(values, grid), -1)
    is_above = bins > windows.top_p_last
    is_between = (bins > windows.top_k_last) & (bins < windows.top_p_first)
    return is_above, is_between, (bins >= windows.top_k_first) & ~is_above & ~is_between


@triton.jit
def _running_sums(tile: tl.tensor) -> tl.tensor:
    """Over a slice, in the order of its tokens."""
    sums = tl.sum(tile, axis=1)
    return (tl.cumsum(sums) - sums)[:, None] + tl.cumsum(tile, axis=1)


@triton.jit
def _read_block(listed: tl.tensor, start: tl.tensor, size: tl.tensor) -> tl.tensor:
    entries = start + tl.arange(0, _LIST_BLOCK)
    return tl.load(listed + entries, entries < size, BANNED)


@triton.jit
def _split(
    candidates: Candidates, head_weights: tl.tensor, curve: Curve, floor: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The mass of the candidates that reach `floor`, the lowest of them, and the highest of the others."""
    reaches = candidates.head >= floor
    masses = tl.where(reaches, head_weights, 0)
    lowest = tl.where(reaches, candidates.head, INFINITE)
    highest = tl.where(reaches, BANNED, candidates.head)
    for start in range(_LIST_BLOCK, candidates.size, _LIST_BLOCK):
        values = _read_block(candidates.listed, start, candidates.size)
        masses += tl.where(values >= floor, rows.weigh(values, curve), 0)
        lowest = tl.minimum(lowest, tl.where(values >= floor, values, INFINITE))
        highest = tl.maximum(highest, tl.where(values >= floor, BANNED, values))
    return tl.sum(masses), tl.min(lowest), tl.max(highest)


@triton.jit
def _extremes(candidates: Candidates) -> tuple[tl.tensor, tl.tensor]:
    lowest = tl.where(candidates.head > BANNED, candidates.head, INFINITE)
    highest = candidates.head
    for start in range(_LIST_BLOCK, candidates.size, _LIST_BLOCK):
        values = _read_block(candidates.listed, start, candidates.size)
        lowest = tl.minimum(lowest, tl.where(values > BANNED, values, INFINITE))
        highest = tl.maximum(highest, values)
    return tl.min(lowest), tl.max(highest)


@triton.jit
def _highest_floor(
    candidates: Candidates, curve: Curve, low: tl.tensor, high: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    """The highest candidate that keeps `wanted` of their mass, or else `low`. Each bound moves to a candidate."""
    head_weights = rows.weigh(candidates.head, curve)
    while low < high:
        middle = low * 0.5 + high * 0.5
        middle = tl.where((middle > low) & (middle <= high), middle, high)
        mass, above, below = _split(candidates, head_weights, curve, middle)
        low = tl.where(mass >= wanted, above, low)
        high = tl.where(mass >= wanted, high, below)
    return low


@triton.jit
def _find_floor(
    row: Row,
    candidates: Candidates,
    curve: Curve,
    mass_above: tl.tensor,
    mass_between: tl.tensor,
    count_outside: tl.tensor,
    VOCAB: tl.constexpr,
) -> tl.tensor:
    """The lowest candidate that both top-k and top-p keep."""
    _, top_k, top_p = rows.settings_of(row)
    top_k = tl.minimum(top_k, VOCAB)
    floor, highest = _extremes(candidates)
    if top_k > 0:  # at infinite temperature every token weighs the same, and so mass is a count
        zero = tl.zeros((), tl.float32)
        flat = Curve(curve.peak, zero, zero)
        floor = _highest_floor(candidates, flat, floor, highest, (top_k - count_outside) * PEAK_WEIGHT)
    if top_p < 1:
        mass_listed = _split(candidates, rows.weigh(candidates.head, curve), curve, floor)[0]
        total = mass_above + mass_between + mass_listed
        wanted = tl.ceil(top_p.to(tl.float64) * total.to(tl.float64)).to(tl.int64)
        floor = _highest_floor(candidates, curve, floor, highest, wanted - mass_above)
    return floor


@triton.jit
def _masses_of_runs(
    listed: tl.tensor, starts: tl.tensor, sizes: tl.tensor, floor: tl.tensor, curve: Curve
) -> tl.tensor:
    """For each slice, the mass of its candidates that reach `floor`."""
    masses = tl.zeros(starts.shape, tl.int64)
    for offset in range(0, tl.max(sizes), _LIST_BLOCK // starts.shape[0]):
        entries = offset + tl.arange(0, _LIST_BLOCK // starts.shape[0])[None, :]
        values = tl.load(listed + starts[:, None] + entries, entries < sizes[:, None], BANNED)
        masses += tl.sum(tl.where(values >= floor, rows.weigh(values, curve), 0), axis=1)
    return masses


@triton.jit
def _draw(
    row: Row, masses: tl.tensor, floor: tl.tensor, curve: Curve, grid: Grid, windows: Windows, VOCAB: tl.constexpr
) -> tl.tensor:
    """Invert the cumulative distribution: find the slice from their `masses`, and then the token in it."""
    total = tl.sum(masses)
    uniform = _uniform(tl.load(row.integers + SEED), row.length)
    target = tl.minimum((uniform * total.to(tl.float64)).to(tl.int64), total - 1)
    is_passed = tl.cumsum(masses) <= target
    part = tl.sum(is_passed.to(tl.int32))
    target -= tl.sum(tl.where(is_passed, masses, 0))

    values = rows.read_slice(row, part, VOCAB)[0]
    is_above, _, is_candidate = _classify(values, grid, windows)
    weights = tl.where(is_above | (is_candidate & (values >= floor)), rows.weigh(values, curve), 0)
    return part * SLICE + tl.sum((_running_sums(weights) <= target).to(tl.int32))


@launch.kernel()
def tally_slices(inputs: Inputs, survey: Survey, tallies: Tallies, VOCAB: tl.constexpr) -> None:
    """List the candidates in one slice of a row, and sum its other tokens."""
    launch.begin_short()
    part = tl.program_id(0)
    index = tl.program_id(1).to(tl.int64)
    row = rows.row_of(inputs, index, VOCAB)
    peak = tl.load(survey.peaks + index)
    if peak == BANNED:
        return
    curve = rows.curve_of(row, peak)
    grid = load_grid(survey, index)
    windows = load_windows(survey, index)
    ours = index * tl.num_programs(0) + part

    values = rows.read_slice(row, part, VOCAB)[0]
    is_above, is_between, is_candidate = _classify(values, grid, windows)
    weights = rows.weigh(values, curve)
    tl.store(tallies.masses_above + ours, tl.sum(tl.where(is_above, weights, 0)))
    tl.store(tallies.masses_between + ours, tl.sum(tl.where(is_between, weights, 0)))
    tl.store(tallies.counts_outside + ours, tl.sum((is_above | is_between).to(tl.int32)))
    size = tl.sum(is_candidate.to(tl.int32))
    tl.store(tallies.sizes + ours, size)
    if size > 0:
        start = tl.atomic_add(survey.num_candidates + index, size, sem="relaxed")
        tl.store(tallies.starts + ours, start)
        entries = start + _running_sums(is_candidate.to(tl.int32)) - 1
        tl.store(tallies.candidates + index * VOCAB + entries, values, is_candidate)


@launch.kernel()
def draw_tokens(out: tl.tensor, inputs: Inputs, survey: Survey, tallies: Tallies, VOCAB: tl.constexpr) -> None:
    """Find a row's floor among its candidates, draw its token, and append that to its request's history."""
    launch.begin_short()
    index = tl.program_id(0).to(tl.int64)
    row = rows.row_of(inputs, index, VOCAB)
    peak = tl.load(survey.peaks + index)
    size = tl.load(survey.num_candidates + index)
    if peak == BANNED:
        return
    curve = rows.curve_of(row, peak)
    grid = load_grid(survey, index)
    windows = load_windows(survey, index)
    parts, inside = rows.slices_of(index, VOCAB)
    masses = tl.load(tallies.masses_above + parts, inside, 0)
    floor = peak
    if size > 0:
        listed = tallies.candidates + index * VOCAB
        candidates = Candidates(listed, size, _read_block(listed, 0, size))
        starts = tl.load(tallies.starts + parts, inside, 0)
        sizes = tl.load(tallies.sizes + parts, inside, 0)
        masses_between = tl.load(tallies.masses_between + parts, inside, 0)
        counts = tl.load(tallies.counts_outside + parts, inside, 0)
        floor = _find_floor(row, candidates, curve, tl.sum(masses), tl.sum(masses_between), tl.sum(counts), VOCAB)
        masses += _masses_of_runs(listed, starts, sizes, floor, curve)
    tl.store(tallies.floors + index, floor)
    rows.give_token(out, index, row, _draw(row, masses, floor, curve, grid, windows, VOCAB))


@launch.kernel()
def write_processed(out: tl.tensor, inputs: Inputs, survey: Survey, tallies: Tallies, VOCAB: tl.constexpr) -> None:
    """One slice of the logits that a row's token was drawn from."""
    launch.begin_short()
    part = tl.program_id(0)
    index = tl.program_id(1).to(tl.int64)
    row = rows.row_of(inputs, index, VOCAB)
    if row.length <= 0:
        return
    values = rows.read_slice(row, part, VOCAB)[0]
    peak = tl.load(survey.peaks + index)
    if peak > BANNED:
        is_above, _, is_candidate = _classify(values, load_grid(survey, index), load_windows(survey, index))
        is_kept = is_above | (is_candidate & (values >= tl.load(tallies.floors + index)))
        values = tl.where(is_kept, rows.tempered(values, rows.curve_of(row, peak)), BANNED)
    tokens = rows.tokens_of(part)
    tl.store(out + index * VOCAB + tokens, values, tokens < VOCAB)
