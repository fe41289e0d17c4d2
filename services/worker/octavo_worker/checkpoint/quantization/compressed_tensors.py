"""compressed-tensors: [outputs, inputs], as packed words, int8 or FP8. A scale serves a block of any shape."""

import math

import torch
from torch import Tensor

from octavo_runtime.errors import StartupError
from octavo_worker.checkpoint.loader import Checkpoint
from octavo_worker.checkpoint.quantization.layout import CodedLayer, Codes, unpack
from octavo_worker.checkpoint.quantization.schemes import CompressedTensors, CompressedWeights
from octavo_worker.kernels.interface import Code


def _scale_grid(weights: CompressedWeights, outputs: int, inputs: int) -> tuple[int, int]:
    height, width = weights.block(outputs, inputs)
    return -(-outputs // height), -(-inputs // width)


def _settings(
    scheme: CompressedTensors, checkpoint: Checkpoint, name: str, outputs: int, inputs: int
) -> CompressedWeights:
    """Those of the config group that this layer's tensors fit."""
    shape = checkpoint.shape(f"{name}.weight_scale")
    for group in scheme.config_groups.values():
        weights = group.weights
        grid = _scale_grid(weights, outputs, inputs)
        fits = shape == grid or math.prod(shape) == math.prod(grid) == 1
        if f"{name}.weight_packed" in checkpoint:
            fits &= checkpoint.shape(f"{name}.weight_packed")[1:] == (-(-inputs * weights.num_bits // 32),)
        if fits and (weights.symmetric or f"{name}.weight_zero_point" in checkpoint):
            return weights
    raise StartupError(f"the tensors of {name}, with scales of {list(shape)}, fit no config group in config.json")


def _zeros(checkpoint: Checkpoint, name: str, bits: int, grid: tuple[int, int]) -> Tensor:
    """Signed, as the format means them. A symmetric layer need store none."""
    if name not in checkpoint:
        return torch.zeros(grid, dtype=torch.int16)
    stored = checkpoint.read(name, *checkpoint.shape(name), dtypes=[torch.int8, torch.int32])
    if stored.dtype == torch.int8 and stored.numel() == math.prod(grid):
        return stored.reshape(grid).short()
    words = checkpoint.read(name, -(-grid[0] * bits // 32), grid[1], dtypes=[torch.int32])  # packed along the outputs
    return unpack(words.T, bits).T[: grid[0]].short().sub(2 ** (bits - 1))


def read_layer(
    scheme: CompressedTensors, checkpoint: Checkpoint, name: str, outputs: int, inputs: int
) -> CodedLayer | None:
    is_packed = f"{name}.weight_packed" in checkpoint
    if not is_packed and f"{name}.weight_scale" not in checkpoint:
        return None
    weights = _settings(scheme, checkpoint, name, outputs, inputs)
    (height, width), grid = weights.block(outputs, inputs), _scale_grid(weights, outputs, inputs)
    scales = checkpoint.read(f"{name}.weight_scale", *checkpoint.shape(f"{name}.weight_scale")).reshape(grid)
    bits = weights.num_bits if is_packed else 8
    if is_packed:
        stored = checkpoint.read(f"{name}.weight_packed", outputs, -(-inputs * bits // 32), dtypes=[torch.int32])
    else:
        stored = checkpoint.read(f"{name}.weight", outputs, inputs, dtypes=[torch.int8, torch.float8_e4m3fn])
    if stored.dtype == torch.float8_e4m3fn:
        code, zeros = Code.FLOAT8, torch.zeros(grid, dtype=torch.int16)
    else:  # our codes are unsigned, so both they and the zeros move up by half the range
        code = Code.UINT4 if bits == 4 else Code.UINT8
        zeros = _zeros(checkpoint, f"{name}.weight_zero_point", bits, grid) + 2 ** (bits - 1)

    groups = torch.arange(inputs) // width
    if f"{name}.weight_g_idx" in checkpoint:
        given = checkpoint.read(f"{name}.weight_g_idx", inputs, dtypes=[torch.int32, torch.int64]).long()
        if given.max() >= grid[1]:
            raise StartupError(f"tensor {name}.weight_g_idx names a group outside the {grid[1]} that have scales")
        groups = groups if given.min() < 0 else given  # -1 is a table that was never filled

    def read(rows: slice) -> Codes:
        codes = unpack(stored[rows], bits)[:, :inputs] if is_packed else stored[rows].view(torch.uint8)
        blocks = torch.arange(rows.start, rows.stop) // height
        return Codes(codes ^ 0x80 if stored.dtype == torch.int8 else codes, scales[blocks], zeros[blocks])

    return CodedLayer(code, scales.dtype, groups, read)
