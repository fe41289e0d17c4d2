"""What each method of speculation implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor

from octavo_proto.steps import NewRequest
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.decoder import Cache, Model
from octavo_worker.models.base import ModelConfig
from octavo_worker.readouts.sampler import Sampler
from octavo_worker.settings import SpeculativeConfig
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
    limit: int  # the most draft tokens


class Drafter(ABC):
    """What a speculator keeps of one request."""

    @abstractmethod
    def add(self, tokens: Sequence[int], drafted: int) -> None:
        """Take a step's tokens: the accepted draft tokens, and one more. They may come a step late."""


OwnDrafter = TypeVar("OwnDrafter", bound=Drafter)


class Speculator(ABC, Generic[OwnDrafter]):
    reads_tokens = False  # on the host, so that it must wait for the step before

    @abstractmethod
    def begin(self, row_index: int, request: NewRequest) -> OwnDrafter: ...

    @abstractmethod
    def propose(self, openings: dict[OwnDrafter, Opening], room: int) -> list[int]:
        """Write up to `room` draft tokens into these requests' histories, alike on all ranks. Count each one's."""

    def observe(self, hidden: Tensor, sampled: Sequence[OwnDrafter | None]) -> None:
        """After each step has sampled: all its tokens' hidden states, and whose each sample was."""

    def release(self, drafter: OwnDrafter) -> None:
        """Its request has ended or been preempted."""


class LoadedSpeculator(NamedTuple):
    start: Callable[[DraftContext], Speculator[Any]]  # once the KV pool is allocated
    caches: Sequence[Cache] = ()  # that join the pool, beside the target's
