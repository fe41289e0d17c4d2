"""What a family builds its model with."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from octavo_worker.adapters.bank import AdapterBank
from octavo_worker.checkpoint.cache_scales import cache_scale
from octavo_worker.checkpoint.loader import Weights
from octavo_worker.checkpoint.matrices import MatrixLoader, Part
from octavo_worker.checkpoint.stored import Stored, StoredExperts, StoredMlp
from octavo_worker.kernels.activations import Activation
from octavo_worker.kernels.interface import (
    AttentionSpec,
    HeadNorms,
    Heads,
    Kernels,
    Matrix,
    NormWeights,
    RouterSpec,
    SigmoidScores,
)
from octavo_worker.layers.attention import Attention, PagedCache
from octavo_worker.layers.decoder import Decoder, Mixer, NormedMixer, Sublayer
from octavo_worker.layers.experts import Experts, SharedExpert, find_experts, find_router
from octavo_worker.layers.linear import Linear, Linears, part_by_input, parts_by_output
from octavo_worker.layers.mlp import Mlp
from octavo_worker.layers.mtp import MtpLayer
from octavo_worker.layers.norm import Norm
from octavo_worker.layers.rotary import query_factors, rotary_table
from octavo_worker.layers.vocabulary import Embedding, Vocabulary
from octavo_worker.models.base import ModelConfig
from octavo_worker.models.rope import QueryGrowth, Rope
from octavo_worker.parallel.shard import Shard


class LayerBuilder:
    """Reads this rank's share of each layer, and binds it to the kernels. Sizes are those of the whole model."""

    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        matrices: MatrixLoader,
        kernels: Kernels,
        shard: Shard,
        *,
        expert_parallel: bool,
        fp8_cache: bool,
        max_length: int,
        spare_rotary_rows: int = 0,
        adapters: AdapterBank | None = None,
        vocab_size: int | None = None,
    ) -> None:
        """`spare_rotary_rows` follow a rotary table's positions, for a step to fill.

        A `vocab_size` other than the config's cuts the embedding and the head, or pads them with zeros.
        """
        self.config = config
        self.weights = weights
        self.matrices = matrices
        self.kernels = kernels
        self.shard = shard
        self._expert_parallel = expert_parallel
        self._fp8_cache = fp8_cache
        self._max_length = max_length
        self._vocab_size = vocab_size or config.vocab_size
        self._spare_rotary_rows = spare_rotary_rows
        self.linears = Linears(matrices, kernels, shard, hidden_size=config.hidden_size, adapters=adapters)
        self.rotary_tables: dict[tuple[Rope, int], Tensor] = {}

    def decoder(
        self,
        sublayers: list[Sublayer],
        norm: Norm,
        *,
        tokens: str,
        head: str,
        positions: str | None = None,
        embedding_scale: float = 1.0,
        update_scale: float = 1.0,
        logit_scale: float = 1.0,
    ) -> Decoder:
        """`update_scale` multiplies what each sublayer adds."""
        vocabulary = self.vocabulary(
            tokens=tokens, head=head, positions=positions, embedding_scale=embedding_scale, logit_scale=logit_scale
        )
        return Decoder(
            embed=vocabulary.embed,
            sublayers=sublayers,
            norm=norm,
            head=vocabulary.logits,
            update_scale=update_scale,
        )

    def mtp_layer(
        self,
        model: Decoder,
        *,
        embedding_norm: Norm,
        hidden_norm: Norm,
        projection: Stored,
        sublayers: list[Sublayer],
        norm: Norm,
    ) -> MtpLayer:
        size = self.config.hidden_size
        return MtpLayer(
            kernels=self.kernels,
            embedding_norm=embedding_norm,
            hidden_norm=hidden_norm,
            projection=self.linears.replicated(projection, outputs=size, inputs=2 * size),
            decoder=Decoder(embed=model.embed, sublayers=sublayers, norm=norm, head=model.head),
        )

    def vocabulary(
        self,
        *,
        tokens: str,
        head: str,
        positions: str | None = None,
        embedding_scale: float = 1.0,
        logit_scale: float = 1.0,
        logit_cap: float | None = None,
    ) -> Vocabulary:
        """`tokens`, `head` and `positions` name the tables."""
        return Vocabulary(
            self.config,
            self.matrices,
            self.kernels,
            self.linears,
            self.shard,
            vocab_size=self._vocab_size,
            tokens=tokens,
            head=head,
            positions=positions,
            embedding_scale=embedding_scale,
            logit_scale=logit_scale,
            logit_cap=logit_cap,
        )

    def embeddings(self, name: str, length: int, count: int, width: int, scale: float) -> list[Embedding]:
        """Several, which are stored side by side in one table."""
        ids = self.shard.of_vocabulary(self._vocab_size)
        return [
            Embedding(
                kernels=self.kernels,
                name=name,
                table=self.matrices.table(name, length, count * width, ids, columns=slice(start, start + width)),
                first_token=ids.start,
                scale=scale,
                sum_over_ranks=self.linears.sum_over_ranks,
            )
            for start in range(0, count * width, width)
        ]

    def sublayer(self, norm: Norm, mixer: Mixer) -> Sublayer:
        return Sublayer(norm=norm, mixer=mixer)

    def then_norm(self, mixer: Mixer, norm: Norm) -> Mixer:
        return NormedMixer(mixer=mixer, norm=norm)

    def rounded(self, scalar: float) -> float:
        """To the model's type, for a scalar that was so rounded in training."""
        return torch.tensor(scalar, dtype=self.matrices.dtype).item()

    def vector(self, name: str, size: int) -> Tensor:
        return self.weights.read(name, size).float()

    def norm(self, name: str, epsilon: float, centred: bool = False, offset: float = 0.0) -> Norm:
        """LayerNorm if `centred`, and else RMSNorm. It multiplies by `offset` plus its stored weight."""
        size = self.config.hidden_size
        shift = self.vector(f"{name}.bias", size) if centred else None
        return self.norm_with(self.vector(f"{name}.weight", size) + offset, epsilon, shift=shift)

    def norm_with(self, scale: Tensor, epsilon: float, shift: Tensor | None = None) -> Norm:
        weights = NormWeights(
            scale=self.kernels.place(scale),
            shift=None if shift is None else self.kernels.place(shift),
            epsilon=epsilon,
        )
        return Norm(kernels=self.kernels, weights=weights)

    def head_norms(self, queries: str, keys: str, head_size: int, epsilon: float, offset: float = 0.0) -> HeadNorms:
        scales = [self.vector(f"{name}.weight", head_size) + offset for name in (queries, keys)]
        return HeadNorms(scales=self.kernels.place(torch.stack(scales)), epsilon=epsilon)

    def attention(
        self,
        qkv: Sequence[Stored] | Linear,
        out: Stored,
        *,
        query_heads: int,
        kv_heads: int,
        head_size: int,
        scale: float | None = None,
        window: int = 0,
        rope: Rope | None = None,
        query_growth: QueryGrowth | None = None,
        norms: HeadNorms | None = None,
        sinks: str | None = None,
        lender: Attention | None = None,
    ) -> Attention:
        """`qkv` is three layers, or one that holds queries, keys and values side by side, stored or built.

        With a `lender` it is the queries alone, and the keys and values are that earlier layer's.
        """
        heads = Heads(
            query=query_heads // self.shard.size,
            key_value=max(kv_heads // self.shard.size, 1),
            size=head_size,
        )
        spec = AttentionSpec(
            heads=heads,
            scale=1 / math.sqrt(head_size) if scale is None else scale,
            window=window if window < self._max_length else 0,
            rotary=self.rotary(rope, rope.turning_size(head_size)) if rope else None,
            query_factors=self.kernels.place(query_factors(query_growth, self._max_length)) if query_growth else None,
            norms=norms,
            sinks=self.for_our_heads(sinks, query_heads) if sinks else None,
            borrows_cache=lender is not None,
            is_causal=not self.config.sees_ahead(has_window=bool(window)),
        )
        counts = [query_heads] if lender else [query_heads, kv_heads, kv_heads]
        return Attention(
            kernels=self.kernels,
            spec=spec,
            qkv=qkv if callable(qkv) else self.linears.column_parallel(qkv, counts=counts, unit=head_size),
            out=self.linears.row_parallel(out, count=query_heads, unit=head_size),
            cache=lender.cache if lender else self.cache(spec, name=out.name.rpartition(".")[0]),
        )

    def mlp(self, stored: StoredMlp, *, width: int, activation: Activation, gated: bool, summed: bool = True) -> Mlp:
        return Mlp(
            up=self.linears.activated(stored.up, width=width, activation=activation, gated=gated),
            down=self.linears.row_parallel(stored.down, count=width, summed=summed),
        )

    def shared_expert(
        self, stored: StoredMlp, gate: Stored | None, *, width: int, activation: Activation
    ) -> SharedExpert:
        return SharedExpert(
            mlp=self.mlp(stored, width=width, activation=activation, gated=True, summed=False),
            gate=self.linears.gate(gate, outputs=1) if gate else None,
        )

    def experts(
        self,
        stored: StoredExperts,
        *,
        num_experts: int,
        top_k: int,
        renormalize: bool,
        width: int,
        activation: Activation,
        shared: SharedExpert | None = None,
        scales: Tensor | float | None = None,
        sigmoid: SigmoidScores | None = None,
    ) -> Experts:
        """`scales` multiply the experts' weights."""
        # The ranks divide either the experts or each one's width, and have the whole of the other.
        of_experts = self.shard if self._expert_parallel else Shard()
        of_width = Shard() if self._expert_parallel else self.shard
        local = range(num_experts)[of_experts.of(num_experts)]
        hidden_size = self.config.hidden_size

        router = self.matrices.router(find_router(self.weights, stored), outputs=num_experts, inputs=hidden_size)
        mlps = find_experts(self.weights, stored, num_experts=num_experts, hidden_size=hidden_size)
        ups = [parts_by_output(mlp.up, hidden_size, counts=[width, width], unit=1, shard=of_width) for mlp in mlps]
        downs = [[part_by_input(mlp.down, hidden_size, count=width, unit=1, shard=of_width)] for mlp in mlps]
        up = self.matrices.experts(ups, local)
        (down,) = self.matrices.experts(downs, local)

        def with_biases(stacks: list[Matrix], experts: Sequence[Sequence[Part]]) -> list[Matrix]:
            biases = torch.stack([self.matrices.bias(experts[index]) for index in local]).chunk(len(stacks), dim=1)
            return [
                replace(stack, bias=self.kernels.place(bias.contiguous()))
                for stack, bias in zip(stacks, biases, strict=True)
            ]

        if mlps[0].down.bias:
            up = with_biases(up, ups)
            if of_width.rank == 0:  # the ranks add up
                (down,) = with_biases([down], downs)
        return Experts(
            kernels=self.kernels,
            router=router,
            spec=RouterSpec(
                top_k=top_k,
                renormalize=renormalize,
                local_experts=local,
                scales=None
                if scales is None
                else self.kernels.place(torch.ones(num_experts) * torch.as_tensor(scales).cpu()),
                sigmoid=sigmoid,
            ),
            up=up,
            activation=activation,
            down=down,
            shared=shared,
            sum_over_ranks=self.linears.sum_update_over_ranks,
        )

    def sigmoid_scores(
        self, biases: Sequence[str], num_experts: int, groups: int = 1, top_groups: int = 1
    ) -> SigmoidScores:
        """`biases` are the names that they may have."""
        name = next((name for name in biases if name in self.weights), biases[0])
        return SigmoidScores(self.kernels.place(self.vector(name, num_experts)), groups=groups, top_groups=top_groups)

    def cache(self, spec: AttentionSpec, name: str) -> PagedCache:
        def scale(part: str) -> float:
            return cache_scale(self.weights, name, part) if self._fp8_cache else 1.0

        return PagedCache(
            page_size=self.kernels.page_size(spec.heads),
            window=spec.window,
            tile_tokens=self.kernels.tile_tokens(spec.heads),
            key_scale=scale("k"),
            value_scale=scale("k" if spec.heads.latent else "v"),
            has_values=not spec.heads.latent,
        )

    def for_our_heads(self, name: str, heads: int) -> Tensor:
        return self.kernels.place(self.weights.read(name, heads)[self.shard.of(heads)])

    def rotary(self, rope: Rope, head_size: int) -> Tensor:
        """Layers with the same rope share a table."""
        if (rope, head_size) not in self.rotary_tables:
            table = rotary_table(rope, head_size=head_size, length=self._max_length + self._spare_rotary_rows)
            self.rotary_tables[rope, head_size] = self.kernels.place(table)
        return self.rotary_tables[rope, head_size]
