"""The formats of 8-bit and 4-bit floats."""

import math

import torch
from torch import Tensor

from octavo_runtime.errors import StartupError
from octavo_worker.checkpoint.loader import DTYPES, LayerTensors
from octavo_worker.checkpoint.quantization.layout import CodedLayer, Codes
from octavo_worker.checkpoint.quantization.schemes import Fp8, ModelOpt, Mxfp4
from octavo_worker.kernels.interface import Code

NVFP4_GROUP_SIZE = 16
MXFP4_GROUP_SIZE = 32
_FP8_SCALE_TYPES = (*DTYPES.values(), torch.float8_e8m0fnu)


def read_fp8_layer(scheme: Fp8, layer: LayerTensors) -> CodedLayer | None:
    """[outputs, inputs], with a scale for each block, as DeepSeek and Qwen write it, or for the tensor."""
    for scale in (".weight_scale_inv", ".weight_scale"):  # both multiply the codes
        if scale in layer:
            return _read_fp8(layer, scale, block=scheme.weight_block_size)
    return None


def read_modelopt_layer(_: ModelOpt, layer: LayerTensors) -> CodedLayer | None:
    """NVIDIA's ModelOpt. A checkpoint may mix FP8 and NVFP4, and each layer's tensors tell which it is."""
    if ".weight_scale" not in layer:
        return None
    if ".weight_scale_2" not in layer:
        return _read_fp8(layer, ".weight_scale", block=None)
    return read_nvfp4(layer, ".weight", factor=read_tensor_scale(layer, ".weight_scale_2"))


def read_mxfp4_layer(_: Mxfp4, layer: LayerTensors) -> CodedLayer | None:
    """gpt-oss's: [outputs, blocks, 16] bytes of codes, and a power of two for each block."""
    if "_blocks" not in layer:
        return None
    grid = layer.outputs, -(-layer.inputs // MXFP4_GROUP_SIZE)
    blocks = layer.read("_blocks", *grid, MXFP4_GROUP_SIZE // 2, dtypes=[torch.uint8])
    exponents = layer.read("_scales", *grid, dtypes=[torch.uint8])
    return _fp4_layer(blocks.flatten(1), exponents.view(torch.float8_e8m0fnu), layer.inputs, MXFP4_GROUP_SIZE)


def _read_fp8(layer: LayerTensors, scale: str, block: tuple[int, int] | None) -> CodedLayer:
    """Without a `block`, there is one scale in all or one for each output."""
    outputs, inputs = layer.outputs, layer.inputs
    stored = layer.read(".weight", outputs, inputs, dtypes=[torch.float8_e4m3fn]).view(torch.uint8)
    shape = layer.shape(scale)
    height, width = block or (outputs if math.prod(shape) == 1 else 1, inputs)
    grid = math.ceil(outputs / height), math.ceil(inputs / width)
    if block is None and math.prod(shape) == grid[0]:  # files store these in several shapes
        scales = layer.read(scale, *shape, dtypes=_FP8_SCALE_TYPES).reshape(grid).float()
    else:
        scales = layer.read(scale, *grid, dtypes=_FP8_SCALE_TYPES).float()

    def read(rows: slice) -> Codes:
        ours = scales[torch.arange(rows.start, rows.stop) // height]
        return Codes(codes=stored[rows], scales=ours, zeros=torch.zeros_like(ours))

    return CodedLayer(code=Code.FLOAT8, scale_dtype=torch.float32, groups=torch.arange(inputs) // width, read=read)


def read_tensor_scale(layer: LayerTensors, ending: str) -> float:
    stored = layer.read(ending, *layer.shape(ending))
    if stored.numel() != 1 or not 0 < stored.item() < math.inf:
        raise StartupError(f"tensor {layer.name(ending)} must hold one positive number")
    return float(stored.item())


def read_nvfp4(layer: LayerTensors, weight: str, factor: float) -> CodedLayer:
    """`factor` multiplies all the layer's scales."""
    num_groups = math.ceil(layer.inputs / NVFP4_GROUP_SIZE)
    scales = layer.read(".weight_scale", layer.outputs, num_groups, dtypes=[torch.float8_e4m3fn])
    packed = layer.read(weight, layer.outputs, math.ceil(layer.inputs / 2), dtypes=[torch.uint8])
    return _fp4_layer(packed, scales, layer.inputs, NVFP4_GROUP_SIZE, factor)


def read_mxfp4(layer: LayerTensors, weight: str) -> CodedLayer:
    num_groups = math.ceil(layer.inputs / MXFP4_GROUP_SIZE)
    exponents = layer.read(".weight_scale", layer.outputs, num_groups, dtypes=[torch.uint8])
    packed = layer.read(weight, layer.outputs, math.ceil(layer.inputs / 2), dtypes=[torch.uint8])
    return _fp4_layer(packed, exponents.view(torch.float8_e8m0fnu), layer.inputs, MXFP4_GROUP_SIZE)


def _fp4_layer(packed: Tensor, scales: Tensor, inputs: int, group_size: int, factor: float = 1.0) -> CodedLayer:
    def read(rows: slice) -> Codes:
        pairs = packed[rows]
        codes = torch.stack([pairs & 0xF, pairs >> 4], dim=2).flatten(1)[:, :inputs]
        ours = scales[rows].float()
        return Codes(codes=codes, scales=ours, zeros=torch.zeros_like(ours), factor=factor)

    return CodedLayer(code=Code.FLOAT4, scale_dtype=torch.uint8, groups=torch.arange(inputs) // group_size, read=read)
