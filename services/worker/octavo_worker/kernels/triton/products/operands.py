"""A matrix as the products' kernels take it."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from octavo_worker.kernels.interface import Matrix
from octavo_worker.kernels.triton.launch import ABSENT, constant

DENSE = constant(-1)  # in place of a code


@dataclass(frozen=True, kw_only=True)
class Fp8Matrix(Matrix):
    """FP8 weights for the FP8 tensor cores, with a scale for each 128 inputs."""

    # If each 128 outputs also share their scales: [outputs / 128, inputs / 128, padded to a multiple of 4].
    block_scales: Tensor | None


class Buckets(NamedTuple):
    """A step's slots, by expert."""

    counts: Tensor  # [the model's experts] int32: each bucket's slots. Entries after the last bucket are unused.
    slots: Tensor  # [local experts, tokens] int32


class Weights(NamedTuple):
    """The sizes are not compiled in, so a model's matrices share their kernels."""

    data: tl.tensor
    scales: tl.tensor
    bias: tl.tensor
    outputs: int
    inputs: int  # its columns, which an order may make more or fewer than the layer's inputs
    data_stride: int  # from one expert to the next
    scales_stride: int
    CODE: tl.constexpr
    GROUP_SIZE: tl.constexpr
    HAS_BIAS: tl.constexpr
    HAS_ROW_SCALES: tl.constexpr
    HAS_BLOCK_SCALES: tl.constexpr


class Inputs(NamedTuple):
    """What the weights multiply."""

    data: tl.tensor
    scales: tl.tensor = ABSENT  # of FP8 values
    scales_stride: int = 0  # always a multiple of 16, so it compiles nothing anew
    IS_FP8: tl.constexpr = constant(False)


class Rows(NamedTuple):
    """Those of one tile."""

    of_inputs: tl.tensor
    of_outputs: tl.tensor
    exist: tl.tensor
    expert: tl.tensor = 0
    first: tl.tensor = 0  # with descriptors, TMA loads the inputs from here on


def num_columns(matrix: Matrix) -> int:
    coding = matrix.coding
    return matrix.inputs if coding is None or coding.order is None else coding.order.shape[-1]


def kind_of(matrix: Matrix) -> Hashable:
    """Matrices of one kind go through the same compiled code in the same way."""
    coding = matrix.coding and (matrix.coding.code, matrix.coding.group_size, matrix.coding.has_row_scales)
    fp8_scales = matrix.block_scales is None if isinstance(matrix, Fp8Matrix) else None
    return matrix.outputs, num_columns(matrix), matrix.bias is None, coding, fp8_scales


def _with_known_alignment(size: int) -> int | tl.constexpr:
    """Of a size that is not compiled in, Triton knows only whether 16 divides it. Wide loads need just 8."""
    return size if size % 16 == 0 else constant(size)


def weights_of(matrix: Matrix, is_stack: bool = False) -> Weights:
    coding = matrix.coding
    return Weights(
        data=matrix.data,
        scales=ABSENT if matrix.scales is None else matrix.scales,
        bias=ABSENT if matrix.bias is None else matrix.bias,
        outputs=matrix.outputs,
        inputs=_with_known_alignment(num_columns(matrix)),
        data_stride=_with_known_alignment(matrix.data.stride(0)) if is_stack else 0,
        scales_stride=matrix.scales.stride(0) if is_stack and matrix.scales is not None else 0,
        CODE=constant(int(coding.code)) if coding else DENSE,
        GROUP_SIZE=constant(coding.group_size if coding else 0),
        HAS_BIAS=constant(matrix.bias is not None),
        HAS_ROW_SCALES=constant(isinstance(matrix, Fp8Matrix) and bool(coding and coding.has_row_scales)),
        HAS_BLOCK_SCALES=constant(isinstance(matrix, Fp8Matrix) and matrix.block_scales is not None),
    )
