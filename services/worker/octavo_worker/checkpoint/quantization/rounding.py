"""`--quantization int8` and `int4`: rounding dense weights as they load, with no calibration data.

Every operation here is element-wise, sums included, so that every host and every rank arrives at the same codes.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from octavo_worker.checkpoint.quantization.layout import CodedLayer, Codes
from octavo_worker.kernels.interface import Code

GROUP_SIZES = {Code.UINT4: 32, Code.UINT8: 64}
_CLIPPINGS = (1.0, 0.95, 0.9, 0.85)  # shares of a group's range to start the search from
_SMALLEST_SCALE, _LARGEST = 2.0**-24, 65504.0  # of float16


def bits_per_weight(code: Code) -> float:
    return code.bits + 32 / GROUP_SIZES[code]


def _sum(x: Tensor) -> Tensor:
    """Over the first dimension, by halves."""
    while len(x) > 1:
        x = torch.add(*x.chunk(2))
    return x[0]


def _nearest(x: Tensor, scale: Tensor, low: Tensor, top: int) -> Tensor:
    return (x - low).mul_(1 / scale).round_().clamp_(0, top)


def _search(x: Tensor, low: Tensor, high: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """The scale and the lowest value with the least squared error, of those that each clipping leads to.

    A clipping gives codes, and a line fitted to the weights against those codes gives a scale and a lowest value.
    """
    mean = _sum(x) / len(x)
    centred = x - mean
    best_scale, best_low, best_gain = (high - low) / top, low, torch.zeros_like(low)
    for share in _CLIPPINGS:
        codes = _nearest(x, ((high - low) * (share / top)).clamp_(min=_SMALLEST_SCALE), low * share, top)
        total, covariance = _sum(codes), _sum(codes * centred)
        scale = covariance / (_sum(codes.mul_(codes)) - total * total / len(x))
        gain = scale * covariance  # by how much the line lowers the squared error; NaN if all codes are equal
        better = gain > best_gain
        best_scale, best_gain = torch.where(better, scale, best_scale), torch.where(better, gain, best_gain)
        best_low = torch.where(better, mean - scale * total / len(x), best_low)
    return best_scale, best_low


def quantize(weight: Tensor, code: Code) -> Codes:
    (rows, inputs), size, top = weight.shape, GROUP_SIZES[code], 2**code.bits - 1
    groups = -(-inputs // size)
    padded = torch.nn.functional.pad(weight, (0, groups * size - inputs))
    x = padded.reshape(-1, size).T.contiguous().float()  # [place in the group, group]
    low, high = x.amin(0).clamp_(max=0), x.amax(0).clamp_(min=0)
    scale, low = _search(x, low, high, top) if code is Code.UINT4 else ((high - low) / top, low)
    # The codes are chosen last, for the scale and the zero as they are stored.
    scale = scale.clamp(_SMALLEST_SCALE, _LARGEST).half()
    zero = (-low / scale).clamp_(-_LARGEST, _LARGEST).half()
    codes = _nearest(x, scale.float(), -zero.float() * scale, top).to(torch.uint8)
    return Codes(codes.T.reshape(rows, groups * size)[:, :inputs], scale.view(rows, groups), zero.view(rows, groups))


def rounded(read: Callable[[slice], Tensor], columns: slice, code: Code, device: torch.device) -> CodedLayer:
    """Some columns of a dense layer. Groups lie where they do in the whole, so sharding changes no weight."""
    size = GROUP_SIZES[code]
    start, stop = columns.start // size * size, -(-columns.stop // size) * size

    def read_codes(rows: slice) -> Codes:
        return quantize(read(rows)[:, start:stop].to(device), code)

    layer = CodedLayer(code, torch.float16, torch.arange(stop - start) // size, read_codes)
    return layer.columns(slice(columns.start - start, columns.stop - start))
