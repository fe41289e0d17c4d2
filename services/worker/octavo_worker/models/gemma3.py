"""Gemma 3: a norm after each sublayer as well as before it, and local layers with a window and a rope of their own."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from octavo_worker.checkpoint.stored import gated_mlp
from octavo_worker.models.nested import NestedText, VisionWiring
from octavo_worker.models.rope import Rope, gather_gemma_ropes
from octavo_worker.models.windows import WindowedLlama

if TYPE_CHECKING:
    from octavo_worker.kernels.interface import HeadNorms
    from octavo_worker.layers.catalog import LayerCatalog
    from octavo_worker.layers.decoder import Decoder, Mixer, Sublayer
    from octavo_worker.layers.norm import Norm

_NORM_OFFSET = 1.0  # its norms multiply by 1 + weight


class Gemma3Text(WindowedLlama):
    architecture = "Gemma3ForCausalLM"
    model_type = "gemma3_text"
    overflows_float16 = True
    rope_keys = (*WindowedLlama.rope_keys, "rope_local_base_freq")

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
    query_pre_attn_scalar: PositiveFloat = 256
    sliding_window_pattern: PositiveInt = 6  # every so many layers are global
    local_rope: Rope = Field(discriminator="rope_type")
    attn_logit_softcapping: None = None
    final_logit_softcapping: None = None
    use_bidirectional_attention: Literal[False] | None = False

    @property
    def context_length(self) -> int:
        """Its config gives the length with the rope's scaling already."""
        return self.max_position_embeddings

    @property
    def attention_scale(self) -> float:
        return 1 / math.sqrt(self.query_pre_attn_scalar)

    def build(self, layers: LayerCatalog) -> Decoder:
        return layers.decoder(
            sublayers=self.sublayers(layers),
            norm=self._norm(layers, "norm"),
            tokens="embed_tokens",
            head="lm_head",
            embedding_scale=layers.rounded(math.sqrt(self.hidden_size)),
        )

    def sublayers(self, layers: LayerCatalog) -> list[Sublayer]:
        def between_norms(index: int, before: str, mixer: Mixer, after: str) -> Sublayer:
            normed = layers.then_norm(mixer, self._norm(layers, f"layers.{index}.{after}_layernorm"))
            return layers.sublayer(self._norm(layers, f"layers.{index}.{before}_layernorm"), normed)

        sublayers = []
        for index in range(self.num_hidden_layers):
            attention = self.attention(layers, index)
            sublayers.append(between_norms(index, before="input", mixer=attention, after="post_attention"))
            mlp = self.feed_forward(layers, index)
            sublayers.append(between_norms(index, before="pre_feedforward", mixer=mlp, after="post_feedforward"))
        return sublayers

    def slides_by_default(self, index: int) -> bool:
        return (index + 1) % self.sliding_window_pattern != 0

    def rope(self, index: int) -> Rope:
        return self.local_rope if self.slides(index) else self.rope_parameters

    def head_norms(self, layers: LayerCatalog, name: str) -> HeadNorms:
        return layers.head_norms(
            queries=f"{name}.q_norm",
            keys=f"{name}.k_norm",
            head_size=self.head_size,
            epsilon=self.rms_norm_eps,
            offset=_NORM_OFFSET,
        )

    def feed_forward(self, layers: LayerCatalog, index: int) -> Mixer:
        stored = gated_mlp(f"layers.{index}.mlp")
        return layers.mlp(stored, width=self.intermediate_size, activation="gelu_tanh", gated=True)

    def _norm(self, layers: LayerCatalog, name: str) -> Norm:
        return layers.norm(name, self.rms_norm_eps, offset=_NORM_OFFSET)

    @classmethod
    def read_ropes(cls, fields: dict[str, Any]) -> dict[str, object]:
        return gather_gemma_ropes(fields, max_positions=cls.declared_positions(fields))


class Gemma3(Gemma3Text, NestedText):
    architecture = "Gemma3ForConditionalGeneration"
    model_type = "gemma3"
    text_model_type = Gemma3Text.model_type
    vision = VisionWiring(modules=("vision_tower", "multi_modal_projector"))

    def sees_ahead(self, has_window: bool) -> bool:
        return True
