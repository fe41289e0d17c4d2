"""An MLP, and a mixture of experts: many MLPs, of which a router picks a few for each token."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from octavo_worker.checkpoint.loader import read_indices
from octavo_worker.checkpoint.stored import Stored, StoredExperts, StoredMlp, gated_mlp, parts_by_output, ungated_mlp
from octavo_worker.kernels.activations import Activation
from octavo_worker.kernels.interface import Batch, RouterSpec, Routing, SigmoidScores, Term, Update
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.linear import Linear, RowParallelLinear, replicated_linear, scoring_linear
from octavo_worker.parallel.shard import Shard


class Mlp:
    def __init__(
        self,
        builder: LayerBuilder,
        stored: StoredMlp,
        width: int,
        activation: Activation = "silu",
        gated: bool = True,
        summed: bool = True,  # over the ranks
    ) -> None:
        counts = [width, width] if gated else [width]
        self.kernels = builder.kernels
        self.up = Linear(builder, parts_by_output(stored.up, builder.hidden_size, counts, unit=1, shard=builder.shard))
        self.activation = activation
        self.gated = gated
        self.down = RowParallelLinear(builder, stored.down, count=width, summed=summed)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.down(self._activated(x))

    def _activated(self, x: Tensor) -> Tensor:
        """In one kernel, unless something must come between the product and the activation."""
        if len(self.up.matrices) > 1 or (self.up.lora and self.up.lora.is_in_use):
            return self.kernels.activate(self.up(x), self.activation, self.gated)
        return self.kernels.linear(x, self.up.matrices[0], self.activation, self.gated)


class SharedExpert:
    """One that every token takes, weighted by the sigmoid of its gate if it has one. It gives this rank's term."""

    def __init__(
        self,
        builder: LayerBuilder,
        name: str,
        width: int,
        gate: str | None = None,
        activation: Activation = "silu",
        gated: bool = True,  # of the activation
    ) -> None:
        self.mlp = Mlp(builder, gated_mlp(name) if gated else ungated_mlp(name), width, activation, gated, summed=False)
        self.gate = scoring_linear(builder, Stored(gate), outputs=1) if gate else None

    def __call__(self, x: Tensor, batch: Batch) -> Term:
        return Term(self.mlp(x, batch), gate=self.gate(x) if self.gate else None)


class Latent:
    """A narrower space for experts to work in. Every rank has both projections, which have no bias."""

    def __init__(self, builder: LayerBuilder, into: str, back: str, size: int) -> None:
        self.size = size
        self.into = replicated_linear(builder, Stored(into), outputs=size, inputs=builder.hidden_size)
        self.back = replicated_linear(builder, Stored(back), outputs=builder.hidden_size, inputs=size)


class Experts:
    """Every rank routes all tokens alike. It holds a share of each expert, or some whole ones, and the ranks add up."""

    def __init__(
        self,
        builder: LayerBuilder,
        stored: StoredExperts,
        count: int,
        top_k: int,
        width: int,
        *,
        renormalize: bool = True,  # a token's weights add up to one
        activation: Activation = "silu",
        shared: SharedExpert | None = None,
        scales: Tensor | float | None = None,  # on the experts' weights
        sigmoid: SigmoidScores | None = None,  # in place of a softmax
        latent: Latent | None = None,  # the router and the shared expert still read the hidden state
    ) -> None:
        # The ranks divide either the experts or each one's width, and have the whole of the other.
        of_experts = builder.shard if builder.expert_parallel else Shard()
        of_width = Shard() if builder.expert_parallel else builder.shard
        local = range(count)[of_experts.of(count)]
        self.kernels = builder.kernels
        self.router = builder.matrices.router(stored, count, builder.hidden_size)
        size = latent.size if latent else builder.hidden_size
        self.up, self.down = builder.matrices.experts(stored, count, size, width, local, of_width)
        if scales is not None:
            scales = self.kernels.place(torch.ones(count) * torch.as_tensor(scales).cpu())
        layer = int(re.findall(r"layers\.(\d+)", stored.blocks[0])[0])
        self.spec = RouterSpec(top_k, renormalize, local_experts=local, scales=scales, sigmoid=sigmoid, layer=layer)
        builder.routers.append(self.spec)
        self.activation = activation
        self.gated = stored.gated
        self.shared = shared
        self.latent = latent
        self.sum_over_ranks = builder.sum_over_ranks if builder.shard.size > 1 else None

    def __call__(self, x: Tensor, batch: Batch, router_input: Tensor | None = None) -> Update:
        routing = self.kernels.route(x if router_input is None else router_input, batch, self.spec, self.router)
        activated = self._activated(self.latent.into(x) if self.latent else x, routing)
        routed = Term(self.kernels.grouped_linear(activated, self.down, routing, by_slot=True), routing)
        if self.latent:  # each rank projects its own term back, so the ranks still add up only once
            routed = Term(self.latent.back(self.kernels.evaluate(Update(terms=(routed,)))))
        update = Update(terms=(routed, self.shared(x, batch)) if self.shared else (routed,))
        return Update.of(self.sum_over_ranks(self.kernels.evaluate(update))) if self.sum_over_ranks else update

    def _activated(self, x: Tensor, routing: Routing) -> Tensor:
        kernels = self.kernels
        if len(self.up) == 1:
            (up,) = self.up
            return kernels.grouped_linear(x, up, routing, by_slot=False, activation=self.activation, gated=self.gated)
        halves = [kernels.grouped_linear(x, stack, routing, by_slot=False) for stack in self.up]
        return kernels.activate(kernels.concatenate(halves), self.activation, gated=True)


def sigmoid_scores(
    builder: LayerBuilder, biases: Sequence[str], count: int, expert_groups: int = 1, top_groups: int = 1
) -> SigmoidScores:
    """`biases` are the names that their tensor may have."""
    name = next((name for name in biases if name in builder.weights), biases[0])
    return SigmoidScores(builder.kernels.place(builder.vector(name, count)), expert_groups, top_groups)


def hash_table(builder: LayerBuilder, name: str, vocab_size: int, top_k: int, count: int) -> Tensor:
    """For `SigmoidScores`: which of the `count` experts each token id takes."""
    return builder.kernels.place(read_indices(builder.weights, name, vocab_size, top_k, count=count))
