"""compressed-tensors: [outputs, inputs], as packed words, int8, FP8 or FP4. A scale serves a block of any shape."""

import math

import torch
from torch import Tensor

from octavo_runtime.errors import StartupError
from octavo_worker.checkpoint.loader import Tensors
from octavo_worker.checkpoint.quantization.floats import read_mxfp4, read_nvfp4, read_tensor_scale
from octavo_worker.checkpoint.quantization.layout import CodedLayer, Codes, unpack
from octavo_worker.checkpoint.quantization.schemes import CompressedTensors, CompressedWeights
from octavo_worker.kernels.interface import Code


def read_layer(
    scheme: CompressedTensors, checkpoint: Tensors, name: str, outputs: int, inputs: int
) -> CodedLayer | None:
    """None if that layer is stored dense."""
    is_packed = f"{name}.weight_packed" in checkpoint
    if not is_packed and f"{name}.weight_scale" not in checkpoint:
        return None
    if is_packed and _is_fp4(scheme, checkpoint, name=name, inputs=inputs):
        return _read_fp4(checkpoint, name=name, outputs=outputs, inputs=inputs)
    settings = _find_settings(scheme, checkpoint, name=name, outputs=outputs, inputs=inputs)
    block_height, block_width = settings.block(outputs, inputs)
    grid = _scale_grid(settings, outputs=outputs, inputs=inputs)
    scales = checkpoint.read(f"{name}.weight_scale", *checkpoint.shape(f"{name}.weight_scale")).reshape(grid)
    if is_packed:
        bits = settings.num_bits
        stored = checkpoint.read(f"{name}.weight_packed", outputs, _num_words(inputs, bits), dtypes=[torch.int32])
    else:
        bits = 8
        stored = checkpoint.read(f"{name}.weight", outputs, inputs, dtypes=[torch.int8, torch.float8_e4m3fn])
    if stored.dtype == torch.float8_e4m3fn:
        code = Code.FLOAT8
        zeros = torch.zeros(grid, dtype=torch.int16)
    else:  # our codes are unsigned, so both they and the zeros move up by half the range
        code = Code.UINT4 if bits == 4 else Code.UINT8
        zeros = _read_zeros(checkpoint, name=f"{name}.weight_zero_point", bits=bits, grid=grid) + 2 ** (bits - 1)

    def read(rows: slice) -> Codes:
        codes = unpack(stored[rows], bits)[:, :inputs] if is_packed else stored[rows].view(torch.uint8)
        if stored.dtype == torch.int8:
            codes = codes ^ 0x80  # adds 128; packed codes are stored unsigned already
        blocks = torch.arange(rows.start, rows.stop) // block_height
        return Codes(codes=codes, scales=scales[blocks], zeros=zeros[blocks])

    groups = _read_groups(checkpoint, name=f"{name}.weight_g_idx", inputs=inputs, group_size=block_width)
    return CodedLayer(code=code, scale_dtype=scales.dtype, groups=groups, read=read)


def _is_fp4(scheme: CompressedTensors, checkpoint: Tensors, name: str, inputs: int) -> bool:
    """Its codes are packed in bytes, where integers' are in words."""
    weights = (group.weights for group in scheme.config_groups.values())
    has_fp4 = any(each.type == "float" and each.num_bits == 4 for each in weights)
    return has_fp4 and checkpoint.shape(f"{name}.weight_packed")[1:] == (math.ceil(inputs / 2),)


def _read_fp4(checkpoint: Tensors, name: str, outputs: int, inputs: int) -> CodedLayer:
    weight = f"{name}.weight_packed"
    scale = f"{name}.weight_scale"
    if f"{name}.weight_global_scale" not in checkpoint:
        return read_mxfp4(checkpoint, weight=weight, scale=scale, outputs=outputs, inputs=inputs)
    factor = 1 / read_tensor_scale(checkpoint, f"{name}.weight_global_scale")
    return read_nvfp4(checkpoint, weight=weight, scale=scale, outputs=outputs, inputs=inputs, factor=factor)


def _num_words(codes: int, bits: int) -> int:
    return math.ceil(codes * bits / 32)


def _scale_grid(settings: CompressedWeights, outputs: int, inputs: int) -> tuple[int, int]:
    """How many scales a layer has, down and across."""
    block_height, block_width = settings.block(outputs, inputs)
    return math.ceil(outputs / block_height), math.ceil(inputs / block_width)


def _find_settings(
    scheme: CompressedTensors, checkpoint: Tensors, name: str, outputs: int, inputs: int
) -> CompressedWeights:
    """Those of the first config group that this layer's tensors fit."""
    shape = checkpoint.shape(f"{name}.weight_scale")
    for group in scheme.config_groups.values():
        settings = group.weights
        grid = _scale_grid(settings, outputs=outputs, inputs=inputs)
        is_one_scale = math.prod(shape) == math.prod(grid) == 1  # which files store in several shapes
        fits = shape == grid or is_one_scale
        if f"{name}.weight_packed" in checkpoint:
            fits &= checkpoint.shape(f"{name}.weight_packed")[1:] == (_num_words(inputs, settings.num_bits),)
        if fits and (settings.symmetric or f"{name}.weight_zero_point" in checkpoint):
            return settings
    raise StartupError(f"the tensors of {name}, with scales of {list(shape)}, fit no config group in config.json")


def _read_zeros(checkpoint: Tensors, name: str, bits: int, grid: tuple[int, int]) -> Tensor:
    """Signed, as the format means them. A symmetric layer need store none."""
    if name not in checkpoint:
        return torch.zeros(grid, dtype=torch.int16)
    stored = checkpoint.read(name, *checkpoint.shape(name), dtypes=[torch.int8, torch.int32])
    if stored.dtype == torch.int8 and stored.numel() == math.prod(grid):
        return stored.reshape(grid).short()
    rows, columns = grid
    words = checkpoint.read(name, _num_words(rows, bits), columns, dtypes=[torch.int32])  # packed along the outputs
    unsigned = unpack(words.T, bits).T[:rows]
    return unsigned.short().sub(2 ** (bits - 1))


def _read_groups(checkpoint: Tensors, name: str, inputs: int, group_size: int) -> Tensor:
    """Each input's group: from the act-order table, if there is one."""
    in_order = torch.arange(inputs) // group_size
    if name not in checkpoint:
        return in_order
    table = checkpoint.read(name, inputs, dtypes=[torch.int32, torch.int64]).long()
    num_groups = math.ceil(inputs / group_size)
    if table.max() >= num_groups:
        raise StartupError(f"tensor {name} names a group outside the {num_groups} that have scales")
    was_never_filled = table.min() < 0  # it starts as -1
    return in_order if was_never_filled else table
