"""What a step tells the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from octavo_worker.kernels.interface import Batch, Tiles
from octavo_worker.kernels.transfers import upload
from octavo_worker.step.rows import AnyRow, StepPlan

# The buffer's lines. These have an entry for each token:
_ROWS = 0
_POSITIONS = 1
_NEXT_POSITIONS = 2
_SAMPLE_INDICES = 3
# These have one for each token that is sampled from:
_SAMPLED_ROWS = 4
_SAMPLED_POSITIONS = 5
# Then each of attention's tile sizes has two lines: where its tiles start, and their sizes.
_FIRST_TILE_LINE = 6


class StepInputs:
    """All that a step tells the device, in one buffer that never moves, so that a recording can read it.

    The buffer is padding after the step's entries, since a recording may run on more tokens than the step has.
    """

    def __init__(self, history: Tensor, pages: Sequence[Tensor], max_tokens: int, tile_sizes: set[int]) -> None:
        self.max_tokens = max_tokens
        self._history = history
        self._pages = pages
        self._tile_lines = {size: _FIRST_TILE_LINE + 2 * index for index, size in enumerate(sorted(tile_sizes))}
        self._padding = np.zeros((_FIRST_TILE_LINE + 2 * len(tile_sizes), 1), np.int32)
        self._padding[[_POSITIONS, _SAMPLE_INDICES, _NEXT_POSITIONS, _SAMPLED_POSITIONS]] = -1
        self._staged = np.repeat(self._padding, max_tokens, axis=1)
        self._buffer = torch.tensor(self._staged, device=history.device)

    def stage(self, plan: StepPlan[AnyRow]) -> None:
        lines: list[list[int]] = [[] for _ in self._staged]
        for row, start, count in zip(plan.rows, plan.starts, plan.counts, strict=True):
            first_token = len(lines[_ROWS])
            for tile_size, line in self._tile_lines.items():
                for offset in range(0, count, tile_size):
                    lines[line].append(first_token + offset)
                    lines[line + 1].append(min(count - offset, tile_size))
            lines[_ROWS] += [row.index] * count
            lines[_POSITIONS] += range(start, start + count)
            lines[_SAMPLE_INDICES] += [-1] * count
            if start + count == row.length:
                for back in range(-1 - row.num_tentative, 0):  # after its last sure token, and each tentative one
                    lines[_SAMPLE_INDICES][back] = len(lines[_SAMPLED_ROWS])
                    lines[_SAMPLED_ROWS].append(row.index)
                    lines[_SAMPLED_POSITIONS].append(row.length + back)
        self._staged[:] = self._padding
        for target, entries in zip(self._staged, lines, strict=True):
            target[: len(entries)] = entries
        self._staged[_NEXT_POSITIONS, : plan.num_tokens] = self._staged[_POSITIONS, : plan.num_tokens] + 1
        upload(self._buffer, self._staged)

    def positions(self, plan: StepPlan[AnyRow]) -> list[tuple[Tensor, Tensor]]:
        """Views of all the positions that were staged for it, each after their rows."""
        tokens = self._buffer[:, : plan.num_tokens]
        samples = self._buffer[:, : len(plan.sampled)]
        return [
            (tokens[_ROWS], tokens[_POSITIONS : _NEXT_POSITIONS + 1]),
            (samples[_SAMPLED_ROWS], samples[_SAMPLED_POSITIONS]),
        ]

    def tokens(self, count: int) -> Batch:
        """The first `count` tokens, for the model."""
        lines = self._buffer[:, :count]
        tiles = {size: Tiles(starts=lines[line], sizes=lines[line + 1]) for size, line in self._tile_lines.items()}
        return self._batch(lines[_ROWS], lines[_POSITIONS], tiles)

    def sample_indices(self, count: int) -> Tensor:
        """Each token's place among those that are sampled from, or -1."""
        return self._buffer[_SAMPLE_INDICES, :count]

    def sampled_tokens(self, count: int) -> Batch:
        """The first `count` tokens that are sampled from. No attention runs on them, so they have no tiles."""
        return self._batch(self._buffer[_SAMPLED_ROWS, :count], self._buffer[_SAMPLED_POSITIONS, :count], tiles={})

    def next_tokens(self, count: int) -> Batch:
        """The token after each of the first `count`, which the history has once the step has sampled."""
        return self._batch(self._buffer[_ROWS, :count], self._buffer[_NEXT_POSITIONS, :count], tiles={})

    def _batch(self, rows: Tensor, positions: Tensor, tiles: dict[int, Tiles]) -> Batch:
        return Batch(rows=rows, positions=positions, history=self._history, pages=self._pages, tiles=tiles)
