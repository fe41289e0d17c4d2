"""The formats of 8-bit and 4-bit floats."""

import math

import torch
from torch import Tensor

from octavo_runtime.errors import StartupError
from octavo_worker.checkpoint.loader import DTYPES, LayerTensors
from octavo_worker.checkpoint.quantization.layout import CodedLayer, Codes
from octavo_worker.checkpoint.quantization.schemes import MXFP4, NVFP4, Fp8, ModelOpt, Mxfp4
from octavo_worker.kernels.interface import Code

_FP8_SCALE_TYPES = (*DTYPES.values(), torch.float8_e8m0fnu)
_SCALES = (".weight_scale_inv", ".weight_scale", ".scale")  # each multiplies the codes


def read_layer(scheme: Fp8 | ModelOpt, layer: LayerTensors) -> CodedLayer | None:
    """As DeepSeek, Qwen and ModelOpt write. They may mix FP8, NVFP4 and MXFP4, and a layer's tensors tell which."""
    scale = next((ending for ending in _SCALES if ending in layer), None)
    if scale is None:
        return None
    if ".weight_scale_2" in layer:
        return read_nvfp4(layer, ".weight", factor=read_tensor_scale(layer, ".weight_scale_2"))
    if isinstance(scheme, ModelOpt):
        return _read_fp8(layer, scale, block=None)
    if layer.shape(".weight") == (layer.outputs, layer.inputs // 2):
        return read_mxfp4(layer, ".weight", scale)
    return _read_fp8(layer, scale, block=scheme.weight_block_size)


def read_mxfp4_layer(_: Mxfp4, layer: LayerTensors) -> CodedLayer | None:
    """gpt-oss's: [outputs, blocks, 16] bytes of codes, and a power of two for each block."""
    if "_blocks" not in layer:
        return None
    grid = layer.outputs, -(-layer.inputs // MXFP4.columns)
    blocks = layer.read("_blocks", *grid, MXFP4.columns // 2, dtypes=[torch.uint8])
    exponents = layer.read("_scales", *grid, dtypes=[torch.uint8])
    return _fp4_layer(blocks.flatten(1), exponents.view(torch.float8_e8m0fnu), layer.inputs, MXFP4.columns)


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
    num_groups = math.ceil(layer.inputs / NVFP4.columns)
    scales = layer.read(".weight_scale", layer.outputs, num_groups, dtypes=[torch.float8_e4m3fn])
    packed = layer.read(weight, layer.outputs, math.ceil(layer.inputs / 2), dtypes=[torch.uint8])
    return _fp4_layer(packed, scales, layer.inputs, NVFP4.columns, factor)


def read_mxfp4(layer: LayerTensors, weight: str, scale: str = ".weight_scale") -> CodedLayer:
    num_groups = math.ceil(layer.inputs / MXFP4.columns)
    exponents = layer.read(scale, layer.outputs, num_groups, dtypes=[torch.uint8, torch.float8_e8m0fnu])
    packed = layer.read(weight, layer.outputs, math.ceil(layer.inputs / 2), dtypes=[torch.uint8, torch.int8])
    return _fp4_layer(packed.view(torch.uint8), exponents.view(torch.float8_e8m0fnu), layer.inputs, MXFP4.columns)


def _fp4_layer(packed: Tensor, scales: Tensor, inputs: int, group_size: int, factor: float = 1.0) -> CodedLayer:
    def read(rows: slice) -> Codes:
        pairs = packed[rows]
        codes = torch.stack([pairs & 0xF, pairs >> 4], dim=2).flatten(1)[:, :inputs]
        ours = scales[rows].float()
        return Codes(codes=codes, scales=ours, zeros=torch.zeros_like(ours), factor=factor)

    return CodedLayer(code=Code.FLOAT4, scale_dtype=torch.uint8, groups=torch.arange(inputs) // group_size, read=read)
