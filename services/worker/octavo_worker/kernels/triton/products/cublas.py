"""Large products through cuBLASLt, which is faster there than our tiles."""

import torch
from torch import Tensor
from torch.nn.functional import ScalingType, scaled_mm

from octavo_worker.kernels.interface import Matrix
from octavo_worker.kernels.triton.launch import cdiv
from octavo_worker.kernels.triton.products import codes, fp8, packing
from octavo_worker.kernels.triton.products.operands import Fp8Matrix, num_columns, weights_of

_EXPANDED_CHANNELS = 64  # by one program


def forbid_splitting() -> None:
    """For the whole process. cuBLAS would split the sum over the inputs as the number of rows suggests."""
    if torch.backends.cuda.preferred_blas_library() != torch._C._BlasBackend.Cublaslt:  # setting it prints a warning
        torch.backends.cuda.preferred_blas_library("cublaslt")
    # The pair is whether to add in 16 bits, and whether to split.
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = (False, False)
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = (False, False)


def linear(x: Tensor, matrix: Matrix) -> Tensor:
    if isinstance(matrix, Fp8Matrix):
        out = _in_fp8(x, matrix)
    else:
        out = torch.nn.functional.linear(x, _expanded(matrix, x.dtype) if matrix.coding else matrix.data)
    return out if matrix.bias is None else out.add_(matrix.bias)


def _expanded(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    out = matrix.data.new_empty(matrix.outputs, num_columns(matrix), dtype=dtype)
    grid = cdiv(matrix.outputs, _EXPANDED_CHANNELS), cdiv(out.shape[1], packing.BLOCK)
    codes.expand_matrix[grid](out=out, weights=weights_of(matrix), CHANNELS=_EXPANDED_CHANNELS)
    return out


def _in_fp8(x: Tensor, matrix: Fp8Matrix) -> Tensor:
    assert matrix.scales is not None
    rounded = fp8.rounded(x, is_for_library=True)
    has_blocks = matrix.block_scales is not None
    return scaled_mm(
        mat_a=rounded.data,
        mat_b=fp8.stored_values(matrix).T,
        scale_a=rounded.scales.T,
        scale_recipe_a=ScalingType.BlockWise1x128,
        scale_b=matrix.scales[..., 0] if matrix.block_scales is None else matrix.block_scales.T,
        scale_recipe_b=ScalingType.BlockWise128x128 if has_blocks else ScalingType.BlockWise1x128,
        output_dtype=x.dtype,
    )
