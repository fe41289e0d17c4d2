"""The scales of 4-bit floats, a byte each. A row's first word is a float32 factor, and each later one has four scales.

A byte is five bits of exponent and three of mantissa, with no sign, no zero and no subnormals, so a kernel makes it a
float with a shift and a mask. With the factor it holds NVFP4's scales and MXFP4's exactly.
"""

import torch
from torch import Tensor

PER_WORD = 4
EXPONENT_BIAS = 29  # a byte is worth 2 ** (its exponent - this), times 1.mantissa
_TOP_EXPONENT = 30  # that of a row's largest scale; the Triton kernels would read 31 as infinite
_FLOAT32_BIAS = 127
_MANTISSA_SHIFT = 20  # from a byte's place to a float32's


def num_words(num_groups: int) -> int:
    return 1 + -(-num_groups // PER_WORD)


def pack(scales: Tensor, factor: float) -> tuple[Tensor, Tensor]:
    """From [rows, groups] float32, with three bits of mantissa: the words, and which scales count as zero.

    Those are 2 ** 31 times smaller than their row's largest, or more. Their groups' codes must be cleared.
    """
    fields = scales.contiguous().view(torch.int32) >> _MANTISSA_SHIFT
    shifts = (fields.amax(1, keepdim=True) >> 3) - _TOP_EXPONENT
    octets = fields - 8 * shifts
    is_zero = (octets < 0) | (fields < 8)
    factors = factor * 2.0 ** (shifts + EXPONENT_BIAS - _FLOAT32_BIAS).double()
    factors[scales.isnan().any(1)] = torch.nan  # so that damage shows in the logits, as it does with other weights
    padded = torch.nn.functional.pad(octets.masked_fill(is_zero, 0), (0, -scales.shape[1] % PER_WORD))
    words = [factors.float().view(torch.int32), padded.to(torch.uint8).contiguous().view(torch.int32)]
    return torch.cat(words, dim=1), is_zero
