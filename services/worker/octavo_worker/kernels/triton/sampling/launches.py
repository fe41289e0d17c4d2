"""Launches sampling and logprobs. A row is cut into slices, with a program for each, and is never sorted.

Sampling reads the vocabulary twice, and once for a greedy row:

1. `prepare_rows` writes the few values that biases, stop tokens and penalties change.
2. `scan_slices` reads the row, for its peak and a histogram.
3. `find_windows` finds the few bins in which top-k and top-p may cut.
4. `tally_slices` reads the row again. It lists the values in those bins, and sums the others.
5. `draw_tokens` finds the cuts in that list, and draws.
6. `write_processed` reads the row once more, and only for processed logprobs.

Steps 3 and 5 have launches of their own, since their registers would leave room for only one slice on a multiprocessor.

One program searches the list, which is about 1% of a flat row. It is long only if a large share of the row lies in a
bin where a cut falls, as when all logits are equal. The draw is then as exact, but slower.

The first kernel zeroes all that the others count in, so no scratch outlives a call.
"""

from functools import partial

import torch
from torch import Tensor

from octavo_worker.kernels.interface import Batch, TokenLogprobs
from octavo_worker.kernels.sampling_tables import SamplingTables
from octavo_worker.kernels.triton.launch import cdiv, constant
from octavo_worker.kernels.triton.sampling.draw import Tallies, draw_tokens, tally_slices, write_processed
from octavo_worker.kernels.triton.sampling.ranks import Summaries, normalize_and_rank, rank_slices
from octavo_worker.kernels.triton.sampling.rows import SLICE, Edits, Inputs
from octavo_worker.kernels.triton.sampling.scan import BINS, Survey, find_windows, prepare_rows, scan_slices

_WARPS = 8


def sample(logits: Tensor, batch: Batch, tables: SamplingTables) -> Tensor:
    rows, vocab = logits.shape
    slices = cdiv(vocab, SLICE.value)
    floats = partial(logits.new_empty, dtype=torch.float32)
    integers = partial(logits.new_empty, dtype=torch.int32)
    masses = partial(logits.new_empty, dtype=torch.int64)
    out = integers(rows, 2)
    inputs = Inputs(
        logits=logits,
        logits_stride=logits.stride(0),
        rows=batch.rows,
        positions=batch.positions,
        history=batch.history,
        history_stride=batch.history.stride(0),
        floats=tables.floats,
        integers=tables.integers,
        masks=tables.masks,
        guide_rows=tables.guide_rows,
        has_edits=integers(rows),
        edited_bits=integers(rows, tables.masks.shape[1]),
        edited_values=floats(rows, vocab),
    )
    survey = Survey(
        num_candidates=integers(rows),
        grids=floats(rows, 2),
        histograms=integers(rows, BINS.value),
        slice_peaks=floats(rows, slices),
        slice_best=integers(rows, slices),
        slice_faults=integers(rows, slices),
        slice_overflows=floats(rows, slices),
        peaks=floats(rows),
        windows=integers(rows, 4),
    )
    tallies = Tallies(
        candidates=floats(rows, vocab),
        starts=integers(rows, slices),
        sizes=integers(rows, slices),
        masses_above=masses(rows, slices),
        masses_between=masses(rows, slices),
        counts_outside=integers(rows, slices),
        floors=floats(rows),
    )
    widths = constant(tables.bias_tokens.shape[1]), constant(tables.stop_tokens.shape[1])
    edits = Edits(tables.bias_tokens, tables.bias_values, tables.stop_tokens, *widths)
    token_counts = tallies.candidates.view(torch.int32)  # done with before the candidates are listed
    shared = {"inputs": inputs, "survey": survey, "VOCAB": vocab, "num_warps": _WARPS}
    prepare_rows[(rows,)](token_counts=token_counts, edits=edits, **shared)
    scan_slices[slices, rows](**shared)
    find_windows[(rows,)](out=out, **shared)
    tally_slices[slices, rows](tallies=tallies, **shared)
    draw_tokens[(rows,)](out=out, tallies=tallies, **shared)
    if tables.processed is not None:
        write_processed[slices, rows](out=tables.processed, tallies=tallies, **shared)
    return out


def logprobs(logits: Tensor, tokens: Tensor, count: int) -> TokenLogprobs:
    rows, vocab = logits.shape
    slices = cdiv(vocab, SLICE.value)
    by_slice = partial(logits.new_empty, rows, slices, dtype=torch.float32)
    summaries = Summaries(peaks=by_slice(), masses=by_slice(), counts=by_slice(dtype=torch.int32))
    order_keys = logits.new_empty(rows, vocab, dtype=torch.int64)
    rank_slices[slices, rows](
        slices=summaries, order_keys=order_keys, logits=logits, tokens=tokens, VOCAB=vocab, num_warps=_WARPS
    )
    normalizers = logits.new_empty(rows, 1, dtype=torch.float32)
    ranks = logits.new_empty(rows, dtype=torch.int32)
    normalize_and_rank[(rows,)](normalizers=normalizers, ranks=ranks, slices=summaries, VOCAB=vocab, num_warps=1)
    top_tokens = order_keys.topk(count).indices
    wanted = torch.cat([tokens[:, None].long(), top_tokens], dim=1)
    found = logits.gather(1, wanted).float() - normalizers
    return TokenLogprobs(logprobs=found[:, 0], ranks=ranks, top_tokens=top_tokens, top_logprobs=found[:, 1:])
