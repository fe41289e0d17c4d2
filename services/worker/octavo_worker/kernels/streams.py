"""Kernels for models with several residual streams. A token's streams lie side by side in one row."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from octavo_worker.kernels.interface import Batch, NormWeights

LEAST_MATCH = 1e-6  # in magnitude, under the square root of `gate_by_match`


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


@dataclass(frozen=True)
class NgramTable:
    """Each head hashes a token's id with those before it, and looks up a row.

    The hash is the exclusive or of each id times its multiplier, modulo the head's rows.
    """

    rows: Tensor  # [this rank's rows, size], of any float type
    scale: float  # on those
    hashes: Tensor  # [heads, n + 2] int64: the multipliers, newest first; the head's count of rows; its first row
    end_token: int  # it stands for all tokens before an earlier one of its kind, and before the first


class StreamKernels(Protocol):
    def mix_and_collapse(
        self, streams: Tensor, update: Tensor | None, mixing: Tensor | None, spec: HyperSpec, norm: NormWeights
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Mix the streams and the last layer's output by the last call's `mixing`, if there was one.

        Returns those streams, the next layer's input under the RMSNorm, and the mixing weights for its output.
        """

    def add_and_norm(
        self, streams: Tensor, update: Tensor | None, gates: Tensor | None, count: int, norm: NormWeights
    ) -> Tensor:
        """Add 2 * sigmoid(a stream's gate) * update to each stream in place, and return each under its own RMSNorm.

        `gates` is [tokens, count], and may be some columns of a wider activation. It may overwrite the update.
        """

    def gated_sum(self, streams: Tensor, gates: Tensor, count: int) -> Tensor:
        """The sum over the streams of stream * sigmoid(gates), which have the same shape. It may overwrite them."""

    def gate_by_match(self, queries: Tensor, keys: Tensor, value: Tensor) -> Tensor:
        """For each stream, the value times the sigmoid of the signed square root of query . key / sqrt(hidden)."""

    def embed_ngrams(self, batch: Batch, table: NgramTable) -> Tensor:
        """The heads' rows side by side, with zeros for those outside the table."""
