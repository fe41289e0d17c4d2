"""Kernels for models with several residual streams. A token's streams lie side by side in one row."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from octavo_worker.kernels.interface import NormWeights


@dataclass(frozen=True)
class HyperSpec:
    """A hyper-connection (mHC). Its logits are a projection of all of a token's streams, RMS-normalized as one.

    The first `count` logits weigh the streams into a layer's input. Any others make the token's mixing weights:
    `count` for the layer's output, then the matrix [source stream, target stream], which Sinkhorn balances.
    """

    count: int  # of streams: a power of two
    projection: Tensor  # [logits, count * hidden]
    bias: Tensor  # [logits]
    norm_epsilon: float
    epsilon: float  # added to the input's weights, and within Sinkhorn
    rounds: int  # of Sinkhorn; 0 if there are no mixing weights


class StreamKernels(Protocol):
    def mix_and_collapse(
        self, streams: Tensor, update: Tensor | None, mixing: Tensor | None, spec: HyperSpec, norm: NormWeights
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Mix the streams and the last layer's output by the last call's `mixing`, if there was one.

        Returns those streams, the next layer's input under the RMSNorm, and the mixing weights for its output.
        """
