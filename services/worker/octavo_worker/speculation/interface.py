"""Speculative decoding. A guess is kept only if it is the very token that is sampled at its position, and noise
depends on the position alone, so guessing changes the speed and nothing else.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeVar

from torch import Tensor

from octavo_proto.steps import NewRequest


class Opening(NamedTuple):
    """Where a request's guesses go. Its length may still count wrong ones, which `Verifier` takes off on the device."""

    length: int
    limit: int  # the most guesses


class Drafter(Protocol):
    """What a speculator keeps of one request."""

    def add(self, tokens: Sequence[int], drafted: int) -> None:
        """Take a step's tokens: the right guesses, and one more. They may come a step late."""

    def release(self) -> None: ...


OwnDrafter = TypeVar("OwnDrafter", bound=Drafter)


class Speculator(Protocol[OwnDrafter]):
    reads_tokens: bool  # on the host, so that it must wait for the step before

    def begin(self, row_index: int, request: NewRequest) -> OwnDrafter: ...

    def observe(self, hidden: Tensor, sampled: Sequence[OwnDrafter | None]) -> None:
        """After each step has sampled: all its tokens' hidden states, and whose each sample was."""

    def propose(self, openings: dict[OwnDrafter, Opening], room: int) -> list[int]:
        """Write up to `room` guesses into these requests' histories, the same on every rank, and count each one's."""
