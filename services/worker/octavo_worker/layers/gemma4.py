"""Gemma 4's decoder. Its layers read and scale the residual stream itself, which a list of sublayers cannot do."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from octavo_worker.kernels.interface import Batch, Kernels
from octavo_worker.layers.attention import Attention
from octavo_worker.layers.decoder import Cache, Model
from octavo_worker.layers.experts import Experts
from octavo_worker.layers.linear import Linear
from octavo_worker.layers.mlp import Mlp
from octavo_worker.layers.norm import Norm


@dataclass
class ExpertsBesideMlp:
    """The experts and their router each normalize the residual stream in their own way."""

    kernels: Kernels
    mlp_norm: Norm
    router_norm: Norm
    input_norm: Norm
    experts: Experts
    output_norm: Norm

    def __call__(self, residual: Tensor, of_mlp: Tensor, batch: Batch) -> Tensor:
        logits = self.experts.router(self.router_norm(residual))
        update = self.output_norm(self.experts.mix(self.input_norm(residual), logits, batch))
        self.kernels.add(update, self.mlp_norm(of_mlp))
        return update


@dataclass
class LayerEmbedding:
    """Of the E2B and E4B sizes: a small embedding for one layer, which the residual stream gates."""

    kernels: Kernels
    embed: Callable[[Batch], Tensor]
    context: Linear  # from the main embedding
    context_norm: Norm
    gate: Linear
    out: Linear
    out_norm: Norm

    def lookup(self, embedded: Tensor, batch: Batch) -> Tensor:
        x = self.embed(batch)
        self.kernels.add(x, self.context_norm(self.context(embedded)), factor=math.sqrt(0.5))
        return x

    def __call__(self, residual: Tensor, looked_up: Tensor) -> Tensor:
        both = self.kernels.concatenate([self.gate(residual), looked_up])
        return self.out_norm(self.out(self.kernels.activate(both, activation="gelu_tanh", gated=True)))


@dataclass
class Layer:
    kernels: Kernels
    before_attention: Norm
    attention: Attention
    after_attention: Norm
    before_mlp: Norm
    mlp: Mlp
    experts: ExpertsBesideMlp | None
    after_mlp: Norm
    embedding: LayerEmbedding | None
    scalar: float

    def __call__(self, residual: Tensor, looked_up: Tensor | None, batch: Batch) -> None:
        update = self.after_attention(self.attention(self.before_attention(residual), batch))
        update = self.mlp(self.before_mlp(residual, update), batch)
        if self.experts:
            update = self.experts(residual, of_mlp=update, batch=batch)
        update = self.after_mlp(update)
        if self.embedding and looked_up is not None:
            self.kernels.add(residual, update)
            update = self.embedding(residual, looked_up)
        self.kernels.add(residual, update, factor=self.scalar)


@dataclass
class Gemma4Decoder(Model):
    embed: Callable[[Batch], Tensor]
    layers: list[Layer]
    norm: Norm
    head: Callable[[Tensor], Tensor]

    @property
    def caches(self) -> list[Cache]:
        return [layer.attention.cache for layer in self.layers if not layer.attention.spec.borrows_cache]

    def __call__(self, batch: Batch) -> Tensor:
        residual = self.embed(batch)
        looked_up = [layer.embedding.lookup(residual, batch) if layer.embedding else None for layer in self.layers]
        for layer, its_own in zip(self.layers, looked_up, strict=True):
            layer(residual, looked_up=its_own, batch=batch)
        return self.norm(residual)
