"""A step's runs, and the chunks that they are cut into.

A run is its accepted draft tokens, which are in the log, and then its tokens in the batch. The step's runs lie end to
end, each with a place for every token that it has in either. The places of rejected tokens stay empty, at its end.

A run's chunks begin with that of the last token in its state. In the step's scratch, the first of them is number
`first_place // CHUNK + 2 * index`. That leaves room for a part of a chunk at each end of a run, and needs no table.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from octavo_worker.kernels.interface import Run

CHUNK = tl.constexpr(16)  # tokens

_RUN_COLUMNS = tl.constexpr(len(Run._fields))
_FIRST_TOKEN, _SOURCE, _REPEATS, _FIRST_STOP, _END_STOP = map(tl.constexpr, range(5))
_FIRST_LOGGED, _NUM_LOGGED, _FIRST_DRAFTED, _NUM_DRAFTED = map(tl.constexpr, range(5, len(Run._fields)))


class Runs(NamedTuple):
    table: tl.tensor  # [most requests, the fields of Run] int32
    stops: tl.tensor  # [stops, 2] int32: a token of the batch, and the row to write the state before it to
    positions: tl.tensor  # of the batch's tokens
    slots: tl.tensor  # of the log, for the runs' draft tokens
    slot_positions: tl.tensor


class PlacedRun(NamedTuple):
    """A `Run`, with its place in its request and in the scratch."""

    source: tl.tensor
    first_stop: tl.tensor
    end_stop: tl.tensor
    start: tl.tensor  # the position of its first token
    batch_start: tl.tensor  # the position of its first token in the batch
    draft_start: tl.tensor  # the position of the first token that it writes to the log
    end: tl.tensor  # the position after its last token
    first_chunk: tl.tensor  # counted from the request's beginning
    to_token: tl.tensor  # added to a position, gives the token in the batch
    to_place: tl.tensor  # added to a position, gives its place in the step
    to_logged: tl.tensor  # added to a position before `batch_start`, gives an index into `slots`
    to_drafted: tl.tensor  # added to a position from `draft_start` on, gives an index into `slots`
    to_scratch: tl.tensor  # added to a chunk of the request, gives the chunk in the scratch


def scratch_chunks(places: int, num_runs: int) -> int:
    return places // int(CHUNK.value) + 2 * num_runs


@triton.jit
def _first_in_scratch(first_place: tl.tensor, index: tl.tensor) -> tl.tensor:
    return first_place // CHUNK + 2 * index


@triton.jit
def find_run(
    runs: Runs, wanted: tl.tensor, num_runs: tl.tensor, RUN_BLOCK: tl.constexpr, BY_CHUNK: tl.constexpr
) -> tl.tensor:
    """The index of the last run that starts at or before a place, or a chunk of the scratch."""
    indices = tl.arange(0, RUN_BLOCK)
    fields = runs.table + indices * _RUN_COLUMNS
    is_used = tl.load(fields + _END_STOP, indices < num_runs, 0) > 0
    firsts = tl.load(fields + _FIRST_TOKEN, indices < num_runs, 0)
    firsts += tl.load(fields + _FIRST_LOGGED, indices < num_runs, 0)
    if BY_CHUNK:
        firsts = _first_in_scratch(firsts, indices)
    return tl.max(tl.where(is_used & (firsts <= wanted), indices, 0))


@triton.jit
def read_run(runs: Runs, index: tl.tensor) -> PlacedRun:
    fields = runs.table + index * _RUN_COLUMNS
    first_token = tl.load(fields + _FIRST_TOKEN)
    first_stop = tl.load(fields + _FIRST_STOP)
    end_stop = tl.load(fields + _END_STOP)
    first_logged = tl.load(fields + _FIRST_LOGGED)
    has_logged = tl.load(fields + _NUM_LOGGED) > 0
    batch_start = tl.load(runs.positions + first_token)
    log_start = tl.load(runs.slot_positions + tl.load(runs.slots + first_logged, has_logged, 0), has_logged, 0)
    start = tl.where(has_logged, tl.minimum(log_start, batch_start), batch_start)
    to_token = first_token - batch_start
    end = tl.load(runs.stops + 2 * end_stop - 2, end_stop > first_stop, 0) - to_token
    draft_start = end - tl.load(fields + _NUM_DRAFTED)
    first_place = first_token + first_logged
    last_in_state = start + tl.load(fields + _REPEATS) - 1
    first_chunk = tl.maximum(last_in_state, 0) // CHUNK
    return PlacedRun(
        source=tl.load(fields + _SOURCE),
        first_stop=first_stop,
        end_stop=end_stop,
        start=start,
        batch_start=batch_start,
        draft_start=draft_start,
        end=end,
        first_chunk=first_chunk,
        to_token=to_token,
        to_place=first_place - start,
        to_logged=first_logged - start,
        to_drafted=tl.load(fields + _FIRST_DRAFTED) - draft_start,
        to_scratch=_first_in_scratch(first_place, index) - first_chunk,
    )


@triton.jit
def last_position(runs: Runs, run: PlacedRun, stop: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """Of the token before a stop."""
    return tl.load(runs.stops + 2 * stop, exists, 0) - run.to_token - 1


@triton.jit
def target_row(runs: Runs, stop: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """The row of the page tables that a stop writes the state to, or -1."""
    return tl.load(runs.stops + 2 * stop + 1, exists, -1)
