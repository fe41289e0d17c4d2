"""A row's log-sum-exp and a token's rank in it, from a summary of each slice."""

from typing import NamedTuple

import triton.language as tl

from octavo_worker.kernels.triton import launch
from octavo_worker.kernels.triton.sampling.rows import BANNED, SLICE, slices_of


class Summaries(NamedTuple):
    """Each is [rows, slices]."""

    peaks: tl.tensor
    masses: tl.tensor
    counts: tl.tensor  # the logits that reach the token's


@launch.kernel()
def rank_slices(
    slices: Summaries, order_keys: tl.tensor, logits: tl.tensor, tokens: tl.tensor, VOCAB: tl.constexpr
) -> None:
    """Also gives each token a distinct key, by logit and then lower id, so that torch.topk meets no ties."""
    launch.begin_short()
    index = tl.program_id(1).to(tl.int64)
    ours = index * tl.num_programs(0) + tl.program_id(0)
    row = logits + index * VOCAB
    columns = tl.program_id(0) * SLICE + tl.arange(0, SLICE)
    inside = columns < VOCAB
    values = tl.load(row + columns, inside, BANNED).to(tl.float32)
    chosen = tl.load(row + tl.load(tokens + index)).to(tl.float32)
    peak = tl.max(values)
    tl.store(slices.peaks + ours, peak)
    tl.store(slices.masses + ours, tl.sum(tl.exp(values - tl.where(peak > BANNED, peak, 0.0))))
    tl.store(slices.counts + ours, tl.sum((inside & (values >= chosen)).to(tl.int32)))
    # With a negative float's other bits flipped, floats order as their bits do as integers.
    bits = values.to(tl.int32, bitcast=True)
    ordered = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(tl.int64)
    tl.store(order_keys + index * VOCAB + columns, (ordered << 32) + (VOCAB - columns), inside)


@launch.kernel()
def normalize_and_rank(normalizers: tl.tensor, ranks: tl.tensor, slices: Summaries, VOCAB: tl.constexpr) -> None:
    launch.begin_short()
    index = tl.program_id(0).to(tl.int64)
    parts, inside = slices_of(index, VOCAB)
    slice_peaks = tl.load(slices.peaks + parts, inside, BANNED)
    peak = tl.max(slice_peaks)
    total = tl.sum(tl.load(slices.masses + parts, inside, 0.0) * tl.exp(slice_peaks - peak))
    tl.store(normalizers + index, peak + tl.log(total))
    tl.store(ranks + index, tl.sum(tl.load(slices.counts + parts, inside, 0)))
