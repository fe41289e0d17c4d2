"""Which quantization a worker runs with, from its flag and its checkpoint."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from octavo_runtime.errors import StartupError
from octavo_worker.checkpoint.loader import LayerTensors
from octavo_worker.checkpoint.quantization import awq, compressed_tensors, floats, gptq
from octavo_worker.checkpoint.quantization.layout import CodedLayer
from octavo_worker.checkpoint.quantization.rounding import bits_per_weight
from octavo_worker.checkpoint.quantization.schemes import Scheme
from octavo_worker.kernels.interface import Code

log = logging.getLogger(__name__)

_READERS: dict[str, Callable[[Any, LayerTensors], CodedLayer | None]] = {
    "gptq": gptq.read_layer,
    "awq": awq.read_layer,
    "compressed-tensors": compressed_tensors.read_layer,
    "fp8": floats.read_layer,
    "modelopt": floats.read_layer,
    "mxfp4": floats.read_mxfp4_layer,
}
_BITS_WITH_SCALES = {4: 4.25, 8: 8}  # of a weight, in the leanest formats
_ROUNDINGS = {"int8": Code.UINT8, "int4": Code.UINT4, "fp8": Code.FLOAT8}


class ParameterCounts(NamedTuple):
    """Of a model's matrices, which is nearly all. Each may be quantized in its own way."""

    by_layer: dict[str, int]  # by the name of each stored layer
    tables: int
    plain: dict[str, torch.dtype]  # those layers that stay as they are stored, dense or in FP8, by the config's word

    @property
    def total(self) -> int:
        return sum(self.by_layer.values()) + self.tables


@dataclass(frozen=True)
class Quantization:
    name: str = ""
    scheme: Scheme | None = None  # of a checkpoint that is quantized already
    layers: Code | None = None  # what dense layers are rounded to
    tables: Code | None = None  # and the embedding and the head
    has_fp8_activations: bool = False  # a device may round them, for its products with FP8 weights

    def read_layer(self, layer: LayerTensors) -> CodedLayer | None:
        """None if that layer is stored dense."""
        return _READERS[self.name](self.scheme, layer) if self.scheme else None

    def weight_bytes(self, counts: ParameterCounts, itemsize: int) -> int:
        """Roughly."""

        def bits(rounding: Code | None) -> float:
            return 8 * itemsize if rounding is None else bits_per_weight(rounding)

        def layer_bits(name: str) -> float:
            form = self.scheme.format_of(name) if self.scheme else None
            if dtype := counts.plain.get(name):
                is_fp8 = dtype == torch.float8_e4m3fn or (form and form.code == Code.FLOAT8)
                return 8 if is_fp8 else bits(None)
            return _BITS_WITH_SCALES[form.code.bits] if form else bits(self.layers)

        of_layers = sum(count * layer_bits(name) for name, count in counts.by_layer.items())
        return int(of_layers + counts.tables * bits(self.tables)) // 8


def choose_quantization(flag: str | None, scheme: Scheme | None) -> Quantization:
    if scheme is None:
        if not flag:
            return Quantization()
        if flag not in _ROUNDINGS:
            raise StartupError(f"--quantization is {flag}, but the model is not quantized: use int8, int4 or fp8")
        return Quantization(name=flag, layers=_ROUNDINGS[flag], tables=Code.UINT8, has_fp8_activations=flag == "fp8")
    if flag not in (None, scheme.quant_method):
        raise StartupError(f"--quantization is {flag}, but the model is {scheme.quant_method} already: drop the flag")
    if others := ", ".join(sorted(scheme.activation_types - {"fp8"})):
        log.info("the checkpoint also quantizes activations to %s; Octavo leaves those unrounded", others)
    return Quantization(name=scheme.quant_method, scheme=scheme, has_fp8_activations="fp8" in scheme.activation_types)
