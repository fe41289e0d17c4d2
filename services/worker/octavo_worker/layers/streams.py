"""Several residual streams, side by side in `Stream.residual`. Every rank has them whole.

A model's blocks are `Widening`, a `StreamsBlock` for each layer, and `Narrowing`, which takes the final norm's place.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from octavo_worker.checkpoint.stored import Stored, rows_of
from octavo_worker.kernels.backend import Kernels
from octavo_worker.kernels.interface import Batch, NormWeights
from octavo_worker.kernels.streams import HyperSpec
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.decoder import Cache, FeedForward, Mixer, Stream
from octavo_worker.layers.linear import Linear
from octavo_worker.layers.norm import Norm, rms_norm

# It takes the pending update into the streams, and gives a layer's normalized input. In `Stream.others` it leaves the
# weights with which the next connection takes in that layer's output.
Connection = Callable[[Stream], Tensor]

_SHUT = -100.0  # a logit whose sigmoid is lost in any sum


@dataclass
class Widening:
    """Each stream starts as the embedding."""

    kernels: Kernels
    count: int
    caches: list[Cache] = field(default_factory=list)

    def __call__(self, stream: Stream, batch: Batch) -> Stream:
        return Stream(self.kernels.concatenate([stream.residual] * self.count))


@dataclass
class StreamsBlock:
    attention_connection: Connection
    attention: Mixer
    mlp_connection: Connection
    mlp: FeedForward

    def __post_init__(self) -> None:
        self.caches = self.attention.caches

    def __call__(self, stream: Stream, batch: Batch) -> Stream:
        stream.add(self.attention(self.attention_connection(stream), batch))
        stream.add(self.mlp(self.mlp_connection(stream), batch))
        return stream


@dataclass
class Narrowing:
    connection: Connection
    caches: list[Cache] = field(default_factory=list)

    def __call__(self, stream: Stream, batch: Batch) -> Stream:
        return Stream(self.connection(stream))


def take_update(kernels: Kernels, stream: Stream) -> tuple[Tensor | None, Tensor | None]:
    """The last layer's output and its weights, if any wait."""
    if stream.pending is None:
        return None, None
    update = stream.take_pending()
    is_evaluated = len(update.terms) == 1 and not (update.terms[0].routing or update.terms[0].norm)
    return update.terms[0].x if is_evaluated else kernels.evaluate(update), stream.others.pop()


@dataclass
class HyperConnection:
    kernels: Kernels
    spec: HyperSpec
    norm: Norm

    def __call__(self, stream: Stream) -> Tensor:
        update, mixing = take_update(self.kernels, stream)
        mix_and_collapse = self.kernels.streams.mix_and_collapse
        stream.residual, x, mixing = mix_and_collapse(stream.residual, update, mixing, self.spec, self.norm.weights)
        stream.others.append(mixing)
        return x


@dataclass
class HyperConnections:
    """Makes the parts of a model with manifold-constrained hyper-connections (mHC). Their weights stay in float32."""

    builder: LayerBuilder
    count: int  # hc_mult
    rounds: int  # hc_sinkhorn_iters
    epsilon: float  # hc_eps
    norm_epsilon: float

    def block(
        self, name: str, attention_norm: Norm, attention: Mixer, mlp_norm: Norm, mlp: FeedForward
    ) -> StreamsBlock:
        widths = [self.count, self.count, self.count**2]
        before_attention = self._read(f"{name}.hc_attn", widths, self.rounds, attention_norm)
        return StreamsBlock(
            before_attention, attention, self._read(f"{name}.hc_ffn", widths, self.rounds, mlp_norm), mlp
        )

    def learned_end(self, norm: Norm, name: str = "hc_head") -> Narrowing:
        return Narrowing(self._read(name, [self.count], rounds=0, norm=norm))

    def mean_end(self, norm: Norm) -> Narrowing:
        """With every gate shut, a stream's weight is the epsilon alone."""
        projection = torch.zeros(self.count, self.count * self.builder.hidden_size)
        return Narrowing(self._connection(projection, torch.full((self.count,), _SHUT), 1 / self.count, 0, norm))

    def _read(self, name: str, widths: list[int], rounds: int, norm: Norm) -> HyperConnection:
        """Each of the runs of logits, which have these `widths`, has one stored scale."""
        builder = self.builder
        projection = builder.weights.read(f"{name}_fn", sum(widths), self.count * builder.hidden_size).float()
        scales = builder.vector(f"{name}_scale", len(widths))
        projection = torch.cat([run * scale for run, scale in zip(projection.split(widths), scales, strict=True)])
        return self._connection(projection, builder.vector(f"{name}_base", sum(widths)), self.epsilon, rounds, norm)

    def _connection(self, projection: Tensor, bias: Tensor, epsilon: float, rounds: int, norm: Norm) -> HyperConnection:
        kernels = self.builder.kernels
        spec = HyperSpec(self.count, kernels.place(projection), kernels.place(bias), self.norm_epsilon, epsilon, rounds)
        return HyperConnection(kernels, spec, norm)


def norm_of_streams(builder: LayerBuilder, name: str, count: int, epsilon: float) -> NormWeights:
    """Each stream has its own part of the stored weight, and is multiplied by one plus that."""
    return rms_norm(builder, name, epsilon, offset=1.0, size=count * builder.hidden_size).weights


class GatedConnection:
    """Qwen4's. A layer reads the normalized streams through low-rank gates, and its output joins each through one."""

    def __init__(
        self, builder: LayerBuilder, name: str, count: int, rank: int, epsilon: float, is_last: bool = False
    ) -> None:
        width = count * builder.hidden_size
        self.kernels = builder.kernels
        self.count = count
        self.rank = rank
        norm = norm_of_streams(builder, f"{name}.hc_norm", count, epsilon)
        self.norm = replace(norm, scale=norm.scale / count)  # all that reads the streams would divide by that
        down = rows_of(Stored(f"{name}.input_mix_weight_down"), rank, width, [(0, rank)])
        inject = [] if is_last else rows_of(Stored(f"{name}.block_inject_weight"), count, width, [(0, count)])
        up = rows_of(Stored(f"{name}.input_mix_weight_up"), width, rank, [(0, width)])
        self.down = Linear(builder, down + inject, may_round=False)
        self.up = Linear(builder, up, may_round=False)

    def __call__(self, stream: Stream) -> Tensor:
        kernels = self.kernels
        normed = kernels.streams.add_and_norm(stream.residual, *take_update(kernels, stream), self.count, self.norm)
        low_rank, output_gates = self.down(normed).tensor_split([self.rank], dim=1)
        stream.others.append(output_gates)
        return kernels.streams.gated_sum(normed, self.up(kernels.activate(low_rank, "silu", gated=False)), self.count)
