"""What delta nets and Mamba2 share. They keep a state of one size, not keys and values. Ranks divide their heads."""

from collections.abc import Sequence

import torch
from torch import Tensor

from octavo_worker.checkpoint.stored import Stored
from octavo_worker.kernels.interface import Batch
from octavo_worker.kernels.recurrence import DeltaSpec
from octavo_worker.layers import portable_math
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.decoder import Cache, RecurrentState
from octavo_worker.layers.linear import RowParallelLinear


class RecurrentMixer:
    """All of such a layer after the projections of its input."""

    def __init__(self, builder: LayerBuilder, spec: DeltaSpec, out: Stored) -> None:
        self.kernels = builder.kernels
        self.spec = spec
        self.out = RowParallelLinear(builder, out, count=spec.value_heads * builder.shard.size, unit=spec.value_size)
        self.state = RecurrentState(lines=self.kernels.recurrent.state_lines(spec), log_width=spec.log_width)
        self.caches: list[Cache] = [self.state]

    def mix(self, qkv: Tensor, ba: Tensor, batch: Batch, gates: Tensor | None = None) -> Tensor:
        """By default, the gates are the last columns of `qkv`."""
        if gates is None:
            gates = qkv[:, self.spec.convolution.shape[1] :]
        state = self.state
        return self.out(self.kernels.recurrent.delta_net(qkv, gates, ba, batch, self.spec, state.place, state.log))


def our_channels(builder: LayerBuilder, parts: Sequence[Tensor]) -> Tensor:
    """This rank's rows of each part of a convolution's weight or bias, side by side as columns."""
    ours = torch.cat([part[builder.shard.of(len(part))] for part in parts])
    return builder.kernels.place(ours.t().contiguous())


def decay_terms(builder: LayerBuilder, name: str, heads: int, decays: int = 1) -> Tensor:
    """A head has one rate, and a bias for each of its decays."""
    rates = portable_math.exp(builder.for_our_heads(f"{name}.A_log", heads))
    return torch.stack([rates.repeat_interleave(decays), builder.for_our_heads(f"{name}.dt_bias", heads * decays)])
