"""RMSNorm and LayerNorm. Either also adds an update to what it normalizes, in the same kernel."""

from dataclasses import dataclass

import torch
from torch import Tensor

from octavo_worker.kernels.backend import Kernels
from octavo_worker.kernels.interface import HeadNorms, NormWeights, Update
from octavo_worker.layers.builder import LayerBuilder


@dataclass
class Norm:
    kernels: Kernels
    weights: NormWeights

    def __call__(self, residual: Tensor, update: Tensor | Update | None = None) -> Tensor:
        """Adds the update to `residual` in place, and returns the sum normalized."""
        (normed,) = self.kernels.add_and_norm(residual, Update.of(update), [self.weights])
        return normed


def norm_with(builder: LayerBuilder, scale: Tensor, epsilon: float, shift: Tensor | None = None) -> Norm:
    place = builder.kernels.place
    return Norm(builder.kernels, NormWeights(place(scale), None if shift is None else place(shift), epsilon))


def rms_norm(builder: LayerBuilder, name: str, epsilon: float, offset: float = 0.0, size: int | None = None) -> Norm:
    """It multiplies by `offset` plus its stored weight."""
    return norm_with(builder, builder.vector(f"{name}.weight", size or builder.hidden_size) + offset, epsilon)


def layer_norm(builder: LayerBuilder, name: str, epsilon: float, size: int | None = None) -> Norm:
    scale, shift = (builder.vector(f"{name}.{part}", size or builder.hidden_size) for part in ("weight", "bias"))
    return norm_with(builder, scale, epsilon, shift=shift)


def qk_norms(
    builder: LayerBuilder, attention: str, head_size: int, epsilon: float, offset: float = 0.0, keys: str = "k_norm"
) -> HeadNorms:
    """RMSNorm over each query head and each key head of the layer named `attention`."""
    scales = [builder.vector(f"{attention}.{part}.weight", head_size) + offset for part in ("q_norm", keys)]
    return HeadNorms(scales=builder.kernels.place(torch.stack(scales)), epsilon=epsilon)
