"""Random weights in a checkpoint's own codes and groups, so that they run the kernels that the checkpoint would."""

from collections.abc import Callable

import torch
from torch import Tensor

from octavo_worker.checkpoint.loader import RANDOM_BOUND
from octavo_worker.checkpoint.quantization.layout import CodedLayer, Codes
from octavo_worker.checkpoint.quantization.schemes import Format
from octavo_worker.kernels.interface import Code

# The least scale of each code, at which its values just reach the bound. MXFP4's are powers of two.
_SCALES = {
    Code.UINT4: RANDOM_BOUND / 7,
    Code.UINT8: RANDOM_BOUND / 127,
    Code.FLOAT8: RANDOM_BOUND / 448,
    Code.FLOAT4: 2.0**-7,
}
_SCALE_DTYPES = {Code.FLOAT8: torch.float32, Code.FLOAT4: torch.uint8}
_FLOAT4_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)
_FLOAT4_SIGN = 8


def dummy_layer(form: Format, read: Callable[[slice], Tensor], inputs: int) -> CodedLayer:
    """`read` gives rows of dense random weights."""
    code = form.code
    group_size = form.columns if form.columns > 0 else inputs
    groups = torch.arange(inputs) // group_size
    zero = 0 if code in (Code.FLOAT8, Code.FLOAT4) else 2 ** (code.bits - 1)

    def read_codes(rows: slice) -> Codes:
        weights = read(rows).float()
        block_rows = torch.arange(rows.start, rows.stop, device=weights.device) // form.rows
        block_columns = torch.arange(-(-inputs // group_size), device=weights.device)
        # Neighbouring blocks differ, so that a kernel which takes the wrong scale gives other results.
        scales = _SCALES[code] * (1 + (block_rows[:, None] + block_columns) % 2)
        values = weights / scales.repeat_interleave(group_size, dim=1)[:, :inputs]
        return Codes(codes=_nearest(values + zero, code), scales=scales, zeros=torch.full_like(scales, zero))

    return CodedLayer(code=code, scale_dtype=_SCALE_DTYPES.get(code, torch.float16), groups=groups, read=read_codes)


def _nearest(values: Tensor, code: Code) -> Tensor:
    if code is Code.FLOAT8:
        return values.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    if code is Code.FLOAT4:
        magnitudes = torch.bucketize(values.abs().contiguous(), values.new_tensor(_FLOAT4_MIDPOINTS))
        return (magnitudes + _FLOAT4_SIGN * (values < 0)).to(torch.uint8)
    return values.round().to(torch.uint8)
