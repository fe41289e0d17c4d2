"""GPTQ: words of [inputs, outputs] packed along the inputs, and with act-order, a table of each input's group."""

import math

import torch
from torch import Tensor

from octavo_runtime.errors import StartupError
from octavo_worker.checkpoint.loader import LayerTensors
from octavo_worker.checkpoint.quantization.layout import CodedLayer, Codes, unpack
from octavo_worker.checkpoint.quantization.schemes import Gptq
from octavo_worker.kernels.interface import Code

_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}


def read_layer(scheme: Gptq, layer: LayerTensors) -> CodedLayer | None:
    if ".qweight" not in layer:
        return None
    outputs, inputs = layer.outputs, layer.inputs
    if scheme.dynamic:  # layers may differ from the scheme, so this one's shapes must tell
        has_a_byte_for_each_input = layer.shape(".qweight")[0] * 4 >= inputs
        bits = 8 if has_a_byte_for_each_input else 4
        num_groups = layer.shape(".scales")[0]
    else:
        bits = scheme.bits
        num_groups = math.ceil(inputs / scheme.group_size) if scheme.group_size > 0 else 1
    words = layer.read(".qweight", math.ceil(inputs * bits / 32), outputs, dtypes=[torch.int32])
    scales = layer.read(".scales", num_groups, outputs).T
    zero_words = layer.read(".qzeros", num_groups, math.ceil(outputs * bits / 32), dtypes=[torch.int32])
    if scheme.checkpoint_format == "gptq":
        # Version 1 stores each zero less one. Add to whole words, since a zero of 0 borrowed from the next field.
        zero_words = zero_words + _ONE_IN_EACH_FIELD[bits]
    zeros = unpack(zero_words, bits).T

    def read(rows: slice) -> Codes:
        return Codes(codes=unpack(words[:, rows].T, bits)[:, :inputs], scales=scales[rows], zeros=zeros[rows])

    code = Code.UINT4 if bits == 4 else Code.UINT8
    return CodedLayer(code, scale_dtype=scales.dtype, groups=_read_groups(scheme, layer, num_groups), read=read)


def _read_groups(scheme: Gptq, layer: LayerTensors, num_groups: int) -> Tensor:
    """Each input's group. Only groups that are in order and of the scheme's size need no table."""
    if not (scheme.desc_act or scheme.dynamic or ".g_idx" in layer):
        return torch.arange(layer.inputs) // (scheme.group_size if num_groups > 1 else layer.inputs)
    groups = layer.read(".g_idx", layer.inputs, dtypes=[torch.int32, torch.int64]).long()
    if groups.min() < 0 or groups.max() >= num_groups:
        raise StartupError(f"tensor {layer.name('.g_idx')} names a group outside the {num_groups} that have scales")
    return groups
