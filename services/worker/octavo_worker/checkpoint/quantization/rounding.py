"""`--quantization int8`, `int4` and `fp8`: rounding dense weights as they load, with no calibration data.

Every operation here is element-wise or exact, sums included, so that every host and rank arrives at the same codes.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from octavo_worker.checkpoint.quantization.layout import CodedLayer, Codes
from octavo_worker.kernels.interface import MAX_GROUP_SIZE, Code

GROUP_SIZES = {Code.UINT4: 32, Code.UINT8: 64}  # powers of two, so that dividing by one is exact
_CLIPPINGS = (1.0, 0.95, 0.9, 0.85)  # shares of a group's range to start the search from
# The range of float16, in which scales and zeros are stored.
_SMALLEST_SCALE = 2.0**-24
_LARGEST = 65504.0
_LARGEST_FP8 = torch.finfo(torch.float8_e4m3fn).max


def bits_per_weight(code: Code) -> float:
    """With its share of a group's scale and zero."""
    if code is Code.FLOAT8:  # a row's are 32-bit, and repeated for each of the kernels' groups
        return code.bits + 64 / MAX_GROUP_SIZE
    return code.bits + 32 / GROUP_SIZES[code]


def _sum(x: Tensor) -> Tensor:
    """Over the first dimension, by halves. `torch.sum` may add in another order on another host."""
    while len(x) > 1:
        x = torch.add(*x.chunk(2))
    return x[0]


def _divide(x: Tensor, divisor: int) -> Tensor:
    """Given a plain number, torch on a GPU would multiply by its reciprocal, which rounds twice."""
    return x / x.new_full((), divisor)


def _nearest(x: Tensor, scale: Tensor, low: Tensor, top: int) -> Tensor:
    """The nearest codes from 0 to `top`, where a code stands for `low + code * scale`."""
    return (x - low).mul_(1 / scale).round_().clamp_(0, top)


def _search(x: Tensor, low: Tensor, high: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """The scale and the lowest value with the least squared error, of those that each clipping leads to.

    A clipping gives codes, and a line fitted to the weights against those codes gives a scale and a lowest value.
    """
    mean = _sum(x) / len(x)
    centred = x - mean
    best_scale = _divide(high - low, top)
    best_low = low
    best_gain = torch.zeros_like(low)
    for share in _CLIPPINGS:
        clipped_scale = ((high - low) * (share / top)).clamp_(min=_SMALLEST_SCALE)
        codes = _nearest(x, scale=clipped_scale, low=low * share, top=top)
        # Least squares. The covariance and the variance are both left multiplied by the group's size.
        total = _sum(codes)
        covariance = _sum(codes * centred)
        variance = _sum(codes.mul_(codes)) - total * total / len(x)
        scale = covariance / variance
        gain = scale * covariance  # by how much the line lowers the squared error; NaN if all codes are equal
        better = gain > best_gain
        best_scale = torch.where(better, scale, best_scale)
        best_gain = torch.where(better, gain, best_gain)
        best_low = torch.where(better, mean - scale * total / len(x), best_low)
    return best_scale, best_low


def _quantize_to_fp8(weight: Tensor) -> Codes:
    """With one scale for each row, which is what a GPU's FP8 products take."""
    x = weight.float()
    scales = (x.abs().amax(1, keepdim=True) * (1 / _LARGEST_FP8)).clamp_(min=_SMALLEST_SCALE)
    codes = (x / scales).clamp_(-_LARGEST_FP8, _LARGEST_FP8).to(torch.float8_e4m3fn).view(torch.uint8)
    return Codes(codes=codes, scales=scales, zeros=torch.zeros_like(scales))


def quantize(weight: Tensor, code: Code) -> Codes:
    if code is Code.FLOAT8:
        return _quantize_to_fp8(weight)
    rows, inputs = weight.shape
    group_size = GROUP_SIZES[code]
    num_groups = math.ceil(inputs / group_size)
    top = 2**code.bits - 1
    padded = torch.nn.functional.pad(weight, (0, num_groups * group_size - inputs))
    x = padded.reshape(-1, group_size).T.contiguous().float()  # [place in the group, group]
    low = x.amin(0).clamp_(max=0)
    high = x.amax(0).clamp_(min=0)
    if code is Code.UINT4:
        scale, low = _search(x, low=low, high=high, top=top)
    else:
        scale = _divide(high - low, top)
    # The codes are chosen last, for the scale and the zero as they are stored.
    scale = scale.clamp(_SMALLEST_SCALE, _LARGEST).half()
    zero = (-low / scale).clamp_(-_LARGEST, _LARGEST).half()
    codes = _nearest(x, scale=scale.float(), low=-zero.float() * scale, top=top).to(torch.uint8)
    return Codes(
        codes=codes.T.reshape(rows, num_groups * group_size)[:, :inputs],
        scales=scale.view(rows, num_groups),
        zeros=zero.view(rows, num_groups),
    )


def rounded(
    read: Callable[[slice], Tensor], inputs: int, columns: slice, code: Code, device: torch.device
) -> CodedLayer:
    """Some columns of a dense layer. Groups lie where they do in the whole, so sharding changes no weight."""
    group_size = inputs if code is Code.FLOAT8 else GROUP_SIZES[code]
    # Round the whole groups that these columns touch, and then cut them out.
    start = columns.start // group_size * group_size
    stop = math.ceil(columns.stop / group_size) * group_size

    def read_codes(rows: slice) -> Codes:
        return quantize(read(rows)[:, start:stop].to(device), code)

    whole_groups = CodedLayer(
        code=code,
        scale_dtype=torch.float32 if code is Code.FLOAT8 else torch.float16,
        groups=torch.arange(stop - start) // group_size,
        read=read_codes,
    )
    return whole_groups.columns(slice(columns.start - start, columns.stop - start))
