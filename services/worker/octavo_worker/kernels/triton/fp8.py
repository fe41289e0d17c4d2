"""Products in FP8, through torch's `scaled_mm`. Each token is rounded with a scale of its own, never the batch's."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import ScalingType, scaled_mm

from octavo_worker.kernels.interface import Code, Matrix
from octavo_worker.kernels.triton import codes

MIN_ROWS = 65  # a smaller step is bound by memory, so rounding its activations would gain nothing
_LARGEST = tl.constexpr(torch.finfo(torch.float8_e4m3fn).max)
_BLOCK = tl.constexpr(codes.BLOCK)
_PLANES = tl.constexpr(32 // Code.FLOAT8.bits)


@dataclass(frozen=True, kw_only=True)
class RowScaled(Matrix):
    """FP8 weights that `scaled_mm` can take."""

    row_scales: Tensor  # [1, outputs] float32


def as_row_scaled(matrix: Matrix) -> Matrix:
    """The matrix as it is, unless it has one scale for each row, and a height that `scaled_mm` takes."""
    coding = matrix.coding
    if not coding or coding.code is not Code.FLOAT8 or not coding.has_row_scales or matrix.outputs % 16:
        return matrix
    assert matrix.scales is not None
    return RowScaled(**vars(matrix), row_scales=matrix.scales[:, 0, 0].float().contiguous()[None, :])


def linear(x: Tensor, weight: RowScaled) -> Tensor:
    weights = weight.data.flatten(1).view(torch.float8_e4m3fn)
    rounded = weights.new_empty(len(x), weights.shape[1])
    scales = x.new_empty(len(x), 1, dtype=torch.float32)
    block = triton.next_power_of_2(weights.shape[1])  # one program holds a whole row
    round_tokens[(len(x),)](
        out=rounded,
        scales=scales,
        x=x,
        INPUTS=x.shape[1],
        WIDTH=weights.shape[1],
        PADDED=block,
        num_warps=min(max(block // 512, 1), 16),
    )
    # Always in bfloat16: asked for float16 with no bias, torch's CUTLASS kernel writes it anyway (pytorch#187569).
    product = scaled_mm(
        mat_a=rounded,
        mat_b=weights.T,
        scale_a=scales,
        scale_recipe_a=ScalingType.RowWise,
        scale_b=weight.row_scales,
        scale_recipe_b=ScalingType.RowWise,
        bias=None if weight.bias is None else weight.bias.bfloat16(),
        output_dtype=torch.bfloat16,
    )
    return product.to(x.dtype)


@triton.jit
def round_tokens(
    out: tl.tensor, scales: tl.tensor, x: tl.tensor, INPUTS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr
) -> None:
    """The columns are written in the order of the weights' bytes (see `codes`), which leaves the product the same."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, PADDED)
    values = tl.load(x + row * INPUTS + columns, columns < INPUTS, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)) / _LARGEST, 1e-30)
    rounded = (values * (1 / scale)).to(out.dtype.element_ty)
    planes = tl.reshape(rounded, (PADDED // _BLOCK, _PLANES, _BLOCK // _PLANES))
    tl.store(out + row * WIDTH + columns, tl.reshape(tl.permute(planes, (0, 2, 1)), (PADDED,)), columns < WIDTH)
    tl.store(scales + row, scale)
