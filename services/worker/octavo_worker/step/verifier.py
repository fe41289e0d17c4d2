"""Checking guesses on the device, so that the next step need not wait for the outcome.

Until the host has read a step, it counts all that step's guesses as right. The device takes the wrong ones off every
position that the host gives it meanwhile.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from octavo_worker.kernels.interface import Batch
from octavo_worker.kernels.transfers import upload


class Guessed(NamedTuple):
    """A row with guesses in a step."""

    row_index: int
    first_sample: int  # which has the true token for its first guess
    num_guesses: int


class Verifier:
    def __init__(self, history: Tensor) -> None:
        self._history = history
        self.wrong = torch.zeros(len(history), dtype=torch.int32, device=history.device)  # by row, in the last step
        self.is_ahead = False  # of the host, which has yet to take those back

    def correct(self, rows: Tensor, positions: Tensor) -> None:
        """From the host's positions to the true ones, in place."""
        if self.is_ahead:
            positions -= self.wrong.index_select(0, rows)

    def forget(self, row_index: int) -> None:
        self.wrong[row_index].zero_()

    def guesses(self, sampled: Batch) -> Tensor:
        """What follows each of these tokens, before the sampler writes over it."""
        return self._history[sampled.rows, sampled.positions + 1]

    def check(self, guessed: Sequence[Guessed], are_right: Tensor) -> None:
        """`are_right` is by sample. A guess after a wrong one is wrong too."""
        table = torch.empty(len(guessed), len(Guessed._fields), dtype=torch.int64, device=self.wrong.device)
        rows, firsts, counts = upload(table, np.array(guessed)).T
        depths = torch.arange(max(each.num_guesses for each in guessed), device=table.device)
        samples = (firsts[:, None] + depths).clamp(max=len(are_right) - 1)
        accepted = (are_right[samples] & (depths < counts[:, None])).cumprod(dim=1).sum(dim=1)
        self.wrong.zero_().index_copy_(0, rows, (counts - accepted).int())
