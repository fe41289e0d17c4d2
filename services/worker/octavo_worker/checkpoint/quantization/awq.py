"""AWQ's GEMM layout: words of [inputs, outputs], each with eight outputs, the even ones first."""

import torch
from torch import Tensor

from octavo_worker.checkpoint.loader import Checkpoint
from octavo_worker.checkpoint.quantization.layout import CodedLayer, Codes, unpack
from octavo_worker.checkpoint.quantization.schemes import Awq
from octavo_worker.kernels.interface import Code


def _outputs(words: Tensor, rows: slice) -> Tensor:
    """[output, whatever the rows of `words` are]"""
    first = rows.start // 8
    fields = unpack(words[:, first : -(-rows.stop // 8)], 4).T.contiguous()
    in_order: Tensor = fields.unflatten(0, (-1, 2, 4)).transpose(1, 2).flatten(0, 2)
    return in_order[rows.start - 8 * first : rows.stop - 8 * first]


def read_layer(scheme: Awq, checkpoint: Checkpoint, name: str, outputs: int, inputs: int) -> CodedLayer | None:
    if f"{name}.qweight" not in checkpoint:
        return None
    size = scheme.group_size if scheme.group_size > 0 else inputs
    count, width = -(-inputs // size), -(-outputs // 8)
    words = checkpoint.read(f"{name}.qweight", inputs, width, dtypes=[torch.int32])
    zeros = checkpoint.read(f"{name}.qzeros", count, width, dtypes=[torch.int32])
    scales = checkpoint.read(f"{name}.scales", count, outputs).T

    def read(rows: slice) -> Codes:
        return Codes(_outputs(words, rows), scales[rows], _outputs(zeros, rows))

    return CodedLayer(Code.UINT4, scales.dtype, torch.arange(inputs) // size, read)
