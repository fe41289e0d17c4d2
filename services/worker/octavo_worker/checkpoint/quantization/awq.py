"""AWQ's GEMM layout: words of [inputs, outputs], each with eight outputs, the even ones first."""

import math

import torch
from torch import Tensor

from octavo_worker.checkpoint.loader import LayerTensors
from octavo_worker.checkpoint.quantization.layout import CodedLayer, Codes, unpack
from octavo_worker.checkpoint.quantization.schemes import Awq
from octavo_worker.kernels.interface import Code

_CODES_PER_WORD = 8


def _unpack_outputs(words: Tensor, outputs: slice) -> Tensor:
    """Some outputs' codes, from [n, words] to [outputs, n]."""
    first_word = outputs.start // _CODES_PER_WORD
    stop_word = math.ceil(outputs.stop / _CODES_PER_WORD)
    fields = unpack(words[:, first_word:stop_word], bits=4).T.contiguous()
    # A word holds outputs 0, 2, 4, 6, 1, 3, 5, 7: interleave its halves.
    in_order: Tensor = fields.unflatten(0, (-1, 2, 4)).transpose(1, 2).flatten(0, 2)
    first_output = first_word * _CODES_PER_WORD
    return in_order[outputs.start - first_output : outputs.stop - first_output]


def read_layer(scheme: Awq, layer: LayerTensors) -> CodedLayer | None:
    if ".qweight" not in layer:
        return None
    group_size = scheme.group_size if scheme.group_size > 0 else layer.inputs
    num_groups = math.ceil(layer.inputs / group_size)
    num_words = math.ceil(layer.outputs / _CODES_PER_WORD)
    words = layer.read(".qweight", layer.inputs, num_words, dtypes=[torch.int32])
    zero_words = layer.read(".qzeros", num_groups, num_words, dtypes=[torch.int32])
    scales = layer.read(".scales", num_groups, layer.outputs).T

    def read(rows: slice) -> Codes:
        return Codes(codes=_unpack_outputs(words, rows), scales=scales[rows], zeros=_unpack_outputs(zero_words, rows))

    return CodedLayer(Code.UINT4, scale_dtype=scales.dtype, groups=torch.arange(layer.inputs) // group_size, read=read)
