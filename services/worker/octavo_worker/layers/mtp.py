"""A multi-token prediction head: from a token's hidden state and the next token, it predicts the one after that."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from octavo_worker.checkpoint.stored import Stored
from octavo_worker.kernels.interface import Batch
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.decoder import Block, Model, Stream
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
        size = builder.hidden_size
        self.kernels = builder.kernels
        self.embedding_norm = read_norm(names.embedding_norm)
        self.hidden_norm = read_norm(names.hidden_norm)
        self.projection = replicated_linear(builder, Stored(names.projection), outputs=size, inputs=2 * size)
        self.decoder = replace(model, blocks=[block], norm=read_norm(names.norm), taps={})  # same embedding and head

    def __call__(self, batch: Batch, following: Batch, hidden: Tensor) -> Tensor:
        """The result serves the head, and also as `hidden` for the next draft token."""
        embedded = self.embedding_norm(self.decoder.embed(following).residual)
        joined = self.kernels.concatenate([embedded, self.hidden_norm(hidden)])
        return self.decoder.run_blocks(Stream(self.projection(joined)), batch)
