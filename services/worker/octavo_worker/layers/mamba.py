"""Mamba2. To the kernels, its C, B and x are queries, keys and values, and its groups are key heads."""

from torch import Tensor

from octavo_worker.checkpoint.stored import Stored, parts_by_output
from octavo_worker.kernels.interface import Batch
from octavo_worker.kernels.recurrence import DeltaSpec
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.linear import Linear
from octavo_worker.layers.recurrent import RecurrentMixer, decay_terms, our_channels


class Mamba2(RecurrentMixer):
    def __init__(
        self,
        builder: LayerBuilder,
        name: str,
        *,
        heads: int,
        head_size: int,
        groups: int,  # of heads that share B, C and a norm
        state_size: int,
        num_taps: int,  # of its convolution
        convolution_bias: bool,
        dt_limits: tuple[float, float],
        epsilon: float,
    ) -> None:
        shard = builder.shard
        inner = heads * head_size
        xbc = [inner, groups * state_size, groups * state_size]
        taps = builder.weights.read(f"{name}.conv1d.weight", sum(xbc), 1, num_taps)[:, 0]
        bias = builder.vector(f"{name}.conv1d.bias", sum(xbc)) if convolution_bias else None
        spec = DeltaSpec(
            key_heads=groups // shard.size,
            value_heads=heads // shard.size,
            key_size=state_size,
            value_size=head_size,
            convolution=our_channels(builder, taps.split(xbc)[::-1]),
            convolution_bias=None if bias is None else our_channels(builder, bias.split(xbc)[::-1]),
            decay_terms=decay_terms(builder, name, heads),
            dt_limits=dt_limits,
            skips=builder.for_our_heads(f"{name}.D", heads),
            norm_scale=builder.for_our_heads(f"{name}.norm.weight", inner),
            epsilon=epsilon,
        )
        super().__init__(builder, spec, Stored(f"{name}.out_proj"))
        widths = [inner, *xbc, heads]
        z, x, b, c, dt = parts_by_output([Stored(f"{name}.in_proj")], builder.hidden_size, widths, unit=1, shard=shard)
        self.cbxz = Linear(builder, [c, b, x, z])
        self.dt = Linear(builder, [dt], may_round=False)  # small, and an error in a decay compounds

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.mix(self.cbxz(x), self.dt(x), batch)
