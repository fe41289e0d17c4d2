"""What the kernels of a gated delta net are given.

A request's state, of all layers, is a sequence of lines of 16 floats. It lies in pages of the KV pool, and fills each
page's row of one slab after another.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

LINE = 16  # floats


def lines_for(width: int) -> int:
    return -(-width // LINE)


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
    """Of one layer, on this rank. Its input is queries, keys, values and gates side by side, each head by head.

    Its state is each head's last inputs to the convolution, oldest first, and then each value head's matrix: for each
    16 of its columns, a line for each dimension of a key.
    """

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

    @property
    def lines_for_a_tap(self) -> int:
        return lines_for(max(self.key_size, self.value_size))

    @property
    def convolution_lines(self) -> int:
        return self.convolved_heads * len(self.convolution) * self.lines_for_a_tap

    @property
    def lines(self) -> int:
        return self.convolution_lines + self.value_heads * lines_for(self.value_size) * self.key_size
