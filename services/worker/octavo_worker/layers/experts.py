"""A mixture of experts: many gated MLPs, of which a router picks a few for each token."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from octavo_worker.checkpoint.loader import Checkpoint, Weights
from octavo_worker.checkpoint.stored import Stored, StoredExperts, StoredMlp
from octavo_worker.kernels.activations import Activation
from octavo_worker.kernels.interface import Batch, Kernels, Matrix, RouterSpec
from octavo_worker.layers.linear import Linear, side_by_side
from octavo_worker.layers.mlp import Mlp


class SharedExpert(NamedTuple):
    """One that every token takes, weighted by the sigmoid of its gate if it has one."""

    mlp: Mlp  # gives this rank's term
    gate: Linear | None


@dataclass
class Experts:
    """Every rank routes all tokens alike. It holds a share of each expert, or some whole ones, and the ranks add up."""

    kernels: Kernels
    router: Linear
    spec: RouterSpec
    up: list[Matrix]  # gates and up projections: one stack, or two if they are not stored alike
    activation: Activation
    down: Matrix
    up_biases: Tensor | None
    down_biases: Tensor | None
    shared: SharedExpert | None
    sum_over_ranks: Callable[[Tensor], Tensor]
    cache = None

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.mix(x, logits=self.router(x), batch=batch)

    def mix(self, x: Tensor, logits: Tensor, batch: Batch) -> Tensor:
        kernels = self.kernels
        routing = kernels.route(logits, batch, self.spec)
        slots = side_by_side(kernels, [kernels.grouped_linear(x, stack, routing, by_slot=False) for stack in self.up])
        if self.up_biases is not None:
            kernels.add_expert_biases(slots, self.up_biases, routing)
        slots = kernels.activate(slots, activation=self.activation, gated=True)
        slots = kernels.grouped_linear(slots, self.down, routing, by_slot=True)
        if self.down_biases is not None:
            kernels.add_expert_biases(slots, self.down_biases, routing)
        update = kernels.combine(slots, routing)
        if self.shared and self.shared.gate:
            kernels.add_gated(update, self.shared.mlp(x, batch), gate=self.shared.gate(x))
        elif self.shared:
            kernels.add(update, self.shared.mlp(x, batch))
        return self.sum_over_ranks(update)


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
