from dataclasses import dataclass

from torch import Tensor

from octavo_worker.kernels.interface import Kernels, NormWeights, Update


@dataclass
class Norm:
    kernels: Kernels
    weights: NormWeights

    def __call__(self, residual: Tensor, update: Tensor | Update | None = None, update_scale: float = 1.0) -> Tensor:
        """Adds the update to `residual` in place, and returns the sum normalized."""
        (normed,) = self.kernels.add_and_norm(residual, Update.of(update)._replace(scale=update_scale), [self.weights])
        return normed
