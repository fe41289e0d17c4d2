"""Which quantization a worker runs with, from its flag and its checkpoint."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from octavo_runtime.errors import StartupError
from octavo_worker.checkpoint.loader import Checkpoint, Weights
from octavo_worker.checkpoint.quantization import awq, compressed_tensors, gptq
from octavo_worker.checkpoint.quantization.layout import CodedLayer
from octavo_worker.checkpoint.quantization.rounding import bits_per_weight
from octavo_worker.checkpoint.quantization.schemes import CompressedTensors, Scheme
from octavo_worker.kernels.interface import Code

log = logging.getLogger(__name__)

# Given a layer's name, outputs and inputs. None if that layer is stored dense.
Reader = Callable[[str, int, int], CodedLayer | None]

_READERS: dict[str, Callable[[Any, Checkpoint, str, int, int], CodedLayer | None]] = {
    "gptq": gptq.read_layer,
    "awq": awq.read_layer,
    "compressed-tensors": compressed_tensors.read_layer,
}
_ROUNDINGS = {"int8": Code.UINT8, "int4": Code.UINT4}


@dataclass(frozen=True)
class Quantization:
    name: str = ""
    scheme: Scheme | None = None  # of a checkpoint that is quantized already
    layers: Code | None = None  # what dense layers are rounded to
    tables: Code | None = None  # and the embedding and the head

    def reader(self, weights: Weights) -> Reader:
        if self.scheme is None or not isinstance(weights, Checkpoint):
            return lambda *_: None
        return partial(_READERS[self.name], self.scheme, weights)

    def weight_bytes(self, layer_weights: int, table_weights: int, itemsize: int) -> int:
        """Roughly."""
        layers, tables = (
            8 * itemsize if code is None else bits_per_weight(code) for code in (self.layers, self.tables)
        )
        return int(layer_weights * (self.scheme.bits if self.scheme else layers) + table_weights * tables) // 8


def choose_quantization(flag: str | None, scheme: Scheme | None, dummy: bool) -> Quantization:
    if scheme is None:
        if flag and flag not in _ROUNDINGS:
            raise StartupError(f"--quantization is {flag}, but the model is not quantized: use int8 or int4")
        return Quantization(flag, None, _ROUNDINGS[flag], Code.UINT8) if flag else Quantization()
    if flag not in (None, scheme.quant_method):
        raise StartupError(f"--quantization is {flag}, but the model is {scheme.quant_method} already: drop the flag")
    if dummy:  # random weights of the checkpoint's width
        return Quantization(f"int{scheme.bits}", None, _ROUNDINGS[f"int{scheme.bits}"])
    if isinstance(scheme, CompressedTensors) and scheme.quantizes_activations:
        log.info("the checkpoint also quantizes activations; Octavo runs it weight-only and leaves them unrounded")
    return Quantization(scheme.quant_method, scheme)
