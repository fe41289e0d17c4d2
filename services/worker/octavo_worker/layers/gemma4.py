"""Gemma 4's decoder. Its layers read and scale the residual stream itself, which a list of sublayers cannot do."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from octavo_worker.kernels.interface import Batch, Kernels, Term, Update
from octavo_worker.layers.attention import Attention
from octavo_worker.layers.decoder import Cache, Model
from octavo_worker.layers.experts import Experts
from octavo_worker.layers.linear import Linear
from octavo_worker.layers.mlp import Mlp
from octavo_worker.layers.norm import Norm


@dataclass
class ExpertsBesideMlp:
    """The experts and their router each normalize the residual stream in their own way."""

    mlp_norm: Norm
    router_norm: Norm
    input_norm: Norm
    experts: Experts
    output_norm: Norm

    def __call__(self, router_input: Tensor, experts_input: Tensor, of_mlp: Tensor, batch: Batch) -> tuple[Term, Term]:
        (of_experts,) = self.experts.mix(experts_input, router_input, batch).terms
        return of_experts._replace(norm=self.output_norm.weights), Term(of_mlp, norm=self.mlp_norm.weights)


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
        context = Term(self.context(embedded), norm=self.context_norm.weights)
        self.kernels.add_and_norm(x, Update(terms=(context,), stream_scale=math.sqrt(0.5)), norms=[])
        return x

    def __call__(self, residual: Tensor, looked_up: Tensor) -> Update:
        both = self.kernels.concatenate([self.gate(residual), looked_up])
        update = self.out(self.kernels.activate(both, activation="gelu_tanh", gated=True))
        return Update(terms=(Term(update),), norm=self.out_norm.weights)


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

    def __call__(self, residual: Tensor, update: Update, looked_up: Tensor | None, batch: Batch) -> Update:
        """It adds the layer before's update, and leaves its own for the next to add."""
        attended = self.attention(self.before_attention(residual, update), batch)
        update = Update(terms=(Term(attended),), norm=self.after_attention.weights)
        if self.experts:
            norms = [self.before_mlp.weights, self.experts.router_norm.weights, self.experts.input_norm.weights]
            mlp_input, router_input, experts_input = self.kernels.add_and_norm(residual, update, norms)
            terms = self.experts(router_input, experts_input, of_mlp=self.mlp(mlp_input, batch), batch=batch)
            update = Update(terms=terms)
        else:
            update = Update.of(self.mlp(self.before_mlp(residual, update), batch))
        update = update._replace(norm=self.after_mlp.weights)
        if self.embedding and looked_up is not None:
            self.kernels.add_and_norm(residual, update, norms=[])
            update = self.embedding(residual, looked_up)
        return update._replace(stream_scale=self.scalar)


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
        update = Update()
        for layer, its_own in zip(self.layers, looked_up, strict=True):
            update = layer(residual, update, looked_up=its_own, batch=batch)
        return self.norm(residual, update)
