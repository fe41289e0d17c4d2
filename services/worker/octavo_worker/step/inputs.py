"""What a step tells the device."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from octavo_worker.kernels.interface import Batch, Tiles
from octavo_worker.kernels.recurrence import StateRuns
from octavo_worker.kernels.transfers import upload
from octavo_worker.step.verifier import Verifier

# The buffer's lines. These have an entry for each token:
_ROWS = 0
_POSITIONS = 1
_NEXT_POSITIONS = 2
_SLOTS = 3
# These have one for each token that is sampled from:
_SAMPLED_ROWS = 4
_SAMPLED_POSITIONS = 5
# Then each of attention's tile sizes has two lines: where its tiles start, and their sizes.
_FIRST_TILE_LINE = 6


class Tables(NamedTuple):
    """What the device holds of each row. The first two are as in Batch."""

    history: Tensor
    pages: Sequence[Tensor]
    verifier: Verifier


class Progress(Protocol):
    """How far a model is with a request, as in Row."""

    index: int
    computed: int
    length: int
    num_guesses: int


AnyRow = TypeVar("AnyRow", bound=Progress)


class StepInputs:
    """All that a step tells the device, in one buffer that never moves, so that a recording can read it.

    The buffer is padding after the step's entries, since a recording may run on more tokens than the step has.
    """

    def __init__(
        self, tables: Tables, max_tokens: int, tile_sizes: set[int], states: StateRuns | None, device: torch.device
    ) -> None:
        self.max_tokens = max_tokens
        self._states = states
        self.tables = tables
        self._tile_lines = {size: _FIRST_TILE_LINE + 2 * index for index, size in enumerate(sorted(tile_sizes))}
        self._padding = np.zeros((_FIRST_TILE_LINE + 2 * len(tile_sizes), 1), np.int32)
        self._padding[[_POSITIONS, _SLOTS, _NEXT_POSITIONS, _SAMPLED_POSITIONS]] = -1
        self._staged = np.repeat(self._padding, max_tokens, axis=1)
        self._buffer = torch.tensor(self._staged, device=device)

    def stage(self, work: Iterable[tuple[AnyRow, int]]) -> tuple[int, list[AnyRow]]:
        """Describe `count` more tokens of each row and advance it. Returns the total, and the rows that sample."""
        lines: list[list[int]] = [[] for _ in self._staged]
        sampled: list[AnyRow] = []
        for row, count in work:
            first_token = len(lines[_ROWS])
            for tile_size, line in self._tile_lines.items():
                for offset in range(0, count, tile_size):
                    lines[line].append(first_token + offset)
                    lines[line + 1].append(min(count - offset, tile_size))
            lines[_ROWS] += [row.index] * count
            lines[_POSITIONS] += range(row.computed, row.computed + count)
            lines[_SLOTS] += [-1] * count
            row.computed += count
            if row.computed == row.length:
                for back in range(-1 - row.num_guesses, 0):  # after its last sure token, and after each guess
                    lines[_SLOTS][back] = len(sampled)
                    lines[_SAMPLED_ROWS].append(row.index)
                    lines[_SAMPLED_POSITIONS].append(row.length + back)
                    sampled.append(row)
                row.length += 1
        self._staged[:] = self._padding
        for target, entries in zip(self._staged, lines, strict=True):
            target[: len(entries)] = entries
        num_tokens = len(lines[_ROWS])
        self._staged[_NEXT_POSITIONS, :num_tokens] = self._staged[_POSITIONS, :num_tokens] + 1
        upload(self._buffer, self._staged)
        self._correct_positions(num_tokens=num_tokens, num_sampled=len(sampled))
        return num_tokens, sampled

    def _correct_positions(self, num_tokens: int, num_sampled: int) -> None:
        verifier = self.tables.verifier
        if verifier.is_ahead:
            tokens = self._buffer[:, :num_tokens]
            sampled = self._buffer[:, :num_sampled]
            verifier.correct(rows=tokens[_ROWS], positions=tokens[_POSITIONS : _NEXT_POSITIONS + 1])
            verifier.correct(rows=sampled[_SAMPLED_ROWS], positions=sampled[_SAMPLED_POSITIONS])

    def tokens(self, count: int) -> Batch:
        """The first `count` tokens, for the model."""
        lines = self._buffer[:, :count]
        return Batch(
            rows=lines[_ROWS],
            positions=lines[_POSITIONS],
            history=self.tables.history,
            pages=self.tables.pages,
            tiles={size: Tiles(starts=lines[line], sizes=lines[line + 1]) for size, line in self._tile_lines.items()},
            states=self._states,
        )

    def slots(self, count: int) -> Tensor:
        """Each token's place among those that are sampled from, or -1."""
        return self._buffer[_SLOTS, :count]

    def sampled_tokens(self, count: int) -> Batch:
        """The first `count` tokens that are sampled from. No attention runs on them, so they have no tiles."""
        return self._without_tiles(rows=_SAMPLED_ROWS, positions=_SAMPLED_POSITIONS, count=count)

    def next_tokens(self, count: int) -> Batch:
        """The token after each of the first `count`, which the history has once the step has sampled."""
        return self._without_tiles(rows=_ROWS, positions=_NEXT_POSITIONS, count=count)

    def _without_tiles(self, rows: int, positions: int, count: int) -> Batch:
        return Batch(
            rows=self._buffer[rows, :count],
            positions=self._buffer[positions, :count],
            history=self.tables.history,
            pages=self.tables.pages,
            tiles={},
        )
