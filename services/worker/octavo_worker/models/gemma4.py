"""Gemma 4: global layers with heads of their own, and by size experts, embeddings for each layer or shared KV."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from octavo_worker.checkpoint.stored import FUSED, ONE_BY_ONE, Stored, StoredExperts, gated_mlp
from octavo_worker.models.base import ModelConfig
from octavo_worker.models.nested import NestedText, VisionWiring
from octavo_worker.models.rope import Rope, gather_gemma_ropes

if TYPE_CHECKING:
    from octavo_worker.layers import gemma4
    from octavo_worker.layers.attention import Attention
    from octavo_worker.layers.catalog import LayerCatalog
    from octavo_worker.layers.decoder import Model
    from octavo_worker.layers.vocabulary import Embedding

_LayerType = Literal["full_attention", "sliding_attention"]
_GLOBAL_EVERY = 6  # layers, without `layer_types`
_DEFAULT_ROPES = {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}}


class _LayerHeads(BaseModel):
    model_config = ConfigDict(extra="forbid")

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
    layer_types: list[_LayerType] | None = None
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

    # Shapes

    def slides(self, index: int) -> bool:
        if index == self.num_hidden_layers - 1:  # transformers makes the last one global, whatever the config says
            return False
        return self.layer_types[index] == "sliding_attention" if self.layer_types else (index + 1) % _GLOBAL_EVERY != 0

    def window(self, index: int) -> int:
        return self.sliding_window if self.slides(index) else 0

    def heads(self, index: int) -> tuple[int, int]:
        """A layer's KV heads, and their size."""
        own = _LayerHeads()
        if self.per_layer_config is not None:
            own = self.per_layer_config.get(index, own)
        elif not self.slides(index):
            count = self.num_global_key_value_heads if self.attention_k_eq_v else None
            own = _LayerHeads(head_dim=self.global_head_dim, num_key_value_heads=count)
        return own.num_key_value_heads or self.kv_heads, own.head_dim or self.head_size

    def shares_kv(self, index: int) -> bool:
        return index >= self.num_hidden_layers - self.num_kv_shared_layers

    def projections(self, index: int) -> str:
        """The stored layers that give its queries, keys and values."""
        if self.shares_kv(index):
            return "q"
        return "qkk" if self.attention_k_eq_v and not self.slides(index) else "qkv"

    def mlp_width(self, index: int) -> int:
        return self.intermediate_size * (2 if self.use_double_wide_mlp and self.shares_kv(index) else 1)

    @property
    def spare_tensors(self) -> tuple[str, ...]:
        sharing = filter(self.shares_kv, range(self.num_hidden_layers))
        parts = ("k_proj", "v_proj", "k_norm", "v_norm")
        return tuple(f"layers.{index}.self_attn.{part}." for index in sharing for part in parts)

    @property
    def kv_head_counts(self) -> set[int]:
        return {self.heads(index)[0] for index in range(self.num_hidden_layers)}

    @property
    def expert_count(self) -> int:
        return (self.num_experts or 0) if self.enable_moe_block else 0

    @property
    def attention_parameters(self) -> int:
        def outputs(index: int) -> int:
            kv_heads, size = self.heads(index)
            num_kv_projections = len(set(self.projections(index))) - 1
            return size * (2 * self.num_attention_heads + num_kv_projections * kv_heads)

        return self.hidden_size * sum(map(outputs, range(self.num_hidden_layers)))

    @property
    def feed_forward_parameters(self) -> int:
        beside_mlp = self.expert_count * (self.moe_intermediate_size or 0) + self.hidden_size_per_layer_input
        return sum(3 * self.hidden_size * (self.mlp_width(i) + beside_mlp) for i in range(self.num_hidden_layers))

    @property
    def table_parameters(self) -> int:
        per_layer = self.vocab_size_per_layer_input * self.hidden_size_per_layer_input
        return super().table_parameters + self.num_hidden_layers * per_layer

    # Building

    def build(self, layers: LayerCatalog) -> Model:
        tables = self._layer_tables(layers)
        latest: dict[bool, Attention] = {}  # the last layer of each type that has its own keys and values
        built = []
        for index in range(self.num_hidden_layers):
            name = f"layers.{index}"
            if self.shares_kv(index):
                attention = self._attention(layers, index, lender=latest[self.slides(index)])
            else:
                attention = latest[self.slides(index)] = self._attention(layers, index, lender=None)
            layer = layers.Gemma4Layer(
                kernels=layers.kernels,
                before_attention=layers.norm(f"{name}.input_layernorm", self.rms_norm_eps),
                attention=attention,
                after_attention=layers.norm(f"{name}.post_attention_layernorm", self.rms_norm_eps),
                before_mlp=layers.norm(f"{name}.pre_feedforward_layernorm", self.rms_norm_eps),
                mlp=layers.mlp(
                    gated_mlp(f"{name}.mlp"), width=self.mlp_width(index), activation="gelu_tanh", gated=True
                ),
                experts=self._experts(layers, name) if self.enable_moe_block else None,
                after_mlp=layers.norm(f"{name}.post_feedforward_layernorm", self.rms_norm_eps),
                embedding=self._embedding(layers, index, embed=tables[index]) if tables else None,
                scalar=layers.vector(f"{name}.layer_scalar", 1).item(),
            )
            built.append(layer)
        vocabulary = layers.vocabulary(
            tokens="embed_tokens",
            head="lm_head",
            embedding_scale=layers.rounded(math.sqrt(self.hidden_size)),
            logit_cap=self.final_logit_softcapping,
        )
        return layers.Gemma4Decoder(
            embed=vocabulary.embed, layers=built, norm=layers.norm("norm", self.rms_norm_eps), head=vocabulary.logits
        )

    def _attention(self, layers: LayerCatalog, index: int, lender: Attention | None) -> Attention:
        name = f"layers.{index}.self_attn"
        kv_heads, head_size = self.heads(index)
        norms = layers.head_norms(
            queries=f"{name}.q_norm",
            keys=f"{name}.q_norm" if lender else f"{name}.k_norm",
            head_size=head_size,
            epsilon=self.rms_norm_eps,
        )
        return layers.attention(
            qkv=[Stored(f"{name}.{part}_proj", bias=self.attention_bias) for part in self.projections(index)],
            out=Stored(f"{name}.o_proj", bias=self.attention_bias),
            query_heads=self.num_attention_heads,
            kv_heads=kv_heads,
            head_size=head_size,
            scale=1.0,
            window=self.window(index),
            rope=self.local_rope if self.slides(index) else self.rope_parameters,
            norms=norms._replace(on_values=True),
            lender=lender,
        )

    def _experts(self, layers: LayerCatalog, name: str) -> gemma4.ExpertsBesideMlp:
        assert self.top_k_experts and self.moe_intermediate_size
        router_scale = layers.vector(f"{name}.router.scale", self.hidden_size) / math.sqrt(self.hidden_size)
        return layers.ExpertsBesideMlp(
            mlp_norm=layers.norm(f"{name}.post_feedforward_layernorm_1", self.rms_norm_eps),
            router_norm=layers.norm_with(router_scale, self.rms_norm_eps),
            input_norm=layers.norm(f"{name}.pre_feedforward_layernorm_2", self.rms_norm_eps),
            experts=layers.experts(
                StoredExperts(blocks=(name,), routers=("router.proj",), experts=(FUSED, ONE_BY_ONE)),
                num_experts=self.expert_count,
                top_k=self.top_k_experts,
                renormalize=True,
                width=self.moe_intermediate_size,
                activation="gelu_tanh",
                scales=layers.vector(f"{name}.router.per_expert_scale", self.expert_count),
            ),
            output_norm=layers.norm(f"{name}.post_feedforward_layernorm_2", self.rms_norm_eps),
        )

    def _layer_tables(self, layers: LayerCatalog) -> list[Embedding]:
        width = self.hidden_size_per_layer_input
        if not width:
            return []
        return layers.embeddings(
            "embed_tokens_per_layer",
            length=self.vocab_size_per_layer_input,
            count=self.num_hidden_layers,
            width=width,
            scale=layers.rounded(math.sqrt(width)),
        )

    def _embedding(self, layers: LayerCatalog, index: int, embed: Embedding) -> gemma4.LayerEmbedding:
        name = f"layers.{index}"
        width = self.hidden_size_per_layer_input
        context = layers.linears.replicated(
            Stored("per_layer_model_projection"),
            outputs=self.num_hidden_layers * width,
            inputs=self.hidden_size,
            rows=slice(index * width, (index + 1) * width),
        )
        # The model divides the context by the root of the hidden size. Before a norm, that is a larger epsilon.
        context_epsilon = self.rms_norm_eps * self.hidden_size
        return layers.LayerEmbedding(
            kernels=layers.kernels,
            embed=embed,
            context=context,
            context_norm=layers.norm_with(layers.vector("per_layer_projection_norm.weight", width), context_epsilon),
            gate=layers.linears.replicated(
                Stored(f"{name}.per_layer_input_gate"), outputs=width, inputs=self.hidden_size
            ),
            out=layers.linears.replicated(
                Stored(f"{name}.per_layer_projection"), outputs=self.hidden_size, inputs=width
            ),
            out_norm=layers.norm(f"{name}.post_per_layer_input_norm", self.rms_norm_eps),
        )

    # Checks

    @model_validator(mode="before")
    @classmethod
    def _gather_ropes(cls, fields: dict[str, Any]) -> dict[str, Any]:
        with_default = fields | {"rope_parameters": fields.get("rope_parameters") or _DEFAULT_ROPES}
        positions = fields.get("max_position_embeddings", cls.model_fields["max_position_embeddings"].default)
        return fields | gather_gemma_ropes(with_default, max_positions=positions)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(f"layer_types has {len(self.layer_types)} entries for {self.num_hidden_layers} layers")
        lent: dict[bool, tuple[int, int]] = {}
        for index in range(self.num_hidden_layers):
            kv_heads, size = self.heads(index)
            if self.num_attention_heads % kv_heads or size % 2:
                raise ValueError(f"layer {index} has {kv_heads} KV heads of {size}, which do not suit its query heads")
            if not self.shares_kv(index):
                lent[self.slides(index)] = kv_heads, size
            elif lent.get(self.slides(index)) != (kv_heads, size):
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


class Gemma4(Gemma4Text, NestedText):
    architecture = "Gemma4ForConditionalGeneration"
    model_type = "gemma4"
    text_model_type = Gemma4Text.model_type
    vision = VisionWiring(modules=("vision_tower", "embed_vision"), reads_as_padding=True)

    def sees_ahead(self, has_window: bool) -> bool:
        return has_window and self.use_bidirectional_attention == "vision"
