"""Gemma 3: a norm after attention and the MLP as well as before, and local layers with their own window and rope."""

import math
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from octavo_worker.checkpoint.stored import gated_mlp
from octavo_worker.kernels.interface import Batch
from octavo_worker.layers.attention import Attention
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.decoder import Model, Stream
from octavo_worker.layers.feed_forward import Mlp
from octavo_worker.layers.norm import qk_norms
from octavo_worker.layers.rotary import Rope
from octavo_worker.layers.vocabulary import embedding_and_head
from octavo_worker.models.base import LayerTypes, VisionWiring, is_sliding
from octavo_worker.models.llama import Llama
from octavo_worker.models.rope import gather_gemma_ropes


class _SandwichBlock:
    def __init__(self, builder: LayerBuilder, config: "Gemma3Text", index: int) -> None:
        name = f"layers.{index}"
        self.before_attention = config.norm(builder, f"{name}.input_layernorm")
        self.attention = Attention(
            builder,
            config.stored_attention(f"{name}.self_attn"),
            config.heads,
            rope=config.local_rope if config.slides(index) else config.rope_parameters,
            window=config.window(index),
            scale=1 / math.sqrt(config.query_pre_attn_scalar),
            norms=qk_norms(builder, f"{name}.self_attn", config.heads.size, config.rms_norm_eps, config.norm_offset),
            is_causal=not config.image_tokens_see_ahead,
        )
        self.after_attention = config.norm(builder, f"{name}.post_attention_layernorm")
        self.before_mlp = config.norm(builder, f"{name}.pre_feedforward_layernorm")
        self.mlp = Mlp(builder, gated_mlp(f"{name}.mlp"), config.intermediate_size, activation="gelu_tanh")
        self.after_mlp = config.norm(builder, f"{name}.post_feedforward_layernorm")
        self.caches = self.attention.caches

    def __call__(self, stream: Stream, batch: Batch) -> Stream:
        stream.add(self.attention(stream.normed(self.before_attention), batch), norm=self.after_attention)
        stream.add(self.mlp(stream.normed(self.before_mlp), batch), norm=self.after_mlp)
        return stream


class Gemma3Text(Llama):
    architecture = "Gemma3ForCausalLM"
    model_type = "gemma3_text"
    overflows_float16 = True
    rope_keys = (*Llama.rope_keys, "rope_local_base_freq")
    norm_offset = 1.0

    # Published configs leave out whatever is at its default.
    vocab_size: PositiveInt = 262208
    hidden_size: PositiveInt = 2304
    intermediate_size: PositiveInt = 9216
    num_hidden_layers: PositiveInt = 26
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    max_position_embeddings: PositiveInt = 131072
    tie_word_embeddings: bool = True
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"  # type: ignore[assignment]
    mlp_bias: Literal[False] = False
    query_pre_attn_scalar: PositiveFloat = 256
    sliding_window: NonNegativeInt | None = 4096
    layer_types: LayerTypes = None
    sliding_window_pattern: PositiveInt = 6  # every so many layers are global
    local_rope: Rope = Field(discriminator="rope_type")
    attn_logit_softcapping: None = None
    final_logit_softcapping: None = None
    use_bidirectional_attention: Literal[False] | None = False

    def build(self, builder: LayerBuilder) -> Model:
        blocks = [_SandwichBlock(builder, self, index) for index in range(self.num_hidden_layers)]
        scale = builder.rounded(math.sqrt(self.hidden_size))
        embed, head = embedding_and_head(builder, self.vocab_size, self.tie_word_embeddings, embedding_scale=scale)
        return Model(embed, blocks, self.norm(builder, "norm"), head)

    def slides(self, index: int) -> bool:
        return is_sliding(self.layer_types, index, by_default=(index + 1) % self.sliding_window_pattern != 0)

    def window(self, index: int) -> int:
        return (self.sliding_window or 0) if self.slides(index) else 0

    @property
    def context_length(self) -> int:
        """Its config gives the length with the rope's scaling already."""
        return self.max_position_embeddings

    @classmethod
    def read_ropes(cls, fields: dict[str, Any], max_positions: object) -> dict[str, object]:
        return gather_gemma_ropes(fields, max_positions)


class Gemma3(Gemma3Text):
    architecture = "Gemma3ForConditionalGeneration"
    model_type = "gemma3"
    text_model_type = Gemma3Text.model_type
    vision = VisionWiring(modules=("vision_tower", "multi_modal_projector"))

    @property
    def image_tokens_see_ahead(self) -> bool:
        return True
