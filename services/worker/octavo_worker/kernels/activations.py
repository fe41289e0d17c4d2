"""The activations that the kernels know."""

import math
from typing import Literal, NamedTuple


class ClampedSwiglu(NamedTuple):
    """gate * sigmoid(alpha * gate) * (up + 1). The gate is first clamped from above, and up from both sides."""

    alpha: float
    limit: float


Activation = Literal["silu", "gelu", "gelu_tanh"] | ClampedSwiglu


class Terms(NamedTuple):
    """Each but "gelu" is x * sigmoid(linear * x + cubic * x**3), since (1 + tanh(y)) / 2 is sigmoid(2 * y)."""

    linear: float
    cubic: float = 0.0
    limit: float = 0.0  # if there is one, it is a ClampedSwiglu


def terms_of(activation: Activation) -> Terms:
    if isinstance(activation, ClampedSwiglu):
        return Terms(linear=float(activation.alpha), limit=float(activation.limit))
    if activation == "gelu_tanh":
        return Terms(linear=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))
    return Terms(linear=1.0)
