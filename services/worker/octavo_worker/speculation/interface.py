"""What each method of speculation implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor

from octavo_proto.steps import NewRequest
from octavo_runtime.model_files import ModelFiles
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.decoder import Cache, Model
from octavo_worker.models.base import ModelConfig
from octavo_worker.readouts.sampler import Sampler
from octavo_worker.settings import SpeculativeConfig, WorkerSettings
from octavo_worker.speculation.verifier import Verifier
from octavo_worker.step.runner import StepContext


class Target(NamedTuple):
    """The model that is served, while its checkpoint is still open."""

    name: str
    config: ModelConfig
    model: Model
    builder: LayerBuilder


class DraftContext(NamedTuple):
    """What a speculator shares with the runner."""

    step: StepContext
    config: SpeculativeConfig
    sampler: Sampler
    verifier: Verifier


class Opening(NamedTuple):
    """Where a request's draft goes. Its length may still count rejected tokens, which `Verifier` takes off."""

    length: int
    limit: int  # the most draft tokens; at least 1


class DraftRow(ABC):
    """What a speculator keeps of one running request, as the runner keeps a `Row`."""

    @abstractmethod
    def add(self, tokens: Sequence[int], drafted: int) -> None:
        """Take a step's tokens: the accepted draft tokens, and one more. On a GPU they come a step late.

        `drafted` is 0 if the draft was another speculator's. There are no tokens if the request's mask was late.
        """


OwnRow = TypeVar("OwnRow", bound=DraftRow)


class Speculator(ABC, Generic[OwnRow]):
    """It says how likely its drafts are to be accepted, and the `Pacer` decides how many tokens it is to propose."""

    pass_cost = 0.0  # of running its model once, as a share of the target's step. A first guess, until it is measured.
    tokens_per_pass = 1  # for each request

    @abstractmethod
    def begin(self, row_index: int, request: NewRequest) -> OwnRow: ...

    @abstractmethod
    def chances(self, row: OwnRow, opening: Opening) -> Sequence[float]:
        """That a draft's first token would be accepted, its first two, and so on. Alike on all ranks, to the bit."""

    @abstractmethod
    def propose(self, openings: dict[OwnRow, Opening]) -> list[int]:
        """Write draft tokens into these requests' histories, alike on all ranks, and count each one's."""

    def observe(self, hidden: Tensor, sampled: Sequence[OwnRow]) -> None:
        """After each step has sampled: all its tokens' hidden states, and whose each sample was."""

    def release(self, row: OwnRow) -> None:
        """Its request has ended or been preempted."""


class LoadedSpeculator(NamedTuple):
    start: Callable[[DraftContext], Speculator[Any]]  # once the KV pool is allocated
    longest: int  # of its drafts
    caches: Sequence[Cache] = ()  # that join the pool, beside the target's


class Method(NamedTuple):
    """A value of `method` in `--speculative-config`."""

    load: Callable[[WorkerSettings, Target], LoadedSpeculator]
    # Refuses what can be known from the target's files, before its weights are read.
    check: Callable[[WorkerSettings, ModelFiles, ModelConfig], None] | None = None
    # Whether a drafter's config.json is of its kind. One in the format of speculators names its method instead.
    owns: Callable[[dict[str, Any]], bool] = lambda fields: True


def longest_draft(settings: WorkerSettings, usual: int = 5) -> int:
    """The default suits a method that takes a pass for each token."""
    return settings.speculative_config.num_speculative_tokens or usual
