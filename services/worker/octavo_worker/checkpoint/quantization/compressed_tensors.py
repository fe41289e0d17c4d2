"""compressed-tensors: [outputs, inputs], as packed words, int8, FP8 or FP4. A scale serves a block of any shape."""

import math

import torch
from torch import Tensor

from octavo_runtime.errors import StartupError
from octavo_worker.checkpoint.loader import LayerTensors
from octavo_worker.checkpoint.quantization.floats import read_mxfp4, read_nvfp4, read_tensor_scale
from octavo_worker.checkpoint.quantization.layout import CodedLayer, Codes, unpack
from octavo_worker.checkpoint.quantization.schemes import CompressedTensors, CompressedWeights
from octavo_worker.kernels.interface import Code


def read_layer(scheme: CompressedTensors, layer: LayerTensors) -> CodedLayer | None:
    is_packed = ".weight_packed" in layer
    if not is_packed and ".weight_scale" not in layer:
        return None
    if is_packed and _is_fp4(scheme, layer):
        if ".weight_global_scale" not in layer:
            return read_mxfp4(layer, ".weight_packed")
        return read_nvfp4(layer, ".weight_packed", factor=1 / read_tensor_scale(layer, ".weight_global_scale"))
    outputs, inputs = layer.outputs, layer.inputs
    settings = _find_settings(scheme, layer)
    block_height, block_width = settings.block(outputs, inputs)
    grid = _scale_grid(settings, layer)
    scales = layer.read(".weight_scale", *layer.shape(".weight_scale")).reshape(grid)
    if is_packed:
        bits = settings.num_bits
        stored = layer.read(".weight_packed", outputs, _num_words(inputs, bits), dtypes=[torch.int32])
    else:
        bits = 8
        stored = layer.read(".weight", outputs, inputs, dtypes=[torch.int8, torch.float8_e4m3fn])
    if stored.dtype == torch.float8_e4m3fn:
        code = Code.FLOAT8
        zeros = torch.zeros(grid, dtype=torch.int16)
    else:  # our codes are unsigned, so both they and the zeros move up by half the range
        code = Code.UINT4 if bits == 4 else Code.UINT8
        zeros = _read_zeros(layer, bits=bits, grid=grid) + 2 ** (bits - 1)

    def read(rows: slice) -> Codes:
        codes = unpack(stored[rows], bits)[:, :inputs] if is_packed else stored[rows].view(torch.uint8)
        if stored.dtype == torch.int8:
            codes = codes ^ 0x80  # adds 128; packed codes are stored unsigned already
        blocks = torch.arange(rows.start, rows.stop) // block_height
        return Codes(codes=codes, scales=scales[blocks], zeros=zeros[blocks])

    return CodedLayer(code=code, scale_dtype=scales.dtype, groups=_read_groups(layer, block_width), read=read)


def _is_fp4(scheme: CompressedTensors, layer: LayerTensors) -> bool:
    """Its codes are packed in bytes, where integers' are in words."""
    weights = (group.weights for group in scheme.config_groups.values())
    has_fp4 = any(each.type == "float" and each.num_bits == 4 for each in weights)
    return has_fp4 and layer.shape(".weight_packed")[1:] == (math.ceil(layer.inputs / 2),)


def _num_words(codes: int, bits: int) -> int:
    return math.ceil(codes * bits / 32)


def _scale_grid(settings: CompressedWeights, layer: LayerTensors) -> tuple[int, int]:
    """How many scales a layer has, down and across."""
    block_height, block_width = settings.block(layer.outputs, layer.inputs)
    return math.ceil(layer.outputs / block_height), math.ceil(layer.inputs / block_width)


def _find_settings(scheme: CompressedTensors, layer: LayerTensors) -> CompressedWeights:
    """Those of the first config group that this layer's tensors fit."""
    shape = layer.shape(".weight_scale")
    for group in scheme.config_groups.values():
        settings = group.weights
        grid = _scale_grid(settings, layer)
        is_one_scale = math.prod(shape) == math.prod(grid) == 1  # which files store in several shapes
        fits = shape == grid or is_one_scale
        if ".weight_packed" in layer:
            fits &= layer.shape(".weight_packed")[1:] == (_num_words(layer.inputs, settings.num_bits),)
        if fits and (settings.symmetric or ".weight_zero_point" in layer):
            return settings
    name = layer.stored.name
    raise StartupError(f"the tensors of {name}, with scales of {list(shape)}, fit no config group in config.json")


def _read_zeros(layer: LayerTensors, bits: int, grid: tuple[int, int]) -> Tensor:
    """Signed, as the format means them. A symmetric layer need store none."""
    ending = ".weight_zero_point"
    if ending not in layer:
        return torch.zeros(grid, dtype=torch.int16)
    stored = layer.read(ending, *layer.shape(ending), dtypes=[torch.int8, torch.int32])
    if stored.dtype == torch.int8 and stored.numel() == math.prod(grid):
        return stored.reshape(grid).short()
    rows, columns = grid
    words = layer.read(ending, _num_words(rows, bits), columns, dtypes=[torch.int32])  # packed along the outputs
    unsigned = unpack(words.T, bits).T[:rows]
    return unsigned.short().sub(2 ** (bits - 1))


def _read_groups(layer: LayerTensors, group_size: int) -> Tensor:
    """Each input's group: from the act-order table, if there is one."""
    ending = ".weight_g_idx"
    in_order = torch.arange(layer.inputs) // group_size
    if ending not in layer:
        return in_order
    table = layer.read(ending, layer.inputs, dtypes=[torch.int32, torch.int64]).long()
    num_groups = math.ceil(layer.inputs / group_size)
    if table.max() >= num_groups:
        raise StartupError(f"tensor {layer.name(ending)} names a group outside the {num_groups} that have scales")
    was_never_filled = table.min() < 0  # it starts as -1
    return in_order if was_never_filled else table
