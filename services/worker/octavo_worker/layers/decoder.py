"""A model is an embedding, blocks that each update the residual stream, and a head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from octavo_worker.kernels.interface import Batch, KVCache, Update
from octavo_worker.kernels.recurrence import StateCache
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.norm import Norm


@dataclass(eq=False)
class PagedCache:
    """One layer's keys and values, or its entries, as the KV pool needs to know them."""

    page_size: int
    window: int
    tile_tokens: int = 0  # of dense attention over it
    key_scale: float = 1.0
    value_scale: float = 1.0
    has_values: bool = True  # or else they are within the keys
    dtype: torch.dtype | None = None  # if it is not the pool's, it is no narrower
    pages: KVCache = field(init=False)  # given once the pool's size is known


@dataclass(eq=False)
class RecurrentState:
    """One layer's, as the KV pool needs to know it."""

    lines: int
    log_width: int
    place: StateCache = field(init=False)  # given once the pool's size is known
    log: Tensor = field(init=False)  # of draft tokens, outside the pool; given by the runner


Cache = PagedCache | RecurrentState
Tap = Callable[[Tensor], None]  # it is shown the residual stream within the forward pass, and must copy what it keeps


@dataclass
class Stream:
    """What passes from block to block. An update waits in it for the next norm, whose kernel also does the adding."""

    residual: Tensor
    others: list[Tensor] = field(default_factory=list)  # a family's own: more residuals, or inputs for later blocks
    pending: Update | None = None
    tap: Tap | None = None  # it waits until the pending update has been added

    def add(self, update: Tensor | Update, norm: Norm | None = None, scale: float = 1.0) -> None:
        """residual += scale * norm(update)"""
        assert self.pending is None
        self.serve_tap()
        self.pending = Update.of(update)._replace(norm=norm.weights if norm else None, scale=scale)

    def serve_tap(self) -> None:
        """Adding the update early for it could round differently, and a drafter must change no bit."""
        if self.tap:
            self.tap(self.residual)
        self.tap = None

    def take_pending(self) -> Update:
        """For the caller to add to the residual."""
        update = Update.of(self.pending)
        self.pending = None
        return update

    def normed(self, norm: Norm) -> Tensor:
        return norm(self.residual, self.take_pending())


class Block(Protocol):
    """One layer of a model."""

    caches: list[Cache]  # all that it keeps of earlier tokens

    def __call__(self, stream: Stream, batch: Batch) -> Stream: ...


class Mixer(Protocol):
    """What lets a token see others, such as attention or a delta net."""

    caches: list[Cache]

    def __call__(self, x: Tensor, batch: Batch) -> Tensor: ...


CacheWriter = Callable[[Tensor, Batch], object]  # from a mixer's input


@runtime_checkable
class WritingMixer(Mixer, Protocol):
    def cache_writer(self, builder: LayerBuilder) -> CacheWriter:
        """What fills its caches and computes nothing else, for tokens whose outputs are not wanted."""


FeedForward = Callable[[Tensor, Batch], Tensor | Update]  # an MLP, or experts


@dataclass
class PreNormBlock:
    """The block of most families."""

    attention_norm: Norm
    attention: Mixer
    mlp_norm: Norm
    mlp: FeedForward
    update_scale: float = 1.0

    def __post_init__(self) -> None:
        self.caches = self.attention.caches

    def __call__(self, stream: Stream, batch: Batch) -> Stream:
        stream.add(self.attention(stream.normed(self.attention_norm), batch), scale=self.update_scale)
        stream.add(self.mlp(stream.normed(self.mlp_norm), batch), scale=self.update_scale)
        return stream


@dataclass
class Model:
    """What a runner runs."""

    embed: Callable[[Batch], Stream]
    blocks: Sequence[Block]
    norm: Norm | None  # None if each block ends in one
    head: Callable[[Tensor], Tensor]  # from hidden states to logits
    taps: dict[int, Tap] = field(default_factory=dict)  # by the number of blocks before each

    @property
    def caches(self) -> list[Cache]:
        return [cache for block in self.blocks for cache in block.caches]

    @property
    def tile_sizes(self) -> set[int]:
        """What a batch's `tiles` must hold."""
        return {cache.tile_tokens for cache in self.caches if isinstance(cache, PagedCache)} - {0}

    def __call__(self, batch: Batch) -> Tensor:
        """The final hidden state of every token."""
        return self.run_blocks(self.embed(batch), batch)

    def run_blocks(self, stream: Stream, batch: Batch) -> Tensor:
        for index, block in enumerate(self.blocks):
            stream.tap = self.taps.get(index)
            stream = block(stream, batch)
        stream.tap = self.taps.get(len(self.blocks))
        hidden = stream.normed(self.norm) if self.norm else stream.residual
        stream.serve_tap()
        return hidden
