"""What the kernels of a gated delta net are given.

A request's state, of all layers, is a sequence of lines of 16 floats. It lies in pages of the KV pool, and fills each
page's row of one slab after another. What a layer keeps in its lines is up to each device's kernels.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from octavo_worker.kernels.interface import Batch

LINE = 16  # floats


class StateCache(NamedTuple):
    """One layer's."""

    pool: Tensor  # [slabs, pages, floats] float32
    first_line: int


@dataclass(frozen=True)
class DeltaSpec:
    """Of one layer, on this rank. Its input is queries, keys, values and gates side by side, each head by head."""

    key_heads: int
    value_heads: int
    key_size: int  # a multiple of 4
    value_size: int
    convolution: Tensor  # [taps, the columns of queries, keys and values]
    decay_terms: Tensor  # [2, value heads]: the decay is exp(-first * softplus(a + second))
    norm_scale: Tensor  # [value size]
    epsilon: float
    sigmoid_gate: bool = False  # on the outputs, in place of SiLU

    @property
    def convolved_heads(self) -> int:
        return 2 * self.key_heads + self.value_heads


class RecurrentKernels(Protocol):
    def state_lines(self, spec: DeltaSpec) -> int:
        """The size of one request's state in such a layer. Its layout is the kernels' own."""

    def delta_net(self, qkvz: Tensor, ba: Tensor, batch: Batch, spec: DeltaSpec, state: StateCache) -> Tensor:
        """The convolution, the recurrence on a state in float32, and the gated norm of each value head.

        `ba` has each value head's logit for beta, and then each one's input to the decay.
        """
