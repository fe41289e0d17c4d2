"""The activations that the kernels know."""

import math
from typing import Literal, NamedTuple


class ClampedSwiglu(NamedTuple):
    """gate * sigmoid(alpha * gate) * (up + offset). First the gate is clamped from above, and up from both sides."""

    alpha: float
    limit: float
    offset: float = 1.0


Activation = Literal["silu", "gelu", "gelu_tanh", "relu2"] | ClampedSwiglu


class Terms(NamedTuple):
    """All but two are x * sigmoid(linear * x + cubic * x**3), since (1 + tanh(y)) / 2 is sigmoid(2 * y)."""

    linear: float
    cubic: float = 0.0
    limit: float = 0.0  # if there is one, it is a ClampedSwiglu
    offset: float = 0.0
    is_gelu: bool = False
    is_relu2: bool = False


def terms_of(activation: Activation) -> Terms:
    if isinstance(activation, ClampedSwiglu):
        return Terms(linear=float(activation.alpha), limit=float(activation.limit), offset=float(activation.offset))
    if activation == "gelu_tanh":
        return Terms(linear=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))
    return Terms(linear=1.0, is_gelu=activation == "gelu", is_relu2=activation == "relu2")
