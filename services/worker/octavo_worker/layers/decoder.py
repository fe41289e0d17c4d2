"""The pre-norm transformer that most families are. A family chooses the sublayers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from torch import Tensor

from octavo_worker.kernels.interface import Batch, Term, Update
from octavo_worker.kernels.recurrence import StateCache
from octavo_worker.layers.attention import PagedCache
from octavo_worker.layers.norm import Norm


@dataclass(eq=False)
class RecurrentState:
    """One layer's, as the KV pool needs to know it."""

    lines: int
    place: StateCache = field(init=False)  # given once the pool's size is known


Cache = PagedCache | RecurrentState


class Mixer(Protocol):
    """Attention, a delta net, an MLP or experts: from normalized hidden states to an update of the residual stream."""

    @property
    def cache(self) -> Cache | None:
        """What it keeps of earlier tokens."""

    def __call__(self, x: Tensor, batch: Batch) -> Tensor | Update: ...


@dataclass
class NormedMixer:
    """One whose update is normalized before it is added."""

    mixer: Mixer
    norm: Norm

    @property
    def cache(self) -> Cache | None:
        return self.mixer.cache

    def __call__(self, x: Tensor, batch: Batch) -> Update:
        update = Update.of(self.mixer(x, batch))
        assert update.norm is None
        return update._replace(norm=self.norm.weights)


@dataclass
class WithImagePlane:
    """One whose update also carries a plane of the images' embeddings, if they have so many."""

    mixer: Mixer
    plane: int
    cache = None

    def __call__(self, x: Tensor, batch: Batch) -> Update:
        update = Update.of(self.mixer(x, batch))
        if batch.images and self.plane < len(batch.images.planes):
            return update._replace(terms=(*update.terms, Term(batch.images.planes[self.plane])))
        return update


class Sublayer(NamedTuple):
    norm: Norm
    mixer: Mixer


class Model(ABC):
    """What a runner runs."""

    head: Callable[[Tensor], Tensor]  # from hidden states to logits

    @property
    @abstractmethod
    def caches(self) -> list[Cache]: ...

    @property
    def tile_sizes(self) -> set[int]:
        """What a batch's `tiles` must hold."""
        return {cache.tile_tokens for cache in self.caches if isinstance(cache, PagedCache)}

    @abstractmethod
    def __call__(self, batch: Batch) -> Tensor:
        """The final hidden state of every token."""


@dataclass
class Decoder(Model):
    embed: Callable[[Batch], Tensor]
    sublayers: list[Sublayer]
    norm: Norm
    head: Callable[[Tensor], Tensor]
    update_scale: float = 1.0

    @property
    def caches(self) -> list[Cache]:
        return [sublayer.mixer.cache for sublayer in self.sublayers if sublayer.mixer.cache]

    def __call__(self, batch: Batch) -> Tensor:
        return self.from_residual(self.embed(batch), batch)

    def from_residual(self, residual: Tensor, batch: Batch) -> Tensor:
        """Each update is added by the next norm, which does both in one pass."""
        update = None
        for norm, mixer in self.sublayers:
            update = mixer(norm(residual, update, self.update_scale), batch)
        return self.norm(residual, update, self.update_scale)
