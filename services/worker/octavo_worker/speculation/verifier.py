"""Checking drafts on the device, so that the next step need not wait for the outcome.

Until the host has read a step, it counts all that step's draft tokens as accepted. The device takes the rejected ones
off every position that the host gives it meanwhile.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from octavo_worker.kernels.transfers import upload
from octavo_worker.step.inputs import StepInputs
from octavo_worker.step.rows import AnyRow, StepPlan


class Draft(NamedTuple):
    """One row's in a step."""

    row_index: int
    first_sample: int  # which has the true token for its first draft token
    length: int
    num_checked: int  # of its tokens; the rest count as rejected, since a grammar has no masks for them


class Verifier:
    def __init__(self, num_rows: int, device: torch.device) -> None:
        self.num_rejected = torch.zeros(num_rows, dtype=torch.int32, device=device)  # by row, in the last step
        self.is_ahead = False  # of the host, which has yet to take those back

    def correct(self, rows: Tensor, positions: Tensor) -> None:
        """From the host's positions to the true ones, in place."""
        if self.is_ahead:
            positions -= self.num_rejected.index_select(0, rows)

    def correct_inputs(self, inputs: StepInputs, plan: StepPlan[AnyRow]) -> None:
        for rows, positions in inputs.positions(plan) if self.is_ahead else ():
            self.correct(rows, positions)

    def check(self, drafts: Sequence[Draft], matches: Tensor) -> None:
        """`matches` is by sample. A draft token after a rejected one is rejected too."""
        table = torch.empty(len(drafts), len(Draft._fields), dtype=torch.int64, device=matches.device)
        rows, firsts, lengths, checked = upload(table, np.array(drafts)).T
        depths = torch.arange(max(draft.length for draft in drafts), device=table.device)
        samples = (firsts[:, None] + depths).clamp(max=len(matches) - 1)
        accepted = (matches[samples] & (depths < checked[:, None])).cumprod(dim=1).sum(dim=1)
        self.num_rejected.zero_().index_copy_(0, rows, (lengths - accepted).int())
