"""DeepSeek-V4: four residual streams, and attention over a short window and compressed tokens.

One vector is a token's key and its value, for all heads. A layer compresses each 128 tokens and attends to all of those
entries (HCA), or each 4, of which an indexer selects some (CSA), or has only the window.
"""

from typing import Any, Literal, Self

import torch
from pydantic import AliasChoices, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from octavo_worker.checkpoint.stored import FUSED, NUMBERED, ONE_BY_ONE, Stored, StoredExperts, parts_by_output
from octavo_worker.kernels.activations import ClampedSwiglu
from octavo_worker.kernels.interface import AttentionSpec, Batch, Heads, SigmoidScores
from octavo_worker.kernels.sparse import Entries, PoolSpec, Rotation, Selection
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.compression import EntryCache, Pooling, Ratio, refuse_cache_scales
from octavo_worker.layers.decoder import Block, Cache, FeedForward, Mixer, Model
from octavo_worker.layers.feed_forward import Experts, SharedExpert, hash_table, sigmoid_scores
from octavo_worker.layers.linear import Linear, RowParallelLinear, replicated_linear, scoring_linear
from octavo_worker.layers.norm import Norm, norm_with, rms_norm
from octavo_worker.layers.rotary import Rope
from octavo_worker.layers.streams import HyperConnections, Widening
from octavo_worker.layers.vocabulary import embedding_and_head
from octavo_worker.models.deepseek_v3 import ROUTED_EXPERTS
from octavo_worker.models.llama import Llama
from octavo_worker.models.rope import RopeDefaults, gather_rope
from octavo_worker.parallel.shard import Shard

_Kind = Literal["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
_KINDS: dict[int, _Kind] = {
    0: "sliding_attention",
    4: "compressed_sparse_attention",
    128: "heavily_compressed_attention",
}
_WINDOW, _CSA, _HCA = _KINDS.values()
# The published names, and transformers'.
_PARTS = {
    "attn": "self_attn",
    "ffn": "mlp",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "wq_a": "q_a_proj",
    "wq_b": "q_b_proj",
    "q_norm": "q_a_norm",
    "wo_a": "o_a_proj",
    "wo_b": "o_b_proj",
    "wkv": "kv_proj",
    "wgate": "gate_proj",
    "norm": "kv_norm",
    "ape": "position_bias",
    "attn_sink": "sinks",
    "indexer.compressor": "compressor.indexer",
    "self_attn.indexer": "self_attn.compressor.indexer",
    "indexer.weights_proj": "indexer.scorer.weights_proj",
    "gate.bias": "gate.e_score_correction_bias",
    "shared_experts.w1": "shared_experts.gate_proj",
    "shared_experts.w2": "shared_experts.down_proj",
    "shared_experts.w3": "shared_experts.up_proj",
}
_RENAMES = [(rf"\.{published}(?=\.|$)", f".{ours}") for published, ours in _PARTS.items()]
_RENAMES += [(r"^embed\.", "embed_tokens."), (r"^head\.", "lm_head.")]
_RENAMES += [(r"\.(attn|ffn)_hc\.", r".hc_\1_"), (r"^hc_head\.hc_", "hc_head_")]  # these are read as published


class _Compressor:
    """Makes and keeps an entry for each `ratio` tokens. In CSA the group before those is pooled with them."""

    def __init__(self, builder: LayerBuilder, name: str, config: "DeepseekV4", kind: _Kind, size: int) -> None:
        ratio = config.compress_rates[kind]
        series = 2 if kind == _CSA else 1
        stored = [Stored(f"{name}.kv_proj"), Stored(f"{name}.gate_proj")]
        self.kernels = builder.kernels.sparse
        self.projection = Linear(builder, parts_by_output(stored, builder.hidden_size, [series] * 2, size, Shard()))
        biases = builder.weights.read(f"{name}.position_bias", ratio, series * size).float()
        self.pooling = Pooling(builder, PoolSpec(torch.cat(biases.split(size, 1)), ratio, is_gated=True, series=series))
        self.rotary = builder.rotary(config.compress_rope, config.rope_size)
        self.rotation = config.rotation(size, rms_norm(builder, f"{name}.kv_norm", config.rms_norm_eps, size=size))
        self.cache = EntryCache(builder, size, ratio)
        self.caches: list[Cache] = [self.cache, *self.pooling.caches]

    def __call__(self, x: Tensor, batch: Batch) -> Entries:
        pooled = self.pooling(self.projection(x), batch)
        at_first_token = self.kernels.angles(batch, self.rotary, back=self.pooling.spec.ratio - 1)
        self.kernels.rotate(pooled, at_first_token, self.rotation)
        return self.cache.write(pooled, batch)


class _Indexer:
    def __init__(self, builder: LayerBuilder, name: str, config: "DeepseekV4") -> None:
        heads, size = config.index_n_heads, config.index_head_dim
        self.kernels = builder.kernels.sparse
        self.keys = _Compressor(builder, name, config, _CSA, size)
        self.q_proj = replicated_linear(builder, Stored(f"{name}.q_b_proj"), heads * size, config.q_lora_rank)
        self.weights_proj = scoring_linear(builder, Stored(f"{name}.scorer.weights_proj"), heads)
        self.rotation = config.rotation(size)
        self.top_k = config.index_topk
        self.caches = self.keys.caches

    def __call__(self, x: Tensor, query_input: Tensor, angles: Tensor, batch: Batch) -> Selection:
        queries = self.q_proj(query_input)
        self.kernels.rotate(queries, angles, self.rotation)
        return self.kernels.select(queries, self.weights_proj(x), batch, self.keys(x, batch), self.top_k)


class _Attention:
    """Ranks divide the heads, in the groups that the first of the two output projections takes."""

    def __init__(self, builder: LayerBuilder, name: str, config: "DeepseekV4", kind: _Kind) -> None:
        heads, size, epsilon, shard = config.heads.query, config.heads.size, config.rms_norm_eps, builder.shard
        self.kernels = builder.kernels
        sinks = builder.for_our_heads(f"{name}.sinks", heads)
        self.spec = AttentionSpec(Heads(heads // shard.size, 1, size, latent=size), scale=size**-0.5, sinks=sinks)
        self.rotary = builder.rotary(
            config.rope_parameters if kind == _WINDOW else config.compress_rope, config.rope_size
        )

        self.q_down = replicated_linear(builder, Stored(f"{name}.q_a_proj"), config.q_lora_rank, builder.hidden_size)
        self.q_norm = rms_norm(builder, f"{name}.q_a_norm", epsilon, size=config.q_lora_rank)
        self.q_up = Linear(
            builder, parts_by_output([Stored(f"{name}.q_b_proj")], config.q_lora_rank, [heads], size, shard)
        )
        self.q_rotation = config.rotation(size, norm_with(builder, torch.ones(size), epsilon))
        self.kv_proj = replicated_linear(builder, Stored(f"{name}.kv_proj"), size, builder.hidden_size)
        self.kv_rotation = config.rotation(size, rms_norm(builder, f"{name}.kv_norm", epsilon, size=size))
        refuse_cache_scales(builder, name, parts="k")
        self.window = EntryCache(builder, size, window=config.sliding_window)
        self.compressor = None if kind == _WINDOW else _Compressor(builder, f"{name}.compressor", config, kind, size)
        self.indexer = _Indexer(builder, f"{name}.compressor.indexer", config) if kind == _CSA else None

        groups, rank = config.o_groups, config.o_lora_rank
        self.out_rotation = config.rotation(size)._replace(inverse=True)  # the values were turned, being keys too
        (part,) = parts_by_output([Stored(f"{name}.o_a_proj")], heads * size // groups, [groups], rank, shard)
        (self.out_by_group,) = builder.matrices.derived(part, lambda weights: weights.unflatten(0, (-1, rank)))
        self.out = RowParallelLinear(builder, Stored(f"{name}.o_b_proj"), count=groups, unit=rank)
        self.caches: list[Cache] = [self.window]
        self.caches += [cache for each in (self.compressor, self.indexer) if each for cache in each.caches]

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        sparse = self.kernels.sparse
        angles = sparse.angles(batch, self.rotary)
        query_input = self.q_norm(self.q_down(x))
        queries = self.q_up(query_input)
        sparse.rotate(queries, angles, self.q_rotation)
        kv = self.kv_proj(x)
        sparse.rotate(kv, angles, self.kv_rotation)
        compressed = self.compressor(x, batch) if self.compressor else None
        selected = self.indexer(x, query_input, angles, batch) if self.indexer else None
        attended = sparse.attend(queries, batch, self.spec, compressed, selected, recent=self.window.write(kv, batch))
        sparse.rotate(attended, angles, self.out_rotation)
        return self.out(self.kernels.linear_by_head(attended, self.out_by_group))


class HyperConnected(Llama):
    """A family with several streams that hyper-connections mix. Its MTP head has one stream, and the usual `block`."""

    hc_mult: Literal[2, 4] = 4
    hc_sinkhorn_iters: PositiveInt = 20
    hc_eps: PositiveFloat = 1e-6

    def build(self, builder: LayerBuilder) -> Model:
        streams = HyperConnections(builder, self.hc_mult, self.hc_sinkhorn_iters, self.hc_eps, self.rms_norm_eps)
        blocks: list[Block] = [Widening(builder.kernels, self.hc_mult)]
        for index in range(self.num_hidden_layers):
            layer = f"layers.{index}"
            usual = self.pre_norm_block(builder, layer, index)
            blocks.append(streams.block(layer, usual.attention_norm, usual.attention, usual.mlp_norm, usual.mlp))
        blocks.append(self.narrowing(streams, self.norm(builder, "norm")))
        embed, head = embedding_and_head(builder, self.vocab_size, self.tie_word_embeddings)
        return Model(embed, blocks, None, head)

    def narrowing(self, streams: HyperConnections, norm: Norm) -> Block:
        return streams.mean_end(norm)


class DeepseekV4(HyperConnected):
    architecture = "DeepseekV4ForCausalLM"
    model_type = "deepseek_v4"
    rope_keys = (*Llama.rope_keys, "compress_rope_theta", "qk_rope_head_dim")
    per_layer_keys = ("layer_types", "mlp_layer_types")
    tensor_renames = _RENAMES

    intermediate_size: PositiveInt = Field(
        2048, validation_alias=AliasChoices("moe_intermediate_size", "intermediate_size")
    )
    max_position_embeddings: PositiveInt = 1048576
    num_key_value_heads: Literal[1] = 1
    head_dim: PositiveInt = 512
    q_lora_rank: PositiveInt = 1024
    o_groups: PositiveInt = 8
    o_lora_rank: PositiveInt = 1024
    sliding_window: PositiveInt = 128
    compress_rope: Rope = Field(discriminator="rope_type")
    layer_types: list[_Kind] | None = None
    compress_ratios: list[Literal[0, 4, 128]] | None = None  # the same as published, with the MTP head's at the end
    compress_rates: dict[_Kind, Ratio]
    index_topk: PositiveInt = 512
    index_n_heads: PositiveInt = 64
    index_head_dim: PositiveInt = 128
    n_routed_experts: PositiveInt = Field(256, validation_alias=ROUTED_EXPERTS)
    num_experts_per_tok: PositiveInt = 6
    routed_scaling_factor: PositiveFloat = 1.5
    swiglu_limit: PositiveFloat = 10.0
    scoring_func: Literal["sqrtsoftplus", "sigmoid"] = "sqrtsoftplus"
    mlp_layer_types: list[Literal["hash_moe", "moe"]] | None = None
    num_hash_layers: NonNegativeInt = 3
    n_shared_experts: Literal[1] = 1
    norm_topk_prob: Literal[True] = True
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False

    def narrowing(self, streams: HyperConnections, norm: Norm) -> Block:
        return streams.learned_end(norm)

    def mixer(self, builder: LayerBuilder, layer: str, index: int) -> Mixer:
        return _Attention(builder, f"{layer}.self_attn", self, self.kind(index))

    def feed_forward(self, builder: LayerBuilder, layer: str, index: int) -> FeedForward:
        name = f"{layer}.mlp"
        count, top_k = self.n_routed_experts, self.num_experts_per_tok
        if self.mlp_layer_types[index] == "hash_moe" if self.mlp_layer_types else index < self.num_hash_layers:
            scores = SigmoidScores(table=hash_table(builder, f"{name}.gate.tid2eid", self.vocab_size, top_k, count))
        else:
            scores = sigmoid_scores(builder, [f"{name}.gate.e_score_correction_bias"], count)
        activation = ClampedSwiglu(alpha=1.0, limit=self.swiglu_limit, offset=0.0)
        return Experts(
            builder,
            StoredExperts(blocks=(name,), experts=(NUMBERED, FUSED, ONE_BY_ONE)),
            count=count,
            top_k=top_k,
            width=self.intermediate_size,
            activation=activation,
            shared=SharedExpert(builder, f"{name}.shared_experts", self.intermediate_size, activation=activation),
            scales=self.routed_scaling_factor,
            sigmoid=scores._replace(is_sqrt_softplus=self.scoring_func == "sqrtsoftplus"),
        )

    def kind(self, index: int) -> _Kind:
        if self.layer_types:
            return self.layer_types[index]
        if self.compress_ratios:
            return _KINDS[self.compress_ratios[index]]
        return _CSA if index > 2 and index % 2 else _HCA

    def rotation(self, size: int, norm: Norm | None = None) -> Rotation:
        """A head's last dimensions turn."""
        return Rotation(size, first=size - self.rope_size, interleaved=True, norm=norm.weights if norm else None)

    @property
    def rope_size(self) -> int:
        return self.rope_parameters.turning_size(self.head_dim)

    @property
    def block_multiple(self) -> int:
        return max(self.compress_rates.values())

    @property
    def context_length(self) -> int:
        return self.compress_rope.context_length(self.max_position_embeddings)

    @property
    def expert_count(self) -> int:
        return self.n_routed_experts

    @property
    def head_counts(self) -> tuple[set[int], set[int]]:
        return {self.heads.query, self.o_groups}, {1}

    @classmethod
    def read_ropes(cls, fields: dict[str, Any], max_positions: object) -> dict[str, object]:
        """transformers 5 keeps the two ropes apart. As published, the scaling is only that of the compressed layers."""
        main = {"rope_theta": fields.get("rope_theta"), "partial_rotary_factor": fields.get("partial_rotary_factor")}
        compress = fields | {"rope_theta": fields.get("compress_rope_theta")}
        if isinstance(both := fields.get("rope_parameters"), dict) and "main" in both:
            main, compress = {"rope_parameters": both["main"]}, compress | {"rope_parameters": both.get("compress")}
        turning, size = fields.get("qk_rope_head_dim", 64), fields.get("head_dim", 512)
        share = turning / size if isinstance(turning, int) and isinstance(size, int) and size else 1.0
        scaled = gather_rope(compress, max_positions, RopeDefaults(theta=1.6e5, share=share))
        if isinstance(scaled, dict) and scaled["rope_type"] == "yarn":
            scaled.setdefault("attention_factor", 1.0)
        return {"rope_parameters": gather_rope(main, max_positions, RopeDefaults(1e4, share)), "compress_rope": scaled}

    @model_validator(mode="before")
    @classmethod
    def _gather_rates(cls, fields: dict[str, Any]) -> dict[str, Any]:
        rates = {_CSA: fields.get("compress_rate_csa", 4), _HCA: fields.get("compress_rate_hca", 128)}
        return fields | {"compress_rates": fields.get("compress_rates") or rates}

    @model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        if self.compress_ratios and len(self.compress_ratios) < self.num_hidden_layers:
            raise ValueError(
                f"compress_ratios has {len(self.compress_ratios)} entries for {self.num_hidden_layers} layers"
            )
        if self.compress_rates.keys() != {_CSA, _HCA}:
            raise ValueError(f"compress_rates must hold {_CSA} and {_HCA}")
        if self.num_attention_heads % self.o_groups:
            raise ValueError("num_attention_heads is not a multiple of o_groups")
        if self.rope_size > self.index_head_dim or self.rope_size != self.compress_rope.turning_size(self.head_dim):
            raise ValueError("both ropes must turn as many dimensions, and no more than index_head_dim")
        if self.num_experts_per_tok > self.n_routed_experts:
            raise ValueError("num_experts_per_tok is more than n_routed_experts")
        return self
