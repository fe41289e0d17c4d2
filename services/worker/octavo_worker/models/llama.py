"""Llama. A family that is like it derives from it, and declares the fields and the layers that differ."""

from functools import partial
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from octavo_runtime.overrides import ROPE_FIELDS
from octavo_worker.checkpoint.stored import StoredAttention, gated_mlp, qkvo
from octavo_worker.layers.attention import Attention
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.decoder import Block, FeedForward, Mixer, Model, PreNormBlock
from octavo_worker.layers.feed_forward import Mlp
from octavo_worker.layers.mtp import MtpLayer, MtpNames
from octavo_worker.layers.norm import Norm, rms_norm
from octavo_worker.layers.rotary import Rope
from octavo_worker.layers.vocabulary import embedding_and_head
from octavo_worker.models.base import ModelConfig, VisionWiring
from octavo_worker.models.rope import RopeDefaults, gather_rope


class Llama(ModelConfig):
    architecture = "LlamaForCausalLM"
    model_type = "llama"
    rope_keys: ClassVar[tuple[str, ...]] = ROPE_FIELDS
    rope_defaults: ClassVar[RopeDefaults] = RopeDefaults(theta=1e4)
    norm_offset: ClassVar[float] = 0.0  # its norms multiply by this plus their weight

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

    def build(self, builder: LayerBuilder) -> Model:
        blocks = [self.block(builder, index) for index in range(self.num_hidden_layers)]
        embed, head = embedding_and_head(builder, self.vocab_size, self.tie_word_embeddings)
        return Model(embed, blocks, self.norm(builder, "norm"), head)

    def block(self, builder: LayerBuilder, index: int) -> Block:
        return self.pre_norm_block(builder, f"layers.{index}", index)

    def pre_norm_block(self, builder: LayerBuilder, layer: str, index: int, update_scale: float = 1.0) -> PreNormBlock:
        """`layer` is the name that its tensors' names start with."""
        mixer = self.mixer(builder, layer, index)
        mlp = self.feed_forward(builder, layer, index)
        attention_norm = self.norm(builder, f"{layer}.input_layernorm")
        mlp_norm = self.norm(builder, f"{layer}.post_attention_layernorm")
        return PreNormBlock(attention_norm, mixer, mlp_norm, mlp, update_scale)

    def mixer(self, builder: LayerBuilder, layer: str, index: int) -> Mixer:
        stored = self.stored_attention(f"{layer}.self_attn")
        return Attention(builder, stored, self.heads, rope=self.rope_parameters, window=self.window(index))

    def stored_attention(self, name: str) -> StoredAttention:
        return qkvo(name, qkv_bias=self.attention_bias, out_bias=self.attention_bias)

    def feed_forward(self, builder: LayerBuilder, layer: str, index: int) -> FeedForward:
        return Mlp(builder, gated_mlp(f"{layer}.mlp", bias=self.mlp_bias), self.intermediate_size)

    def norm(self, builder: LayerBuilder, name: str) -> Norm:
        return rms_norm(builder, name, self.rms_norm_eps, offset=self.norm_offset)

    @property
    def mtp_names(self) -> MtpNames | None:
        """If the family's checkpoints may have an MTP head. Its block's index follows the last."""
        return None

    def build_mtp(self, builder: LayerBuilder, model: Model, names: MtpNames) -> MtpLayer:
        block = self.block(builder, index=self.num_hidden_layers)
        return MtpLayer(builder, model, block, names, read_norm=partial(self.norm, builder))

    @property
    def context_length(self) -> int:
        return self.rope_parameters.context_length(self.max_position_embeddings)

    @property
    def usual_length(self) -> int | None:
        return self.rope_parameters.short_context

    @model_validator(mode="before")
    @classmethod
    def _gather_ropes(cls, fields: dict[str, Any]) -> dict[str, Any]:
        positions = fields.get("max_position_embeddings", cls.model_fields["max_position_embeddings"].default)
        return fields | cls.read_ropes(fields, positions)

    @classmethod
    def read_ropes(cls, fields: dict[str, Any], max_positions: object) -> dict[str, object]:
        """The values for the fields that hold a rope, from config.json."""
        return {"rope_parameters": gather_rope(fields, max_positions, cls.rope_defaults)}

    @model_validator(mode="after")
    def _pairs_to_rotate(self) -> Self:
        turning = self.rope_parameters.turning_size(self.heads.size)
        if turning % 2 or (self.heads.size and not turning):
            raise ValueError(f"a head has {turning} dimensions to turn, and rope needs an even number")
        return self


class Idefics3(Llama):
    """And SmolVLM."""

    architecture = "Idefics3ForConditionalGeneration"
    model_type = "idefics3"
    text_model_type = "llama"
    vision = VisionWiring(modules=("vision_model", "connector"))
