"""What speculators share whose guesses are sampled on the device, straight into the requests' histories."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch

from octavo_worker.kernels.transfers import upload
from octavo_worker.parallel import collectives
from octavo_worker.speculation.pacing import Acceptance
from octavo_worker.step.inputs import Tables

# What one more token adds to a small step of the model, as a share of it.
_CHECKING_COST = {"cpu": 0.08, "cuda": 0.02}


@dataclass(eq=False, kw_only=True)
class DeviceDrafter:
    """A request as the guessing model sees it."""

    index: int
    known: int = 0  # tokens in the history before its latest guesses
    computed: int = 0
    length: int = 0
    acceptance: Acceptance = field(default_factory=Acceptance)
    num_guesses: int = 0  # it checks none

    def add(self, tokens: Sequence[int], drafted: int) -> None:
        accepted = len(tokens) - 1
        self.computed -= drafted - accepted
        self.acceptance.add(accepted=accepted, drafted=drafted)

    def release(self) -> None:
        pass


AnyDrafter = TypeVar("AnyDrafter", bound=DeviceDrafter)


def guess_cost(relative_size: float, num_requests: int, device: torch.device) -> float:
    """One pass of the guessing model serves all requests, and each one's guess must be checked."""
    return relative_size + num_requests * _CHECKING_COST[device.type]


def share_guesses(tables: Tables, counts: Mapping[AnyDrafter, int]) -> None:
    """Ranks must agree, even on different kinds of CPU, so all take the first rank's."""
    places = [(drafter.index, drafter.known + depth) for drafter, count in counts.items() for depth in range(count)]
    if not places or not torch.distributed.is_initialized():
        return
    table = torch.empty(len(places), 2, dtype=torch.int32, device=tables.history.device)
    rows, positions = upload(table, np.array(places)).T
    tables.verifier.correct(rows=rows, positions=positions)
    guesses = tables.history[rows, positions]
    collectives.from_first_rank(guesses)
    tables.history[rows, positions] = guesses
