"""The pre-norm transformer that every family is. A family chooses the layers."""

from dataclasses import dataclass

from torch import Tensor

from octavo_worker.kernels.interface import Batch
from octavo_worker.layers.attention import Attention
from octavo_worker.layers.builder import Embedding, Layer, Norm


@dataclass
class Block:
    attention_norm: Norm
    qkv: Layer
    attention: Attention
    out: Layer
    mlp_norm: Norm
    up: Layer
    activation: Layer
    down: Layer

    def __call__(self, residual: Tensor, update: Tensor | None, batch: Batch) -> Tensor:
        """Returns an update and leaves adding it to the next norm, which does both in one pass."""
        x = self.attention_norm(residual, update)
        x = self.out(self.attention(self.qkv(x), batch))
        x = self.mlp_norm(residual, x)
        return self.down(self.activation(self.up(x)))


@dataclass
class Decoder:
    blocks: list[Block]
    norm: Norm
    embed: Embedding
    head: Layer  # from hidden states to logits

    def __call__(self, batch: Batch) -> Tensor:
        """The final hidden state of every token."""
        residual, update = self.embed(batch), None
        for block in self.blocks:
            update = block(residual, update, batch)
        return self.norm(residual, update)
