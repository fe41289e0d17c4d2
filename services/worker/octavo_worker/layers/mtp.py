"""A multi-token prediction head: from a token's hidden state and the next token, it predicts the one after that."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from octavo_worker.checkpoint.stored import Stored
from octavo_worker.kernels.interface import Batch
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.decoder import Block, Model, PreNormBlock, Stream, WritingMixer
from octavo_worker.layers.linear import replicated_linear
from octavo_worker.layers.norm import Norm


class MtpNames(NamedTuple):
    """Of what the head has beside its block."""

    embedding_norm: str
    hidden_norm: str
    projection: str
    norm: str


class MtpLayer:
    def __init__(
        self, builder: LayerBuilder, model: Model, block: Block, names: MtpNames, read_norm: Callable[[str], Norm]
    ) -> None:
        assert isinstance(block, PreNormBlock) and isinstance(block.attention, WritingMixer)
        self.hidden_size = size = builder.hidden_size
        self.kernels = builder.kernels
        self.embedding_norm = read_norm(names.embedding_norm)
        self.hidden_norm = read_norm(names.hidden_norm)
        self.projection = replicated_linear(builder, Stored(names.projection), outputs=size, inputs=2 * size)
        self.decoder = replace(model, blocks=[block], norm=read_norm(names.norm), taps={})  # same embedding and head
        self.tile_sizes = self.decoder.tile_sizes
        self.attention_norm = block.attention_norm
        self.write_cache = block.attention.cache_writer(builder)

    def observe(self, batch: Batch, following: Batch, states: list[Tensor]) -> Tensor:
        """Only writes its cache, from the model's final hidden state."""
        (hidden,) = states
        self.write_cache(self.attention_norm(self._project(following, hidden)), batch)
        return hidden

    def __call__(self, batch: Batch, following: Batch, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and `hidden` for the next draft token."""
        output = self.decoder.run_blocks(Stream(self._project(following, hidden)), batch)
        return self.decoder.head(output), output

    def _project(self, following: Batch, hidden: Tensor) -> Tensor:
        embedded = self.embedding_norm(self.decoder.embed(following).residual)
        return self.projection(self.kernels.concatenate([embedded, self.hidden_norm(hidden)]))
