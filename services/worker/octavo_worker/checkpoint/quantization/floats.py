"""The formats of 8-bit and 4-bit floats. Each reader gives None for a layer that is stored dense."""

import math

import torch
from torch import Tensor

from octavo_runtime.errors import StartupError
from octavo_worker.checkpoint.loader import DTYPES, Tensors
from octavo_worker.checkpoint.quantization.layout import CodedLayer, Codes
from octavo_worker.checkpoint.quantization.schemes import Fp8, ModelOpt, Mxfp4
from octavo_worker.kernels.interface import Code

NVFP4_GROUP_SIZE = 16
MXFP4_GROUP_SIZE = 32
_FP8_SCALE_TYPES = (*DTYPES.values(), torch.float8_e8m0fnu)


def read_fp8_layer(scheme: Fp8, checkpoint: Tensors, name: str, outputs: int, inputs: int) -> CodedLayer | None:
    """[outputs, inputs], with a scale for each block, as DeepSeek and Qwen write it, or for the tensor."""
    for scale in (f"{name}.weight_scale_inv", f"{name}.weight_scale"):  # both multiply the codes
        if scale in checkpoint:
            return _read_fp8(checkpoint, f"{name}.weight", scale, outputs, inputs, block=scheme.weight_block_size)
    return None


def read_modelopt_layer(_: ModelOpt, checkpoint: Tensors, name: str, outputs: int, inputs: int) -> CodedLayer | None:
    """NVIDIA's ModelOpt. A checkpoint may mix FP8 and NVFP4, and each layer's tensors tell which it is."""
    weight = f"{name}.weight"
    scale = f"{name}.weight_scale"
    if scale not in checkpoint:
        return None
    if f"{name}.weight_scale_2" not in checkpoint:
        return _read_fp8(checkpoint, weight=weight, scale=scale, outputs=outputs, inputs=inputs, block=None)
    factor = read_tensor_scale(checkpoint, f"{name}.weight_scale_2")
    return read_nvfp4(checkpoint, weight=weight, scale=scale, outputs=outputs, inputs=inputs, factor=factor)


def read_mxfp4_layer(_: Mxfp4, checkpoint: Tensors, name: str, outputs: int, inputs: int) -> CodedLayer | None:
    """gpt-oss's: [outputs, blocks, 16] bytes of codes, and a power of two for each block."""
    if f"{name}_blocks" not in checkpoint:
        return None
    grid = outputs, -(-inputs // MXFP4_GROUP_SIZE)
    blocks = checkpoint.read(f"{name}_blocks", *grid, MXFP4_GROUP_SIZE // 2, dtypes=[torch.uint8])
    exponents = checkpoint.read(f"{name}_scales", *grid, dtypes=[torch.uint8])
    return _mxfp4_layer(blocks.flatten(1), exponents=exponents, inputs=inputs)


def _read_fp8(
    checkpoint: Tensors, weight: str, scale: str, outputs: int, inputs: int, block: tuple[int, int] | None
) -> CodedLayer:
    """Without a `block`, there is one scale in all or one for each output."""
    stored = checkpoint.read(weight, outputs, inputs, dtypes=[torch.float8_e4m3fn]).view(torch.uint8)
    shape = checkpoint.shape(scale)
    height, width = block or (outputs if math.prod(shape) == 1 else 1, inputs)
    grid = math.ceil(outputs / height), math.ceil(inputs / width)
    if block is None and math.prod(shape) == grid[0]:  # files store these in several shapes
        scales = checkpoint.read(scale, *shape, dtypes=_FP8_SCALE_TYPES).reshape(grid).float()
    else:
        scales = checkpoint.read(scale, *grid, dtypes=_FP8_SCALE_TYPES).float()

    def read(rows: slice) -> Codes:
        ours = scales[torch.arange(rows.start, rows.stop) // height]
        return Codes(codes=stored[rows], scales=ours, zeros=torch.zeros_like(ours))

    return CodedLayer(code=Code.FLOAT8, scale_dtype=torch.float32, groups=torch.arange(inputs) // width, read=read)


def read_tensor_scale(checkpoint: Tensors, name: str) -> float:
    stored = checkpoint.read(name, *checkpoint.shape(name))
    if stored.numel() != 1 or not 0 < stored.item() < math.inf:
        raise StartupError(f"tensor {name} must hold one positive number")
    return float(stored.item())


def read_nvfp4(checkpoint: Tensors, weight: str, scale: str, outputs: int, inputs: int, factor: float) -> CodedLayer:
    """`factor` multiplies all the layer's scales."""
    scales = checkpoint.read(scale, outputs, math.ceil(inputs / NVFP4_GROUP_SIZE), dtypes=[torch.float8_e4m3fn])
    packed = checkpoint.read(weight, outputs, math.ceil(inputs / 2), dtypes=[torch.uint8])
    return _fp4_layer(packed, scales=scales, groups=torch.arange(inputs) // NVFP4_GROUP_SIZE, factor=factor)


def read_mxfp4(checkpoint: Tensors, weight: str, scale: str, outputs: int, inputs: int) -> CodedLayer:
    exponents = checkpoint.read(scale, outputs, math.ceil(inputs / MXFP4_GROUP_SIZE), dtypes=[torch.uint8])
    packed = checkpoint.read(weight, outputs, math.ceil(inputs / 2), dtypes=[torch.uint8])
    return _mxfp4_layer(packed, exponents=exponents, inputs=inputs)


def _mxfp4_layer(packed: Tensor, exponents: Tensor, inputs: int) -> CodedLayer:
    scales = exponents.view(torch.float8_e8m0fnu)
    return _fp4_layer(packed, scales=scales, groups=torch.arange(inputs) // MXFP4_GROUP_SIZE, factor=1.0)


def _fp4_layer(packed: Tensor, scales: Tensor, groups: Tensor, factor: float) -> CodedLayer:
    def read(rows: slice) -> Codes:
        pairs = packed[rows]
        codes = torch.stack([pairs & 0xF, pairs >> 4], dim=2).flatten(1)[:, : len(groups)]
        ours = scales[rows].float()
        return Codes(codes=codes, scales=ours, zeros=torch.zeros_like(ours), factor=factor)

    return CodedLayer(code=Code.FLOAT4, scale_dtype=torch.uint8, groups=groups, read=read)
