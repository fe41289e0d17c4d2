"""Activations, as a kernel of their own and as a product's epilogue. The two give the same bits."""

from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from octavo_worker.kernels.activations import Activation, terms_of
from octavo_worker.kernels.triton import launch, rowwise


class Epilogue(NamedTuple):
    """An activation in the kernels' terms."""

    is_active: bool = False
    is_gated: bool = False
    is_gelu: bool = False
    is_relu2: bool = False
    linear: float = 0.0
    cubic: float = 0.0
    limit: float = 0.0
    offset: float = 0.0

    def width(self, outputs: int) -> int:
        """Of the result, for a product with so many outputs."""
        return outputs // 2 if self.is_gated else outputs


NO_EPILOGUE = Epilogue()


@cache
def epilogue_of(activation: Activation | None, gated: bool) -> Epilogue:
    if activation is None:
        return NO_EPILOGUE
    return Epilogue(is_active=True, is_gated=gated, **terms_of(activation)._asdict())


def apply(x: Tensor, epilogue: Epilogue) -> Tensor:
    if not epilogue.is_active:
        return x
    out = x.new_empty(len(x), epilogue.width(x.shape[1]))
    rowwise.over(activate, out)(out=out, x=x, epilogue=launch.constants(epilogue), STRIDE=x.stride(0))
    return out


@triton.jit
def activated(x: tl.tensor, up: tl.tensor, epilogue: Epilogue) -> tl.tensor:
    """In float32. Every multiply-add is spelt as one, so that no kernel can round it otherwise than another."""
    if epilogue.limit != 0:
        x = tl.where(x > epilogue.limit, epilogue.limit, x)  # which keeps a NaN
        up = tl.where(up > epilogue.limit, epilogue.limit, tl.where(up < -epilogue.limit, -epilogue.limit, up))
        up += epilogue.offset
    if epilogue.is_relu2:
        x = tl.where(x < 0, 0.0, x * x)
    elif epilogue.is_gelu:
        x *= tl.fma(tl.erf(x * 0.5**0.5), 0.5, 0.5)
    elif epilogue.cubic != 0:
        x *= rowwise.sigmoid(x * tl.fma(x * x, epilogue.cubic, epilogue.linear))
    else:
        x *= rowwise.sigmoid(x * epilogue.linear)
    if epilogue.is_gated:
        x *= up
    return x


@launch.kernel()
def activate(out: tl.tensor, x: tl.tensor, epilogue: Epilogue, STRIDE: tl.constexpr, WIDTH: tl.constexpr) -> None:
    launch.begin_short()
    index, columns = rowwise.own_block()
    source = x + index * STRIDE + columns
    value = tl.load(source, columns < WIDTH, 0.0).to(tl.float32)
    up = tl.load(source + WIDTH, columns < WIDTH, 0.0).to(tl.float32) if epilogue.is_gated else value
    tl.store(out + index * WIDTH + columns, activated(value, up, epilogue), columns < WIDTH)
