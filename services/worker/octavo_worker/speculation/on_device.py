"""What speculators share whose drafts are sampled on the device, straight into the requests' histories."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TypeVar

import numpy as np
import torch

from octavo_worker.kernels.transfers import upload
from octavo_worker.parallel import collectives
from octavo_worker.speculation.interface import DraftContext, DraftRow, Opening, Speculator
from octavo_worker.step.inputs import StepInputs
from octavo_worker.step.rows import Progress, StepPlan, plan_step

_USUAL_CHANCE = 0.7
_PRIOR_WEIGHT = 3  # as if so many tokens had been checked before
_MEMORY = 0.97  # the weight that the past keeps in a rate of acceptance, with each draft
_IDLE_MEMORY = 0.997  # and with each step that has none, so that a pause ends by itself


class Acceptance:
    """The chance that a draft token is accepted if those before it are. A request's begins as that of all requests."""

    def __init__(self, of_all: "Acceptance | None" = None) -> None:
        self._of_all = of_all
        self._accepted = 0.0
        self._checked = 0.0

    def add(self, accepted: int, drafted: int) -> None:
        memory = _MEMORY if drafted else _IDLE_MEMORY
        self._accepted = memory * self._accepted + accepted
        self._checked = memory * self._checked + min(accepted + 1, drafted)
        if self._of_all:
            self._of_all.add(accepted, drafted)

    @property
    def chance(self) -> float:
        prior = self._of_all.chance if self._of_all else _USUAL_CHANCE
        return (self._accepted + _PRIOR_WEIGHT * prior) / (self._checked + _PRIOR_WEIGHT)


@dataclass(eq=False, kw_only=True)
class DeviceRow(Progress, DraftRow):
    """A request as the drafting model sees it."""

    acceptance: Acceptance
    known: int = 0  # tokens in the history before its latest draft

    def add(self, tokens: Sequence[int], drafted: int) -> None:
        accepted = min(max(len(tokens) - 1, 0), drafted)
        self.computed -= drafted - accepted
        self.acceptance.add(accepted=accepted, drafted=drafted)


AnyDeviceRow = TypeVar("AnyDeviceRow", bound=DeviceRow)


class DeviceSpeculator(Speculator[AnyDeviceRow]):
    def __init__(self, context: DraftContext, inputs: StepInputs, pass_cost: float) -> None:
        self.pass_cost = pass_cost
        self._kernels = context.step.kernels
        self._history = context.step.rows.history
        self._sampler = context.sampler
        self._verifier = context.verifier
        self._inputs = inputs
        self._acceptance = Acceptance()

    def chances(self, row: AnyDeviceRow, opening: Opening) -> list[float]:
        return list(accumulate([row.acceptance.chance] * opening.limit, operator.mul))

    def _stage(self, work: Mapping[AnyDeviceRow, int]) -> StepPlan[AnyDeviceRow]:
        plan = plan_step(work)
        self._inputs.stage(plan)
        self._verifier.correct_inputs(self._inputs, plan)
        return plan

    def _share(self, lengths: Mapping[AnyDeviceRow, int]) -> list[int]:
        """Ranks must agree on the drafts, even on different kinds of CPU, so all take the first rank's."""
        places = [(each.index, each.known + depth) for each, length in lengths.items() for depth in range(length)]
        if places and torch.distributed.is_initialized():
            table = torch.empty(len(places), 2, dtype=torch.int32, device=self._kernels.device)
            indices, positions = upload(table, np.array(places)).T
            self._verifier.correct(indices, positions)
            tokens = self._history[indices, positions]
            collectives.from_first_rank(tokens)
            self._history[indices, positions] = tokens
        return list(lengths.values())
