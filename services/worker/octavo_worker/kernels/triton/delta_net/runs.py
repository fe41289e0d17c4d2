"""A step's runs, and the chunks that they are cut into.

A run's chunks begin with that of the last token in its state. In the step's scratch, the first of them is number
`first_token // CHUNK + 2 * index`. That leaves room for a part of a chunk at each end of a run, and needs no table.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from octavo_worker.kernels.interface import Run

CHUNK = tl.constexpr(16)  # tokens

_RUN_COLUMNS = tl.constexpr(len(Run._fields))
_FIRST_TOKEN, _SOURCE, _REPEATS, _FIRST_STOP, _END_STOP = map(tl.constexpr, range(len(Run._fields)))


class Runs(NamedTuple):
    table: tl.tensor  # [most requests, the fields of Run] int32
    stops: tl.tensor  # [stops, 2] int32: a token of the batch, and the row to write the state before it to
    positions: tl.tensor  # of the batch's tokens


class PlacedRun(NamedTuple):
    """A `Run`, with its place in its request and in the scratch."""

    source: tl.tensor
    first_stop: tl.tensor
    end_stop: tl.tensor
    start: tl.tensor  # the position of its first token
    end: tl.tensor  # the position after its last token
    first_chunk: tl.tensor  # counted from the request's beginning
    to_token: tl.tensor  # added to a position, gives the token in the batch
    to_scratch: tl.tensor  # added to a chunk of the request, gives the chunk in the scratch


def scratch_chunks(tokens: int, num_runs: int) -> int:
    return tokens // int(CHUNK.value) + 2 * num_runs


@triton.jit
def _first_in_scratch(first_token: tl.tensor, index: tl.tensor) -> tl.tensor:
    return first_token // CHUNK + 2 * index


@triton.jit
def find_run(
    runs: Runs, wanted: tl.tensor, num_runs: tl.tensor, RUN_BLOCK: tl.constexpr, BY_CHUNK: tl.constexpr
) -> tl.tensor:
    """The index of the last run that starts at or before a token, or a chunk of the scratch."""
    indices = tl.arange(0, RUN_BLOCK)
    fields = runs.table + indices * _RUN_COLUMNS
    is_used = tl.load(fields + _END_STOP, indices < num_runs, 0) > 0
    firsts = tl.load(fields + _FIRST_TOKEN, indices < num_runs, 0)
    if BY_CHUNK:
        firsts = _first_in_scratch(firsts, indices)
    return tl.max(tl.where(is_used & (firsts <= wanted), indices, 0))


@triton.jit
def read_run(runs: Runs, index: tl.tensor) -> PlacedRun:
    fields = runs.table + index * _RUN_COLUMNS
    first_token = tl.load(fields + _FIRST_TOKEN)
    first_stop = tl.load(fields + _FIRST_STOP)
    end_stop = tl.load(fields + _END_STOP)
    start = tl.load(runs.positions + first_token)
    to_token = first_token - start
    end = tl.load(runs.stops + 2 * end_stop - 2, end_stop > first_stop, 0) - to_token
    last_in_state = start + tl.load(fields + _REPEATS) - 1
    first_chunk = tl.maximum(last_in_state, 0) // CHUNK
    return PlacedRun(
        source=tl.load(fields + _SOURCE),
        first_stop=first_stop,
        end_stop=end_stop,
        start=start,
        end=end,
        first_chunk=first_chunk,
        to_token=to_token,
        to_scratch=_first_in_scratch(first_token, index) - first_chunk,
    )


@triton.jit
def last_position(runs: Runs, run: PlacedRun, stop: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """Of the token before a stop."""
    return tl.load(runs.stops + 2 * stop, exists, 0) - run.to_token - 1


@triton.jit
def target_row(runs: Runs, stop: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """The row of the page tables that a stop writes the state to, or -1."""
    return tl.load(runs.stops + 2 * stop + 1, exists, -1)
