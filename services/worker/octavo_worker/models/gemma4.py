"""Gemma 4: global layers with heads of their own, and by size experts, embeddings for each layer or shared KV."""

import math
from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import AliasChoices, BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from octavo_worker.checkpoint.stored import (
    FUSED,
    ONE_BY_ONE,
    Stored,
    StoredAttention,
    StoredExperts,
    gated_mlp,
    rows_of,
)
from octavo_worker.kernels.interface import Batch, Heads, Term, Update
from octavo_worker.layers.attention import Attention
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.decoder import Model, PagedCache, Stream
from octavo_worker.layers.feed_forward import Experts, Mlp
from octavo_worker.layers.linear import Linear, replicated_linear
from octavo_worker.layers.norm import Norm, norm_with, qk_norms, rms_norm
from octavo_worker.layers.rotary import Rope
from octavo_worker.layers.vocabulary import Embedding, embedding_and_head
from octavo_worker.models.base import LayerTypes, ModelConfig, VisionWiring, is_sliding
from octavo_worker.models.rope import gather_gemma_ropes

_GLOBAL_EVERY = 6  # layers, without `layer_types`
_DEFAULT_ROPES = {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}}


class _LayerHeads(BaseModel, extra="forbid"):
    head_dim: PositiveInt | None = None
    num_key_value_heads: PositiveInt | None = None


class Gemma4Text(ModelConfig):
    architecture = "Gemma4ForCausalLM"
    model_type = "gemma4_text"
    overflows_float16 = True

    vocab_size: PositiveInt = 262144
    hidden_size: PositiveInt = 2304
    intermediate_size: PositiveInt = 9216
    num_hidden_layers: PositiveInt = 30
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    max_position_embeddings: PositiveInt = 131072
    tie_word_embeddings: bool = True
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    final_logit_softcapping: PositiveFloat | None = None
    use_bidirectional_attention: Literal["vision"] | None = None
    use_double_wide_mlp: bool = False  # in the layers that share KV

    sliding_window: PositiveInt = 512
    layer_types: LayerTypes = None
    rope_parameters: Rope = Field(discriminator="rope_type")  # of the global layers
    local_rope: Rope = Field(discriminator="rope_type")
    # The global layers' heads. Newer releases of transformers write them for each layer.
    global_head_dim: PositiveInt = 512
    num_global_key_value_heads: PositiveInt | None = None
    per_layer_config: dict[int, _LayerHeads] | None = None
    attention_k_eq_v: bool = False  # a global layer's values come from its key projection
    num_kv_shared_layers: NonNegativeInt = 0

    hidden_size_per_layer_input: NonNegativeInt = 256
    vocab_size_per_layer_input: PositiveInt = 262144

    enable_moe_block: bool = False
    num_experts: PositiveInt | None = None
    top_k_experts: PositiveInt | None = None
    moe_intermediate_size: PositiveInt | None = Field(
        None, validation_alias=AliasChoices("moe_intermediate_size", "expert_intermediate_size")
    )

    def build(self, builder: LayerBuilder) -> Model:
        indices = range(self.num_hidden_layers)
        per_layer = [_LayerEmbedding(builder, self, index) for index in indices if self.hidden_size_per_layer_input]
        blocks = []
        caches: dict[bool, PagedCache] = {}  # of the last local layer and the last global one
        for index in indices:
            borrowed = caches[self.slides(index)] if self.shares_kv(index) else None
            blocks.append(_Block(builder, self, index, borrowed))
            caches[self.slides(index)] = blocks[-1].attention.cache
        embed, head = embedding_and_head(
            builder,
            self.vocab_size,
            self.tie_word_embeddings,
            embedding_scale=builder.rounded(math.sqrt(self.hidden_size)),
            logit_cap=self.final_logit_softcapping,
        )
        return Model(_Embeddings(embed, per_layer), blocks, rms_norm(builder, "norm", self.rms_norm_eps), head)

    def slides(self, index: int) -> bool:
        if index == self.num_hidden_layers - 1:  # transformers makes the last one global, whatever the config says
            return False
        return is_sliding(self.layer_types, index, by_default=(index + 1) % _GLOBAL_EVERY != 0)

    def window(self, index: int) -> int:
        return self.sliding_window if self.slides(index) else 0

    def layer_heads(self, index: int) -> Heads:
        own = _LayerHeads()
        if self.per_layer_config is not None:
            own = self.per_layer_config.get(index, own)
        elif not self.slides(index):
            count = self.num_global_key_value_heads if self.attention_k_eq_v else None
            own = _LayerHeads(head_dim=self.global_head_dim, num_key_value_heads=count)
        return Heads(self.heads.query, own.num_key_value_heads or self.heads.key_value, own.head_dim or self.heads.size)

    def shares_kv(self, index: int) -> bool:
        return index >= self.num_hidden_layers - self.num_kv_shared_layers

    @property
    def spare_tensors(self) -> tuple[str, ...]:
        sharing = filter(self.shares_kv, range(self.num_hidden_layers))
        parts = ("k_proj", "v_proj", "k_norm", "v_norm")
        return tuple(f"layers.{index}.self_attn.{part}." for index in sharing for part in parts)

    @property
    def head_counts(self) -> tuple[set[int], set[int]]:
        return {self.heads.query}, {self.layer_heads(index).key_value for index in range(self.num_hidden_layers)}

    @property
    def expert_count(self) -> int:
        return (self.num_experts or 0) if self.enable_moe_block else 0

    @model_validator(mode="before")
    @classmethod
    def _gather_ropes(cls, fields: dict[str, Any]) -> dict[str, Any]:
        with_default = fields | {"rope_parameters": fields.get("rope_parameters") or _DEFAULT_ROPES}
        positions = fields.get("max_position_embeddings", cls.model_fields["max_position_embeddings"].default)
        return fields | gather_gemma_ropes(with_default, max_positions=positions)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        lent: dict[bool, Heads] = {}
        for index in range(self.num_hidden_layers):
            heads = self.layer_heads(index)
            if heads.query % heads.key_value or heads.size % 2:
                found = f"layer {index} has {heads.key_value} KV heads of {heads.size}"
                raise ValueError(f"{found}, which do not suit its query heads")
            if not self.shares_kv(index):
                lent[self.slides(index)] = heads
            elif lent.get(self.slides(index)) != heads:
                raise ValueError(
                    f"num_kv_shared_layers leaves layer {index} no earlier layer of its kind to share with"
                )
        if self.enable_moe_block and not (
            self.moe_intermediate_size and 0 < (self.top_k_experts or 0) <= self.expert_count
        ):
            raise ValueError("enable_moe_block needs moe_intermediate_size, num_experts, and top_k_experts within that")
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input < self.vocab_size:
            raise ValueError("vocab_size_per_layer_input is below vocab_size")
        return self


class Gemma4(Gemma4Text):
    architecture = "Gemma4ForConditionalGeneration"
    model_type = "gemma4"
    text_model_type = Gemma4Text.model_type
    vision = VisionWiring(modules=("vision_tower", "embed_vision"), reads_as_padding=True)

    @property
    def image_tokens_see_ahead(self) -> bool:
        return self.use_bidirectional_attention == "vision"


class Gemma4UnifiedText(Gemma4Text):
    architecture = "Gemma4UnifiedForCausalLM"
    model_type = "gemma4_unified_text"

    max_position_embeddings: PositiveInt = 262144
    use_bidirectional_attention: Literal["vision"] | None = "vision"
    sliding_window: PositiveInt = 1024
    hidden_size_per_layer_input: Literal[0] = 0
    enable_moe_block: Literal[False] = False


class Gemma4Unified(Gemma4UnifiedText, Gemma4):
    """The 12B size, in which a projection of an image's patches takes the place of a vision tower."""

    architecture = "Gemma4UnifiedForConditionalGeneration"
    model_type = "gemma4_unified"
    text_model_type = Gemma4UnifiedText.model_type
    vision = VisionWiring(modules=("embed_vision",))
    tensor_renames = (
        (r"^vision_embedder\.", "embed_vision."),
        (r"^embed_vision\.embedding_projection\.", "embed_vision.multimodal_embedder.embedding_projection."),
    )


class _Block:
    def __init__(self, builder: LayerBuilder, config: Gemma4Text, index: int, borrowed: PagedCache | None) -> None:
        name = f"layers.{index}"
        epsilon = config.rms_norm_eps
        width = config.intermediate_size * (2 if config.use_double_wide_mlp and borrowed else 1)
        self.kernels = builder.kernels
        self.before_attention = rms_norm(builder, f"{name}.input_layernorm", epsilon)
        self.attention = _attention(builder, config, index, borrowed)
        self.after_attention = rms_norm(builder, f"{name}.post_attention_layernorm", epsilon)
        self.before_mlp = rms_norm(builder, f"{name}.pre_feedforward_layernorm", epsilon)
        self.mlp = Mlp(builder, gated_mlp(f"{name}.mlp"), width, activation="gelu_tanh")
        self.experts = _ExpertsBesideMlp(builder, config, name) if config.enable_moe_block else None
        self.after_mlp = rms_norm(builder, f"{name}.post_feedforward_layernorm", epsilon)
        self.layer_input = _LayerInput(builder, config, index) if config.hidden_size_per_layer_input else None
        self.scalar = builder.vector(f"{name}.layer_scalar", 1).item()
        self.caches = self.attention.caches

    def __call__(self, stream: Stream, batch: Batch) -> Stream:
        stream.add(self.attention(stream.normed(self.before_attention), batch), norm=self.after_attention)
        if self.experts:
            stream.add(self.experts(stream, self.before_mlp, self.mlp, batch), norm=self.after_mlp)
        else:
            stream.add(self.mlp(stream.normed(self.before_mlp), batch), norm=self.after_mlp)
        if self.layer_input:
            self.kernels.add_and_norm(stream.residual, stream.take_pending(), norms=[])
            stream.add(self.layer_input(stream), norm=self.layer_input.norm)
        stream.pending = stream.take_pending()._replace(stream_scale=self.scalar)
        return stream


def _attention(builder: LayerBuilder, config: Gemma4Text, index: int, borrowed: PagedCache | None) -> Attention:
    name = f"layers.{index}.self_attn"
    heads = config.layer_heads(index)
    is_local = config.slides(index)
    projections = "qkk" if config.attention_k_eq_v and not is_local else "qkv"
    qkv = [Stored(f"{name}.{part}_proj", bias=config.attention_bias) for part in ("q" if borrowed else projections)]
    norms = qk_norms(builder, name, heads.size, config.rms_norm_eps, keys="q_norm" if borrowed else "k_norm")
    return Attention(
        builder,
        StoredAttention(qkv, out=Stored(f"{name}.o_proj", bias=config.attention_bias)),
        heads,
        rope=config.local_rope if is_local else config.rope_parameters,
        window=config.window(index),
        scale=1.0,
        norms=norms._replace(on_values=True),
        is_causal=not (is_local and config.image_tokens_see_ahead),
        borrowed_cache=borrowed,
    )


class _ExpertsBesideMlp:
    """The MLP, the experts and their router each normalize the residual stream in their own way."""

    def __init__(self, builder: LayerBuilder, config: Gemma4Text, name: str) -> None:
        assert config.top_k_experts and config.moe_intermediate_size
        epsilon = config.rms_norm_eps
        router_scale = builder.vector(f"{name}.router.scale", config.hidden_size) / math.sqrt(config.hidden_size)
        self.kernels = builder.kernels
        self.after_mlp = rms_norm(builder, f"{name}.post_feedforward_layernorm_1", epsilon)
        self.before_router = norm_with(builder, router_scale, epsilon)
        self.before_experts = rms_norm(builder, f"{name}.pre_feedforward_layernorm_2", epsilon)
        self.experts = Experts(
            builder,
            StoredExperts(blocks=(name,), routers=("router.proj",), experts=(FUSED, ONE_BY_ONE)),
            count=config.expert_count,
            top_k=config.top_k_experts,
            width=config.moe_intermediate_size,
            activation="gelu_tanh",
            scales=builder.vector(f"{name}.router.per_expert_scale", config.expert_count),
        )
        self.after_experts = rms_norm(builder, f"{name}.post_feedforward_layernorm_2", epsilon)

    def __call__(self, stream: Stream, before_mlp: Norm, mlp: Mlp, batch: Batch) -> Update:
        norms = [before_mlp.weights, self.before_router.weights, self.before_experts.weights]
        for_mlp, for_router, for_experts = self.kernels.add_and_norm(stream.residual, stream.take_pending(), norms)
        of_mlp = Term(mlp(for_mlp, batch), norm=self.after_mlp.weights)
        (of_experts,) = self.experts(for_experts, batch, router_input=for_router).terms
        return Update(terms=(of_experts._replace(norm=self.after_experts.weights), of_mlp))


class _LayerEmbedding:
    """Of the E2B and E4B sizes: one layer's small embedding of a token, mixed with a projection of the main one."""

    def __init__(self, builder: LayerBuilder, config: Gemma4Text, index: int) -> None:
        width = config.hidden_size_per_layer_input
        all_widths = config.num_hidden_layers * width  # the layers' lie side by side
        start = index * width
        self.kernels = builder.kernels
        self.embed = Embedding(
            builder,
            "embed_tokens_per_layer",
            shape=(config.vocab_size_per_layer_input, all_widths),
            scale=builder.rounded(math.sqrt(width)),
            columns=slice(start, start + width),
            vocab_size=config.vocab_size,
        )
        projection = Stored("per_layer_model_projection")
        self.projection = Linear(builder, rows_of(projection, all_widths, config.hidden_size, spans=[(start, width)]))
        # The model divides the projection by the root of the hidden size. Before a norm, that is a larger epsilon.
        self.norm = rms_norm(builder, "per_layer_projection_norm", config.rms_norm_eps * config.hidden_size, size=width)

    def __call__(self, embedded: Tensor, batch: Batch) -> Tensor:
        x = self.embed.look_up(batch)
        projected = Term(self.projection(embedded), norm=self.norm.weights)
        self.kernels.add_and_norm(x, Update(terms=(projected,), stream_scale=math.sqrt(0.5)), norms=[])
        return x


@dataclass
class _Embeddings:
    """The layers' own are made at the start, since the first block overwrites the main one."""

    main: Embedding
    per_layer: list[_LayerEmbedding]

    def __call__(self, batch: Batch) -> Stream:
        stream = self.main(batch)
        stream.others = [embed(stream.residual, batch) for embed in self.per_layer]
        return stream


class _LayerInput:
    """A block's update from its own embedding, which the residual stream gates."""

    def __init__(self, builder: LayerBuilder, config: Gemma4Text, index: int) -> None:
        name = f"layers.{index}"
        width = config.hidden_size_per_layer_input
        self.kernels = builder.kernels
        self.index = index
        self.gate = replicated_linear(builder, Stored(f"{name}.per_layer_input_gate"), width, config.hidden_size)
        self.out = replicated_linear(builder, Stored(f"{name}.per_layer_projection"), config.hidden_size, width)
        self.norm = rms_norm(builder, f"{name}.post_per_layer_input_norm", config.rms_norm_eps)

    def __call__(self, stream: Stream) -> Tensor:
        both = self.kernels.concatenate([self.gate(stream.residual), stream.others[self.index]])
        return self.out(self.kernels.activate(both, activation="gelu_tanh", gated=True))
