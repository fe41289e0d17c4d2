"""Functions for tables that are made at load, with the same bits on every host.

The last bit of torch's and libm's follows the CPU. These use only decimal's software and IEEE's basic operations.
"""

import math
from decimal import Context, Decimal

import numpy as np
import torch
from torch import Tensor

_DECIMAL = Context(prec=25, traps=[])  # with no traps, a damaged weight gives NaN or infinity
# Taylor's coefficients of sin(x) / x, from the highest power of x². Within a quarter turn, the sine is off by 7e-10.
_SINE_SERIES = [(-1) ** power / math.factorial(2 * power + 1) for power in reversed(range(7))]


def log(x: float) -> float:
    return float(_DECIMAL.ln(Decimal(x)))


def exp(values: Tensor) -> Tensor:
    """Of a small vector, in float32 and on its device."""
    results = [float(_DECIMAL.exp(Decimal(value))) for value in values.tolist()]
    return torch.tensor(results, dtype=torch.float32, device=values.device)


def cosine_of_turns(turns: np.ndarray) -> np.ndarray:
    """cos(2π * turns), in float64, and as precise as a float32 needs."""
    x = (0.25 - np.abs(turns - np.rint(turns))) * math.tau
    square = x * x
    series = np.full_like(x, _SINE_SERIES[0])
    for coefficient in _SINE_SERIES[1:]:
        series *= square
        series += coefficient
    return np.asarray(series * x)
