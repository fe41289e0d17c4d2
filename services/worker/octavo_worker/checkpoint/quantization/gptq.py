"""GPTQ: words of [inputs, outputs] packed along the inputs, and with act-order, a table of each input's group."""

import torch

from octavo_runtime.errors import StartupError
from octavo_worker.checkpoint.loader import Checkpoint
from octavo_worker.checkpoint.quantization.layout import CodedLayer, Codes, unpack
from octavo_worker.checkpoint.quantization.schemes import Gptq
from octavo_worker.kernels.interface import Code

_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}


def read_layer(scheme: Gptq, checkpoint: Checkpoint, name: str, outputs: int, inputs: int) -> CodedLayer | None:
    if f"{name}.qweight" not in checkpoint:
        return None
    bits, count = scheme.bits, 1 if scheme.group_size < 0 else -(-inputs // scheme.group_size)
    if scheme.dynamic:
        bits = 8 if checkpoint.shape(f"{name}.qweight")[0] * 4 >= inputs else 4
        count = checkpoint.shape(f"{name}.scales")[0]
    words = checkpoint.read(f"{name}.qweight", -(-inputs * bits // 32), outputs, dtypes=[torch.int32])
    scales = checkpoint.read(f"{name}.scales", count, outputs).T
    zero_words = checkpoint.read(f"{name}.qzeros", count, -(-outputs * bits // 32), dtypes=[torch.int32])
    if scheme.checkpoint_format == "gptq":  # one was taken from each zero, and a zero of 0 borrowed from the next
        zero_words = zero_words + _ONE_IN_EACH_FIELD[bits]
    zeros = unpack(zero_words, bits).T
    if scheme.desc_act or scheme.dynamic or f"{name}.g_idx" in checkpoint:
        groups = checkpoint.read(f"{name}.g_idx", inputs, dtypes=[torch.int32, torch.int64]).long()
        if groups.min() < 0 or groups.max() >= count:
            raise StartupError(f"tensor {name}.g_idx names a group outside the {count} that have scales")
    else:
        groups = torch.arange(inputs) // (scheme.group_size if count > 1 else inputs)

    def read(rows: slice) -> Codes:
        return Codes(unpack(words[:, rows].T, bits)[:, :inputs], scales[rows], zeros[rows])

    return CodedLayer(Code.UINT4 if bits == 4 else Code.UINT8, scales.dtype, groups, read)
