"""Llama. The families that descend from it override the parts in which they differ."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from octavo_runtime.overrides import ROPE_FIELDS
from octavo_worker.checkpoint.stored import MtpNames, Stored, gated_mlp
from octavo_worker.models.base import ModelConfig
from octavo_worker.models.rope import QueryGrowth, Rope, gather_rope

if TYPE_CHECKING:
    from octavo_worker.kernels.interface import HeadNorms
    from octavo_worker.layers.catalog import LayerCatalog
    from octavo_worker.layers.decoder import Decoder, Mixer, Sublayer
    from octavo_worker.layers.mtp import MtpLayer
    from octavo_worker.layers.norm import Norm


class Llama(ModelConfig):
    architecture = "LlamaForCausalLM"
    model_type = "llama"
    rope_keys: ClassVar[tuple[str, ...]] = ROPE_FIELDS
    default_rope_theta: ClassVar[float] = 10000.0
    norm_offset: ClassVar[float] = 0.0  # its norms multiply by this plus their weight
    default_rotary_share: ClassVar[float | None] = None

    intermediate_size: PositiveInt
    max_position_embeddings: PositiveInt = 2048
    tie_word_embeddings: bool = False
    hidden_act: Literal["silu", "swish"] = "silu"
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_parameters: Rope = Field(discriminator="rope_type")
    rope_interleaved: Literal[False] = False
    use_rope: Literal[True] = True
    position_embedding_type: Literal["rope", "rotary"] | None = None

    @property
    def feed_forward_parameters(self) -> int:
        return self.num_hidden_layers * 3 * self.hidden_size * self.intermediate_size

    @property
    def context_length(self) -> int:
        return self.rope_parameters.context_length(self.max_position_embeddings)

    @property
    def attention_scale(self) -> float | None:
        """None is the usual one over the square root of a head's size."""
        return None

    @property
    def query_growth(self) -> QueryGrowth | None:
        return None

    @property
    def mtp_names(self) -> MtpNames | None:
        """If the family's checkpoints may have an MTP head. Its layer's index follows the last."""
        return None

    def build(self, layers: LayerCatalog) -> Decoder:
        return layers.decoder(
            sublayers=self.sublayers(layers),
            norm=layers.norm("norm", self.rms_norm_eps, offset=self.norm_offset),
            tokens="embed_tokens",
            head="lm_head",
        )

    def build_mtp(self, layers: LayerCatalog, model: Decoder, names: MtpNames) -> MtpLayer:
        def norm(name: str) -> Norm:
            return layers.norm(name, self.rms_norm_eps, offset=self.norm_offset)

        return layers.mtp_layer(
            model,
            embedding_norm=norm(names.embedding_norm),
            hidden_norm=norm(names.hidden_norm),
            projection=Stored(names.projection),
            sublayers=self.layer(layers, index=self.num_hidden_layers),
            norm=norm(names.norm),
        )

    def sublayers(self, layers: LayerCatalog) -> list[Sublayer]:
        return [sublayer for index in range(self.num_hidden_layers) for sublayer in self.layer(layers, index)]

    def layer(self, layers: LayerCatalog, index: int) -> list[Sublayer]:
        def norm(name: str) -> Norm:
            return layers.norm(f"{self.layer_name(index)}.{name}", self.rms_norm_eps, offset=self.norm_offset)

        return [
            layers.sublayer(norm("input_layernorm"), self.attention(layers, index)),
            layers.sublayer(norm("post_attention_layernorm"), self.feed_forward(layers, index)),
        ]

    def layer_name(self, index: int) -> str:
        return f"layers.{index}"

    def attention(self, layers: LayerCatalog, index: int) -> Mixer:
        name = f"{self.layer_name(index)}.self_attn"
        return layers.attention(
            qkv=self.stored_qkv(name),
            out=self.stored_out(name),
            query_heads=self.num_attention_heads,
            kv_heads=self.kv_heads,
            head_size=self.head_size,
            scale=self.attention_scale,
            window=self.window(index),
            rope=self.rope(index),
            query_growth=self.query_growth,
            norms=self.head_norms(layers, name),
            sinks=self.stored_sinks(name),
        )

    def stored_qkv(self, name: str) -> list[Stored]:
        return [Stored(f"{name}.{part}_proj", bias=self.attention_bias) for part in "qkv"]

    def stored_out(self, name: str) -> Stored:
        return Stored(f"{name}.o_proj", bias=self.attention_bias)

    def stored_sinks(self, name: str) -> str | None:
        return None

    def window(self, index: int) -> int:
        """The keys that a token sees in this layer; 0 is all."""
        return 0

    def rope(self, index: int) -> Rope | None:
        return self.rope_parameters

    def head_norms(self, layers: LayerCatalog, name: str) -> HeadNorms | None:
        return None

    def feed_forward(self, layers: LayerCatalog, index: int) -> Mixer:
        stored = gated_mlp(f"{self.layer_name(index)}.mlp", bias=self.mlp_bias)
        return layers.mlp(stored, width=self.intermediate_size, activation="silu", gated=True)

    @classmethod
    def declared_positions(cls, fields: dict[str, Any]) -> object:
        return fields.get("max_position_embeddings", cls.model_fields["max_position_embeddings"].default)

    @classmethod
    def read_ropes(cls, fields: dict[str, Any]) -> dict[str, object]:
        """The values for the fields that hold a rope, from config.json."""
        rope = gather_rope(
            fields,
            max_positions=cls.declared_positions(fields),
            default_theta=cls.default_rope_theta,
            default_share=cls.default_rotary_share,
        )
        return {"rope_parameters": rope}

    @model_validator(mode="before")
    @classmethod
    def _gather_ropes(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return fields | cls.read_ropes(fields)

    @model_validator(mode="after")
    def _pairs_to_rotate(self) -> Self:
        turning = self.rope_parameters.turning_size(self.head_size)
        if turning % 2 or not turning:
            raise ValueError(f"a head has {turning} dimensions to turn, and rope needs an even number")
        return self
