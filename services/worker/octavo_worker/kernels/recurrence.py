"""What the kernels of a gated delta net are given.

A request's state, of all layers, is a sequence of lines of 16 floats. It lies in pages of the KV pool, and fills each
page's row of one slab after another. What a layer keeps in its lines is up to each device's kernels.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

LINE = 16  # floats


class Run(NamedTuple):
    """One request's tokens in a step. Those after the last have no stops."""

    first_token: int
    source: int  # the row of `pages` that its state starts from; -1 for zeros
    repeats: int  # 1 if the first token is in that state already
    first_stop: int
    end_stop: int


class StateRuns(NamedTuple):
    pages: Tensor  # [rows, pages] int32: the requests' states, and then this step's snapshots
    runs: Tensor  # [most requests, the fields of Run] int32
    stops: Tensor  # [stops, 2] int32: before this token of the batch, write the state to this row of `pages`, unless -1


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

    @property
    def convolved_heads(self) -> int:
        return 2 * self.key_heads + self.value_heads
