"""What the kernels of a recurrent layer are given: a gated delta net, KDA or Mamba2.

All three are one recurrence. A token decays each head's matrix S, adds its key times an update, and reads S with its
query. A delta net's update is `beta * (value - key S)`. Mamba2's is `dt * value`, and it calls queries C and keys B.

A request's state, of all layers, is a sequence of lines of 16 floats. It lies in pages of the KV pool, and fills each
page's row of one slab after another. What a layer keeps in its lines is up to each device's kernels.

A state cannot take a token back, so it stops before a draft. A layer keeps the draft tokens' inputs in its log, which
all requests share. The request's next run begins by taking the accepted ones from there, through this layer alone.
"""

import math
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
    """Of one layer, on this rank. The convolution's input is queries, keys and values, each head by head."""

    key_heads: int
    value_heads: int
    key_size: int  # a multiple of 4
    value_size: int
    convolution: Tensor  # [taps, the columns of queries, keys and values]
    # [2, value heads * decays]: rates and biases. With dt = softplus(a + bias), a decay is exp(-rate * dt).
    decay_terms: Tensor
    norm_scale: Tensor  # [value heads * value size]
    epsilon: float
    convolution_bias: Tensor | None = None
    dt_limits: tuple[float, float] = (0.0, math.inf)
    log_decay_bound: float = 0.0  # unless 0, a decay is exp(this * sigmoid(rate * (a + bias)))
    sigmoid_gate: bool = False  # on the outputs, in place of SiLU
    # [value heads]: Mamba2's D, the share of a value that goes straight to the output. With these the layer is Mamba2:
    # queries and keys keep their length, the gate comes before the norm, and one norm spans a key head's value heads.
    skips: Tensor | None = None

    @property
    def is_mamba(self) -> bool:
        return self.skips is not None

    @property
    def decays(self) -> int:
        """Of each value head: one, or in KDA one for each dimension of a key."""
        return self.decay_terms.shape[1] // self.value_heads

    @property
    def norm_size(self) -> int:
        return self.value_size * (self.value_heads // self.key_heads if self.is_mamba else 1)

    @property
    def convolved_heads(self) -> int:
        return 2 * self.key_heads + self.value_heads

    @property
    def ba_width(self) -> int:
        return self.value_heads * (self.decays + (not self.is_mamba))

    @property
    def log_width(self) -> int:
        """A token's input to the convolution and then its `ba`, padded so that each token is aligned."""
        return math.ceil((self.convolution.shape[1] + self.ba_width) / LINE) * LINE


class RecurrentKernels(Protocol):
    def state_lines(self, spec: DeltaSpec) -> int:
        """The size of one request's state in such a layer. Its layout is the kernels' own."""

    def delta_net(
        self, qkv: Tensor, gates: Tensor, ba: Tensor, batch: Batch, spec: DeltaSpec, state: StateCache, log: Tensor
    ) -> Tensor:
        """The convolution, the recurrence on a state in float32, and the gated norm.

        `qkv` may have more columns than the convolution takes, and `gates` may be a view of those.
        `ba` has each value head's logit for beta, which Mamba2 lacks, and then each one's inputs to its decays.
        `log` is [slots, the spec's `log_width`], in the type of both. A slot can be read by one run only.
        """
