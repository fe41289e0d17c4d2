"""Room for some adapters beside each linear layer. They run as experts do, and a token is routed to its own."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from octavo_worker.checkpoint.loader import Renames, bare_name
from octavo_worker.checkpoint.matrices import MatrixLoader
from octavo_worker.checkpoint.stored import Part
from octavo_worker.kernels.backend import Kernels
from octavo_worker.kernels.interface import Matrix, Routing, Term, Update
from octavo_worker.kernels.transfers import upload

_RANK_STEP = 16  # so that a product's bits do not depend on how much padding follows a rank


class Pair(NamedTuple):
    """An adapter's update to one stored layer: `scale * up @ down`."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float


@dataclass
class LoraLayer:
    """Every LoRA slot's matrices for one product. If it fuses several stored layers, their ranks lie side by side."""

    kernels: Kernels
    parts: Sequence[Part]
    down: Matrix
    up: Matrix
    current_routing: Callable[[], Routing | None]

    @property
    def is_in_use(self) -> bool:
        return self.current_routing() is not None

    def add(self, x: Tensor, out: Tensor) -> None:
        """Adds each token's adapter's update to the product `out` of `x`. Outside `routed`, it calls no kernel."""
        if routing := self.current_routing():
            narrow = self.kernels.grouped_linear(x, self.down, routing, by_slot=False)
            updates = self.kernels.grouped_linear(narrow, self.up, routing, by_slot=True)
            self.kernels.add_and_norm(out, Update(terms=(Term(updates, routing),)), norms=[])


# For each layer that an adapter changes, by its index: the two matrices as this rank takes them.
Arranged = dict[int, tuple[Tensor, Tensor]]


def _names_of(parts: Sequence[Part]) -> list[str]:
    return list(dict.fromkeys(part.stored.name for part in parts))


class AdapterBank:
    def __init__(
        self, kernels: Kernels, matrices: MatrixLoader, num_slots: int, max_rank: int, renames: Renames = ()
    ) -> None:
        self.num_slots = num_slots
        self.max_rank = max_rank
        self.renames = renames  # the family's
        self.shapes: dict[str, tuple[int, int]] = {}  # of the stored layers that can be adapted: outputs and inputs
        self._kernels = kernels
        self._matrices = matrices
        self._padded_rank = max_rank + -max_rank % _RANK_STEP
        self._layers: list[LoraLayer] = []
        self._routing: Routing | None = None

    def layer_name(self, module: str) -> str:
        """Our name for a module that an adapter names."""
        return bare_name(f"{module}.weight", self.renames).removesuffix(".weight")

    def beside(self, parts: Sequence[Part]) -> LoraLayer:
        """Makes room beside the product of these parts."""
        self.shapes |= {part.stored.name: (part.stored_outputs, part.inputs) for part in parts}
        ranks = self._padded_rank * len(_names_of(parts))
        inputs = len(range(parts[0].inputs)[parts[0].columns])
        outputs = sum(len(range(part.outputs)[part.rows]) for part in parts)
        down = self._stack(ranks, inputs)
        up = self._stack(outputs, ranks)
        self._layers.append(LoraLayer(self._kernels, parts, down, up, current_routing=lambda: self._routing))
        return self._layers[-1]

    @contextmanager
    def routed(self, routing: Routing) -> Iterator[None]:
        """Meanwhile each token takes the adapter in the LoRA slot that is its expert."""
        self._routing = routing
        try:
            yield
        finally:
            self._routing = None

    def arrange(self, pairs: Mapping[str, Pair]) -> Arranged:
        """On the host, and on any thread."""
        return {
            index: self._arrange_layer(layer, pairs)
            for index, layer in enumerate(self._layers)
            if pairs.keys() & _names_of(layer.parts)
        }

    def install(self, lora_slot: int, adapter: Arranged) -> None:
        """Within a step, so the host must not wait for the device."""
        for index, layer in enumerate(self._layers):
            stacks = layer.down, layer.up
            if index not in adapter:
                for stack in stacks:
                    stack.data[lora_slot].zero_()  # the same in any layout
                continue
            for stack, weight in zip(stacks, adapter[index], strict=True):
                on_device = upload(torch.empty_like(weight, device=self._kernels.device), weight)
                self._kernels.replace_expert(stack, index=lora_slot, weight=on_device)

    def _stack(self, outputs: int, inputs: int) -> Matrix:
        zeros = torch.zeros(outputs, inputs, dtype=self._matrices.dtype)
        return self._matrices.stack(zeros.expand(self.num_slots, -1, -1))

    def _arrange_layer(self, layer: LoraLayer, pairs: Mapping[str, Pair]) -> tuple[Tensor, Tensor]:
        dtype = self._matrices.dtype
        down = torch.zeros(layer.down.outputs, layer.down.inputs, dtype=dtype)
        up = torch.zeros(layer.up.outputs, layer.up.inputs, dtype=dtype)
        names = _names_of(layer.parts)
        first_row = 0
        for part in layer.parts:
            num_rows = len(range(part.outputs)[part.rows])
            if pair := pairs.get(part.stored.name):
                first_rank = names.index(part.stored.name) * self._padded_rank
                ranks = slice(first_rank, first_rank + len(pair.down))
                rows = pair.up if part.stored.parity is None else pair.up[part.stored.parity :: 2]
                down[ranks] = pair.down[:, part.columns]
                up[first_row : first_row + num_rows, ranks] = rows[part.rows].float() * pair.scale
            first_row += num_rows
        return down, up
