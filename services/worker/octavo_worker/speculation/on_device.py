"""What speculators share whose drafts are sampled on the device, straight into the requests' histories."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch

from octavo_worker.kernels.transfers import upload
from octavo_worker.parallel import collectives
from octavo_worker.speculation.interface import DraftContext, Drafter, Speculator
from octavo_worker.step.inputs import StepInputs
from octavo_worker.step.rows import Progress, StepPlan, plan_step

# What one more token adds to a small step of the model, as a share of it.
_CHECKING_COST = {"cpu": 0.08, "cuda": 0.02}
_MEMORY = 0.97  # the weight that the past keeps in a rate of acceptance, with each step
# As if these had been seen before. With no drafts the estimate returns to them, so a pause ends by itself.
_PRIOR_ACCEPTED = 2.1
_PRIOR_CHECKED = 3.0


class Acceptance:
    """The chance that a draft token is accepted if those before it are. It reads no clock, so all ranks agree."""

    def __init__(self) -> None:
        self._accepted = 0.0
        self._checked = 0.0

    def add(self, accepted: int, drafted: int) -> None:
        self._accepted = _MEMORY * self._accepted + accepted
        self._checked = _MEMORY * self._checked + min(accepted + 1, drafted)

    def best_length(self, longest: int, token_cost: float) -> int:
        """For the most tokens in a given time. A draft token's cost is a share of a step that has none."""
        chance = (self._accepted + _PRIOR_ACCEPTED) / (self._checked + _PRIOR_CHECKED)

        def speed(length: int) -> float:
            return sum(chance**count for count in range(length + 1)) / (1 + length * token_cost)

        return max(range(max(longest, 0) + 1), key=speed)


def token_cost(relative_size: float, num_requests: int, device: torch.device) -> float:
    """One pass of the drafting model serves all requests, and each one's draft token must be checked."""
    return relative_size + num_requests * _CHECKING_COST[device.type]


@dataclass(eq=False, kw_only=True)
class DeviceDrafter(Progress, Drafter):
    """A request as the drafting model sees it."""

    known: int = 0  # tokens in the history before its latest draft
    acceptance: Acceptance = field(default_factory=Acceptance)

    def add(self, tokens: Sequence[int], drafted: int) -> None:
        accepted = len(tokens) - 1
        self.computed -= drafted - accepted
        self.acceptance.add(accepted=accepted, drafted=drafted)


AnyDrafter = TypeVar("AnyDrafter", bound=DeviceDrafter)


class DeviceSpeculator(Speculator[AnyDrafter]):
    def __init__(self, context: DraftContext, inputs: StepInputs, relative_size: float) -> None:
        """`relative_size` is the cost of the drafting model's pass, as a share of the target's."""
        self._kernels = context.step.kernels
        self._history = context.step.rows.history
        self._sampler = context.sampler
        self._verifier = context.verifier
        self._longest = context.config.num_speculative_tokens
        self._inputs = inputs
        self._relative_size = relative_size

    def _best_length(self, drafter: AnyDrafter, limit: int, num_requests: int) -> int:
        cost = token_cost(self._relative_size, num_requests, self._kernels.device)
        return drafter.acceptance.best_length(min(self._longest, limit), cost)

    def _stage(self, work: Mapping[AnyDrafter, int]) -> StepPlan[AnyDrafter]:
        plan = plan_step(work)
        self._inputs.stage(plan)
        self._verifier.correct_inputs(self._inputs, plan)
        return plan

    def _share(self, lengths: Mapping[AnyDrafter, int]) -> list[int]:
        """Ranks must agree on the drafts, even on different kinds of CPU, so all take the first rank's."""
        places = [(each.index, each.known + depth) for each, length in lengths.items() for depth in range(length)]
        if places and torch.distributed.is_initialized():
            table = torch.empty(len(places), 2, dtype=torch.int32, device=self._kernels.device)
            rows, positions = upload(table, np.array(places)).T
            self._verifier.correct(rows, positions)
            tokens = self._history[rows, positions]
            collectives.from_first_rank(tokens)
            self._history[rows, positions] = tokens
        return list(lengths.values())
