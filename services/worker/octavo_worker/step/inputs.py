from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from octavo_worker.kernels.interface import Batch
from octavo_worker.step.rows import RequestRows, Row
from octavo_worker.step.transfers import upload

# The buffer's lines, with an entry for each token, for each attention tile, and for each request that samples.
_ROWS, _POSITIONS, _SLOTS, _TILE_STARTS, _TILE_SIZES, _SAMPLED_ROWS, _SAMPLED_POSITIONS = range(7)
_PADDING = np.array([0, -1, -1, 0, 0, 0, -1], np.int32)[:, None]


class StepInputs:
    """All that a step tells the device, in one buffer that never moves. It is padding after the step's entries."""

    def __init__(self, tables: RequestRows, max_tokens: int, tile_tokens: int, device: torch.device) -> None:
        self._tables, self._tile_tokens = tables, tile_tokens
        self._staged = np.repeat(_PADDING, max_tokens, axis=1)
        self._buffer = torch.tensor(self._staged, device=device)

    def stage(self, work: Iterable[tuple[Row, int]]) -> tuple[int, list[Row]]:
        """Describe `count` more tokens of each row and advance it. Returns the total, and the rows that sample."""
        lines: list[list[int]] = [[] for _ in self._staged]
        sampled: list[Row] = []
        for row, count in work:
            for offset in range(0, count, self._tile_tokens):
                lines[_TILE_STARTS].append(len(lines[_ROWS]) + offset)
                lines[_TILE_SIZES].append(min(count - offset, self._tile_tokens))
            lines[_ROWS] += [row.index] * count
            lines[_POSITIONS] += range(row.computed, row.computed + count)
            lines[_SLOTS] += [-1] * count
            row.computed += count
            if row.computed == row.length:
                for back in range(-1 - len(row.draft), 0):  # after its last sure token, and after each guess
                    lines[_SLOTS][back] = len(sampled)
                    lines[_SAMPLED_ROWS].append(row.index)
                    lines[_SAMPLED_POSITIONS].append(row.length + back)
                    sampled.append(row)
                row.length += 1
        self._staged[:] = _PADDING
        for target, line in zip(self._staged, lines, strict=True):
            target[: len(line)] = line
        upload(self._buffer, self._staged)
        return len(lines[_ROWS]), sampled

    def tokens(self, count: int) -> Batch:
        return self._batch(_ROWS, _POSITIONS, count)

    def slots(self, count: int) -> Tensor:
        """Each token's place among those that sample, or -1."""
        return self._buffer[_SLOTS, :count]

    def sampled_tokens(self, count: int) -> Batch:
        return self._batch(_SAMPLED_ROWS, _SAMPLED_POSITIONS, count)

    def _batch(self, rows: int, positions: int, count: int) -> Batch:
        lines, tables = self._buffer[:, :count], self._tables
        return Batch(
            lines[rows], lines[positions], tables.history, tables.pages, lines[_TILE_STARTS], lines[_TILE_SIZES]
        )
