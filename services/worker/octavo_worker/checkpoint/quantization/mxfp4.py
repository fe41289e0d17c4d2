"""gpt-oss's MXFP4: [outputs, blocks, 16] bytes of codes, and a power of two for each block."""

import torch

from octavo_worker.checkpoint.loader import Tensors
from octavo_worker.checkpoint.quantization.floats import MXFP4_GROUP_SIZE, mxfp4_layer
from octavo_worker.checkpoint.quantization.layout import CodedLayer
from octavo_worker.checkpoint.quantization.schemes import Mxfp4


def read_layer(scheme: Mxfp4, checkpoint: Tensors, name: str, outputs: int, inputs: int) -> CodedLayer | None:
    """None if that layer is stored dense."""
    if f"{name}_blocks" not in checkpoint:
        return None
    grid = outputs, -(-inputs // MXFP4_GROUP_SIZE)
    blocks = checkpoint.read(f"{name}_blocks", *grid, MXFP4_GROUP_SIZE // 2, dtypes=[torch.uint8])
    exponents = checkpoint.read(f"{name}_scales", *grid, dtypes=[torch.uint8])
    return mxfp4_layer(blocks.flatten(1), exponents=exponents, inputs=inputs)
