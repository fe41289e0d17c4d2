"""The sampler's first read of a row: its peak, and a histogram that narrows down where top-k and top-p cut.

Each of the two keeps the values from some floor up. The histogram gives a window of bins in which that floor must lie.
How the bins are spaced decides only how many tokens the windows hold, and never which token is drawn.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from octavo_worker.kernels.triton import launch
from octavo_worker.kernels.triton.sampling import rows
from octavo_worker.kernels.triton.sampling.rows import BANNED, PEAK_WEIGHT, Curve, Edits, Inputs, Row

BINS = tl.constexpr(2048)  # of equal width, except that the first and the last have no outer edge
_PROBES = tl.constexpr(64)  # the logits from which a row's spread is estimated
_SMALL_TOP_K = tl.constexpr(128)  # up to here, only the highest of each 32 tokens is counted
_EDGE_SLACK = tl.constexpr(0.01)  # of a bin: more than rounding can move its edge
_MASS_SLACK = tl.constexpr(1.0001)  # a factor: more than rounding can change a mass


class Survey(NamedTuple):
    """What this module's kernels find out about each row."""

    num_candidates: Tensor  # [rows] int32: the tokens in the windows, which `tally_slices` counts up from 0
    grids: Tensor  # [rows, 2] float32: a `Grid`
    histograms: Tensor  # [rows, BINS] int32
    slice_peaks: Tensor  # [rows, slices] float32
    slice_best: Tensor  # [rows, slices] int32: the first token that has the slice's peak
    slice_faults: Tensor  # [rows, slices] int32: 1 if a logit was NaN or +inf
    slice_overflows: Tensor  # [rows, slices] float32: the last bin's mass, where the slice's peak weighs 1
    peaks: Tensor  # [rows] float32; -inf if the row needs no draw
    windows: Tensor  # [rows, 4] int32: a `Windows`


class Grid(NamedTuple):
    origin: tl.tensor
    bins_per_unit: tl.tensor


class Windows(NamedTuple):
    """The first and the last bin that may hold each floor. Top-p's window lies no lower than top-k's."""

    top_k_first: tl.tensor
    top_k_last: tl.tensor  # with no top-k, the window is empty and below all bins
    top_p_first: tl.tensor  # with no top-p, the window is top-k's
    top_p_last: tl.tensor


@triton.jit
def load_grid(survey: Survey, index: tl.tensor) -> Grid:
    return Grid(tl.load(survey.grids + 2 * index), tl.load(survey.grids + 2 * index + 1))


@triton.jit
def load_windows(survey: Survey, index: tl.tensor) -> Windows:
    bins = survey.windows + 4 * index
    return Windows(tl.load(bins), tl.load(bins + 1), tl.load(bins + 2), tl.load(bins + 3))


@triton.jit
def bin_of(values: tl.tensor, grid: Grid) -> tl.tensor:
    """Never lower for a higher value. No product feeds a sum, so every kernel rounds it alike."""
    return tl.minimum(tl.maximum((values - grid.origin) * grid.bins_per_unit, 0.0), BINS - 1.0).to(tl.int32)


@triton.jit
def _slot_of(bins: tl.tensor) -> tl.tensor:
    """Atomics on one cache line take turns, so neighbouring bins, which are crowded together, lie a line apart."""
    return bins % (BINS // 32) * 32 + bins // (BINS // 32)


@triton.jit
def _estimate_grid(row: Row, VOCAB: tl.constexpr) -> Grid:
    """For normal logits, from 4 deviations below their mean to 12 above. It goes by quantiles, to ignore outliers."""
    tokens = (2 * tl.arange(0, _PROBES) + 1) * rows.vocab_limit(row, VOCAB) // (2 * _PROBES)
    probes = rows.read_unedited(row, tokens, tokens < VOCAB)
    is_finite = probes > BANNED
    count = tl.sum(is_finite.to(tl.int32))
    ranks = tl.sum((probes[None, :] >= probes[:, None]).to(tl.int32), axis=1)
    upper = tl.max(tl.where(8 * ranks >= count, probes, BANNED))
    lower = tl.max(tl.where(8 * ranks >= 7 * count, probes, BANNED))
    upper = tl.where(count > 0, upper, 0.0)
    lower = tl.where(count > 0, lower, 0.0)
    spread = tl.where(upper - lower > 1e-30, tl.minimum(upper - lower, 1e30), 1.0)  # 2.3 deviations
    return Grid(lower - 1.25 * spread, 1 / (7 * spread) * BINS)


@launch.kernel()
def prepare_rows(inputs: Inputs, survey: Survey, token_counts: tl.tensor, edits: Edits, VOCAB: tl.constexpr) -> None:
    """Write a row's edits, choose its bins, and zero all that the later kernels count in."""
    launch.begin_short()
    index = tl.program_id(0).to(tl.int64)
    row = rows.row_of(inputs, index, VOCAB)
    if row.length <= 0:
        return
    temperature, _, _ = rows.settings_of(row)
    if temperature > 0:
        tl.store(survey.num_candidates + index, 0)
        tl.store(survey.histograms + index * BINS + tl.arange(0, BINS), 0)
        grid = _estimate_grid(row, VOCAB)
        tl.store(survey.grids + 2 * index, grid.origin)
        tl.store(survey.grids + 2 * index + 1, grid.bins_per_unit)
    rows.write_edits(row, token_counts + index * VOCAB, edits, VOCAB)


@triton.jit
def _count(histogram: tl.tensor, values: tl.tensor, grid: Grid) -> None:
    tl.atomic_add(histogram + _slot_of(bin_of(values, grid)), 1, values > BANNED, sem="relaxed")


@triton.jit
def _top_p_window(
    counts: tl.tensor, top_k_bin: tl.tensor, overflow: tl.tensor, top_p: tl.tensor, grid: Grid, curve: Curve
) -> tuple[tl.tensor, tl.tensor]:
    """From bounds on each bin's mass. `top_k_bin` is kept in part, and `overflow` is the last bin's mass.

    A floor keeps enough if (1 - p) * mass above >= p * mass below. In that form the bounds stay tight as p nears 1.
    """
    bins = tl.arange(0, BINS)
    width = 1 / grid.bins_per_unit
    bottoms = tl.minimum(grid.origin + (bins - _EDGE_SLACK) * width, curve.peak)
    tops = tl.minimum(grid.origin + (bins + 1 + _EDGE_SLACK) * width, curve.peak)
    strict = Curve(curve.peak, curve.inverse_temperature, curve.min_p * _MASS_SLACK)
    lenient = Curve(curve.peak, curve.inverse_temperature, curve.min_p / _MASS_SLACK)
    last_mass = (overflow * PEAK_WEIGHT).to(tl.int64)
    least = tl.where(bins == BINS - 1, last_mass, counts * rows.weigh(bottoms, strict))
    most = tl.where(bins == BINS - 1, last_mass, counts * rows.weigh(tops, lenient))
    least = tl.where(bins > tl.maximum(top_k_bin, 0), least, 0)
    most = tl.where(bins >= top_k_bin, most, 0)

    least_below = tl.cumsum(least) - least
    most_below = tl.cumsum(most) - most
    # At a low temperature a bin's bottom weighs nothing, even if the peak is in it.
    least_above = tl.maximum(tl.sum(least) - least_below, PEAK_WEIGHT)
    most_above = tl.sum(most) - most_below
    is_enough = (1 - top_p) * least_above.to(tl.float32) >= top_p * most_below.to(tl.float32) * _MASS_SLACK
    may_be_enough = (1 - top_p) * most_above.to(tl.float32) * _MASS_SLACK >= top_p * least_below.to(tl.float32)
    peak_bin = bin_of(curve.peak, grid)
    first = tl.max(tl.where(is_enough & (bins <= peak_bin), bins, 0))
    last = tl.max(tl.where(may_be_enough & (bins <= peak_bin), bins, 0))
    return tl.maximum(first, top_k_bin), tl.maximum(last, top_k_bin)


@triton.jit
def _is_small(top_k: tl.tensor) -> tl.tensor:
    """The k-th highest of the groups' peaks is no higher than the k-th value. Few values reach it: all are listed."""
    return (top_k > 0) & (top_k <= _SMALL_TOP_K)


@launch.kernel()
def scan_slices(inputs: Inputs, survey: Survey, VOCAB: tl.constexpr) -> None:
    """Summarize one slice of a row, and add it to the row's histogram if top-k or top-p needs one."""
    launch.begin_short()
    part = tl.program_id(0)
    index = tl.program_id(1).to(tl.int64)
    row = rows.row_of(inputs, index, VOCAB)
    if row.length <= 0:
        return
    temperature, top_k, top_p = rows.settings_of(row)
    histogram = survey.histograms + index * BINS
    ours = index * tl.num_programs(0) + part

    values, is_broken = rows.read_slice(row, part, VOCAB)
    tl.store(survey.slice_faults + ours, tl.max(is_broken.to(tl.int32)))
    peak = tl.max(values)
    tl.store(survey.slice_peaks + ours, peak)
    tl.store(survey.slice_best + ours, tl.min(tl.where(values == peak, rows.tokens_of(part), VOCAB)))
    if (temperature > 0) & (peak > BANNED):
        grid = load_grid(survey, index)
        if _is_small(top_k):
            _count(histogram, tl.max(values, axis=1), grid)
        elif (top_k > 0) | (top_p < 1):
            weights = tl.exp((values - peak) * (1 / temperature))
            tl.store(survey.slice_overflows + ours, tl.sum(tl.where(bin_of(values, grid) == BINS - 1, weights, 0.0)))
            _count(histogram, values, grid)


@launch.kernel()
def find_windows(out: tl.tensor, inputs: Inputs, survey: Survey, VOCAB: tl.constexpr) -> None:
    """Find a row's peak and its windows. A row that needs no draw gets its token here."""
    launch.begin_short()
    index = tl.program_id(0).to(tl.int64)
    row = rows.row_of(inputs, index, VOCAB)
    if row.length <= 0:
        tl.store(survey.peaks + index, BANNED)
        return
    temperature, top_k, top_p = rows.settings_of(row)
    parts, inside = rows.slices_of(index, VOCAB)
    peaks = tl.load(survey.slice_peaks + parts, inside, BANNED)
    best = tl.load(survey.slice_best + parts, inside, VOCAB)
    tl.store(out + 2 * index + 1, tl.max(tl.load(survey.slice_faults + parts, inside, 0)))
    peak = tl.max(peaks)
    if (temperature == 0) | (peak == BANNED):
        tl.store(survey.peaks + index, BANNED)
        rows.give_token(out, index, row, tl.min(tl.where(peaks == peak, best, VOCAB)))
        return
    tl.store(survey.peaks + index, peak)

    grid = load_grid(survey, index)
    curve = rows.curve_of(row, peak)
    bins = tl.arange(0, BINS)
    counts = tl.load(survey.histograms + index * BINS + _slot_of(bins))
    top_k_bin = tl.full((), -1, tl.int32)
    if top_k > 0:
        at_or_above = tl.sum(counts) - tl.cumsum(counts) + counts
        top_k_bin = tl.max(tl.where(at_or_above >= top_k, bins, 0))
    top_k_first = tl.maximum(top_k_bin, 0)
    top_k_last = tl.where(_is_small(top_k), BINS - 1, top_k_bin)
    top_p_first = top_k_first
    top_p_last = top_k_last
    if (top_p < 1) & ~_is_small(top_k):
        overflows = tl.load(survey.slice_overflows + parts, peaks > BANNED, 0.0)
        overflow = tl.sum(overflows * tl.exp((peaks - peak) * curve.inverse_temperature))
        top_p_first, top_p_last = _top_p_window(counts, top_k_bin, overflow, top_p, grid, curve)
    tl.store(survey.windows + 4 * index, top_k_first)
    tl.store(survey.windows + 4 * index + 1, top_k_last)
    tl.store(survey.windows + 4 * index + 2, top_p_first)
    tl.store(survey.windows + 4 * index + 3, top_p_last)
