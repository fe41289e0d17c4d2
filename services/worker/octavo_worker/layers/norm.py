from dataclasses import dataclass

from torch import Tensor

from octavo_worker.kernels.interface import Kernels, NormWeights


@dataclass
class Norm:
    kernels: Kernels
    weights: NormWeights

    def __call__(self, residual: Tensor, update: Tensor | None = None, update_scale: float = 1.0) -> Tensor:
        """Adds the update to `residual` in place, and returns the sum normalized."""
        return self.kernels.norm(residual, update, self.weights, update_scale=update_scale)
