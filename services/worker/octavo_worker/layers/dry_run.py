"""A model's size, from building it with no weights and no device. It is known before any download."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from octavo_worker.checkpoint.quantization.formats import ParameterCounts
from octavo_worker.checkpoint.stored import Part, StoredExperts
from octavo_worker.kernels.interface import Matrix
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.parallel.shard import Shard


class _Counter:
    """Stands in for the weights, the matrix loader and the kernels, in all that a layer asks of them as it is made."""

    dtype = torch.float32

    def __init__(self) -> None:
        # By name, since several products may read parts of one stored layer.
        self.layers: dict[str, int] = {}
        self.tables: dict[str, int] = {}
        self.plain: dict[str, torch.dtype] = {}
        self.recurrent = self.sparse = self.streams = self

    def linear(self, parts: Sequence[Part], *_: object) -> None:
        self.layers |= {part.stored.name: part.stored_outputs * part.inputs for part in parts}

    def derived(self, part: Part, *derivations: object) -> list[None]:
        self.linear([part])
        return [None] * len(derivations)

    def router(self, stored: StoredExperts, count: int, hidden_size: int) -> None:
        self.layers[f"{stored.blocks[0]}.router"] = count * hidden_size

    def experts(self, stored: StoredExperts, count: int, hidden_size: int, width: int, *_: object) -> tuple[None, None]:
        first = stored.experts[0].of(stored.blocks[0], expert=0, num_experts=count).down  # it stands for them all
        self.layers[first.name] = count * (3 if stored.gated else 2) * hidden_size * width
        return None, None

    def table(self, name: str, length: int, width: int, **_: object) -> Matrix:
        self.tables[name] = length * width
        return Matrix(torch.empty(0), outputs=length, inputs=width)

    def read(self, name: str, *shape: int, **_: object) -> Tensor:
        return torch.zeros(()).expand(shape)

    def plain_table(self, name: str, length: int, width: int, dtype: torch.dtype) -> Tensor:
        """Checkpoints quantize it with their layers, and not with their embedding."""
        self.layers[name] = length * width
        self.plain[name] = dtype
        return torch.empty(length, width, dtype=dtype, device="meta")

    def place(self, values: Tensor) -> Tensor:
        return values

    def _yes(self, *_: object) -> bool:
        return True

    def _nothing(self, *_: object) -> None:
        return None

    __contains__ = has = are_equal = _yes  # so the config alone decides whether the head is tied
    page_size = tile_tokens = state_lines = _nothing


def count_parameters(build: Callable[[LayerBuilder], object], hidden_size: int) -> ParameterCounts:
    """Of the matrices that `build` reads."""
    counter: Any = _Counter()
    build(LayerBuilder(counter, counter, counter, Shard(), hidden_size=hidden_size, max_length=1))
    return ParameterCounts(counter.layers, sum(counter.tables.values()), counter.plain)
