"""What every layer of a model is made with."""

from dataclasses import KW_ONLY, dataclass, field
from functools import partial

import torch
from torch import Tensor

from octavo_worker.adapters.bank import AdapterBank
from octavo_worker.checkpoint.loader import Weights
from octavo_worker.checkpoint.matrices import MatrixLoader
from octavo_worker.kernels.backend import Kernels
from octavo_worker.kernels.interface import RouterSpec
from octavo_worker.layers.rotary import Rope, rotary_table
from octavo_worker.parallel import collectives
from octavo_worker.parallel.shard import Shard


@dataclass
class LayerBuilder:
    """A family gives a layer the whole model's sizes. From this, the layer finds its rank's share and its device."""

    weights: Weights
    matrices: MatrixLoader
    kernels: Kernels
    shard: Shard
    _: KW_ONLY
    hidden_size: int
    max_length: int
    expert_parallel: bool = False
    fp8_cache: bool = False
    spare_rotary_rows: int = 0  # they follow a rotary table's positions, for a step to fill
    adapters: AdapterBank | None = None
    vocab_size: int | None = None  # if not the model's own, its tables are cut to it or padded with zeros
    rotary_tables: dict[tuple[Rope, int], Tensor] = field(default_factory=dict, init=False)
    routers: list[RouterSpec] = field(default_factory=list, init=False)  # of the layers of experts so far

    def vector(self, name: str, size: int) -> Tensor:
        return self.weights.read(name, size).float()

    def for_our_heads(self, name: str, heads: int) -> Tensor:
        """This rank's part of a vector that has a number for each head."""
        return self.kernels.place(self.weights.read(name, heads)[self.shard.of(heads)])

    def rounded(self, scalar: float) -> float:
        """To the model's type, for a scalar that was so rounded in training."""
        return torch.tensor(scalar, dtype=self.matrices.dtype).item()

    def rotary(self, rope: Rope, head_size: int) -> Tensor:
        """Layers with the same rope share a table."""
        if (rope, head_size) not in self.rotary_tables:
            table = rotary_table(rope, head_size, length=self.max_length, spare_rows=self.spare_rotary_rows)
            self.rotary_tables[rope, head_size] = self.kernels.place(table)
        return self.rotary_tables[rope, head_size]

    def sum_over_ranks(self, x: Tensor) -> Tensor:
        if self.shard.size == 1:
            return x
        return self.kernels.exchange(x, x.shape[1], partial(collectives.sum_in_rank_order, self.kernels))
