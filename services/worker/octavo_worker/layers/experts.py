"""A mixture of experts: many gated MLPs, of which a router picks a few for each token."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from octavo_worker.checkpoint.loader import Checkpoint, Weights
from octavo_worker.checkpoint.stored import Stored, StoredExperts, StoredMlp
from octavo_worker.kernels.activations import Activation
from octavo_worker.kernels.interface import Batch, Kernels, Matrix, RouterSpec, Routing, Term, Update
from octavo_worker.layers.linear import Linear
from octavo_worker.layers.mlp import Mlp


class SharedExpert(NamedTuple):
    """One that every token takes, weighted by the sigmoid of its gate if it has one."""

    mlp: Mlp  # gives this rank's term
    gate: Linear | None


@dataclass
class Experts:
    """Every rank routes all tokens alike. It holds a share of each expert, or some whole ones, and the ranks add up."""

    kernels: Kernels
    router: Matrix
    spec: RouterSpec
    up: list[Matrix]  # gates and up projections: one stack, or two if they are not stored alike
    activation: Activation
    down: Matrix
    shared: SharedExpert | None
    sum_over_ranks: Callable[[Update], Update]
    cache = None

    def __call__(self, x: Tensor, batch: Batch) -> Update:
        return self.mix(x, router_input=x, batch=batch)

    def mix(self, x: Tensor, router_input: Tensor, batch: Batch) -> Update:
        routing = self.kernels.route(router_input, batch, self.spec, self.router)
        slots = self.kernels.grouped_linear(self._activated(x, routing), self.down, routing, by_slot=True)
        terms = [Term(slots, routing)]
        if self.shared:
            terms.append(Term(self.shared.mlp(x, batch), gate=self.shared.gate(x) if self.shared.gate else None))
        return self.sum_over_ranks(Update(terms=tuple(terms)))

    def _activated(self, x: Tensor, routing: Routing) -> Tensor:
        kernels = self.kernels
        if len(self.up) == 1:
            return kernels.grouped_linear(x, self.up[0], routing, by_slot=False, activation=self.activation, gated=True)
        halves = [kernels.grouped_linear(x, stack, routing, by_slot=False) for stack in self.up]
        return kernels.activate(kernels.concatenate(halves), self.activation, gated=True)


def find_router(weights: Weights, stored: StoredExperts) -> Stored:
    """Under the name that this checkpoint uses. Failing that, under the usual one, for the error to name."""
    names = [f"{block}.{router}" for block in stored.blocks for router in stored.routers]
    return Stored(next(filter(weights.has_layer, names), names[0]), bias=stored.router_bias)


def find_experts(weights: Weights, stored: StoredExperts, num_experts: int, hidden_size: int) -> list[StoredMlp]:
    """As `find_router`. Any one layer tells the naming, so that whichever is missing is called by its right name."""
    namings = [
        [names.of(block, expert=expert, num_experts=num_experts) for expert in range(num_experts)]
        for block in stored.blocks
        for names in stored.experts
    ]
    for experts in namings:
        is_named_so = any(weights.has_layer(layer.name) for expert in experts for layer in (*expert.up, expert.down))
        if is_named_so and (not experts[0].down.transposed or _is_transposed(weights, experts[0], hidden_size)):
            return experts
    return namings[0]


def _is_transposed(weights: Weights, fused: StoredMlp, hidden_size: int) -> bool:
    """Fused experts have the same names either way round. One of their two tensors may be square, but not both."""
    if not isinstance(weights, Checkpoint):
        return False
    return weights.shape(fused.up[0].name)[1:2] == weights.shape(fused.down.name)[2:] == (hidden_size,)
