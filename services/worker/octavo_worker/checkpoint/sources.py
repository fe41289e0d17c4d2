"""A stored linear layer as a source of rows: dense, quantized in its file, or rounded as it is read."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from octavo_worker.checkpoint.loader import Checkpoint, LayerTensors, RandomWeights, Weights
from octavo_worker.checkpoint.quantization.dummy import dummy_layer
from octavo_worker.checkpoint.quantization.formats import Quantization
from octavo_worker.checkpoint.quantization.layout import CodedLayer, Codes
from octavo_worker.checkpoint.quantization.rounding import rounded
from octavo_worker.checkpoint.stored import Stored


class DenseLayer(NamedTuple):
    dtype: torch.dtype
    read: Callable[[slice], Tensor]


Source = CodedLayer | DenseLayer
Role = Literal["layer", "table", "exact"]  # which decides how dense weights are rounded; "exact" ones never are


def kind_of(source: Source) -> str:
    """Layers of one kind can lie in one stack."""
    if isinstance(source, DenseLayer):
        return str(source.dtype)
    return f"{source.code.name.lower()} with scales of {source.scale_dtype}"


def are_alike(first: Source, second: Source) -> bool:
    """Whether the two can be rows of one matrix."""
    if isinstance(first, CodedLayer) and isinstance(second, CodedLayer) and not first.groups.equal(second.groups):
        return False
    return kind_of(first) == kind_of(second)


def _every_other_row(source: Source, first: int) -> Source:
    ours = slice(first, None, 2)

    def both(rows: slice) -> slice:
        return slice(2 * rows.start, 2 * rows.stop)

    if isinstance(source, DenseLayer):
        return source._replace(read=lambda rows: source.read(both(rows))[ours])

    def read(rows: slice) -> Codes:
        found = source.read(both(rows))
        return found._replace(codes=found.codes[ours], scales=found.scales[ours], zeros=found.zeros[ours])

    return replace(source, read=read)


class Sources:
    def __init__(self, weights: Weights, quantization: Quantization, dtype: torch.dtype, device: torch.device) -> None:
        self._weights = weights
        self._quantization = quantization
        self._dtype = dtype
        self._device = device

    def open(self, stored: Stored, outputs: int, inputs: int, columns: slice, role: Role) -> Source:
        """Some columns of a layer. Its tensors' shapes are checked now, and their values read later."""
        if stored.parity is not None:
            both = self.open(replace(stored, parity=None), 2 * outputs, inputs, columns, role)
            return _every_other_row(both, first=stored.parity)
        if coded := self.coded(stored, outputs, inputs):
            return coded.columns(columns)
        read = self.dense(stored, outputs, inputs)
        # Reading no rows checks a stored tensor, but would make a whole random one.
        stored_dtype = self._weights.dtype if isinstance(self._weights, RandomWeights) else read(slice(0)).dtype
        rounding = {"layer": self._quantization.layers, "table": self._quantization.tables}.get(role)
        if rounding is not None:
            return rounded(read, inputs=inputs, columns=columns, code=rounding, device=self._device)
        scheme = self._quantization.scheme if isinstance(self._weights, RandomWeights) and role == "layer" else None
        if scheme and (form := scheme.format_of(stored.name)):
            return dummy_layer(form, read, inputs).columns(columns)
        dtype = min(stored_dtype, self._dtype, key=lambda dtype: dtype.itemsize)  # widening would only cost memory
        return DenseLayer(dtype=dtype, read=lambda rows: read(rows)[:, columns].to(dtype))

    def bias(self, stored: Stored, outputs: int) -> Tensor:
        if stored.parity is not None:
            return self.bias(replace(stored, parity=None), 2 * outputs)[stored.parity :: 2]
        if stored.stacked:
            return self._weights.read(stored.bias_name, stored.stacked.num_experts, outputs)[stored.stacked.expert]
        return self._weights.read(stored.bias_name, outputs)

    def coded(self, stored: Stored, outputs: int, inputs: int) -> CodedLayer | None:
        """None if the layer is stored dense."""
        if not isinstance(self._weights, Checkpoint):
            return None
        return self._quantization.read_layer(LayerTensors(self._weights, stored, outputs, inputs))

    def dense(self, stored: Stored, outputs: int, inputs: int) -> Callable[[slice], Tensor]:
        """Each call maps the tensor anew, so that the rows read before it leave memory."""
        if isinstance(self._weights, Checkpoint):
            read = partial(LayerTensors(self._weights, stored, outputs, inputs).read, stored.weight_suffix)
        else:  # random weights are seeded by name
            expert = f".{stored.stacked.expert}" if stored.stacked else ""
            read = partial(self._weights.read, stored.name + stored.weight_suffix + expert)
        if stored.transposed:
            return lambda rows: read(inputs, outputs).T[rows]
        return lambda rows: read(outputs, inputs)[rows]
