"""Mistral: Llama with a sliding window. Mistral 3 holds one, or a Ministral 3, beside its vision model."""

from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt

from octavo_worker.checkpoint.stored import qkvo
from octavo_worker.layers.attention import Attention
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.decoder import Mixer
from octavo_worker.layers.rotary import QueryGrowth
from octavo_worker.models.base import LayerTypes, VisionWiring, is_sliding
from octavo_worker.models.llama import Llama
from octavo_worker.models.rope import RopeDefaults

_MINISTRAL_SCALING = {
    "rope_type": "yarn",
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


class Mistral(Llama):
    architecture = "MistralForCausalLM"
    model_type = "mistral"

    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131072
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    sliding_window: NonNegativeInt | None = 4096
    layer_types: LayerTypes = None

    def window(self, index: int) -> int:
        return (self.sliding_window or 0) if is_sliding(self.layer_types, index, by_default=True) else 0


class Ministral3(Mistral):
    """Its queries grow with the position."""

    architecture = "Ministral3ForCausalLM"
    model_type = "ministral3"
    rope_defaults = RopeDefaults(theta=1e6, scaling=_MINISTRAL_SCALING)

    head_dim: PositiveInt | None = 128
    max_position_embeddings: PositiveInt = 262144
    rms_norm_eps: float = 1e-5
    sliding_window: NonNegativeInt | None = None
    growth: QueryGrowth

    def mixer(self, builder: LayerBuilder, layer: str, index: int) -> Mixer:
        stored = qkvo(f"{layer}.self_attn")
        window = self.window(index)
        return Attention(
            builder, stored, self.heads, rope=self.rope_parameters, window=window, query_growth=self.growth
        )

    @classmethod
    def read_ropes(cls, fields: dict[str, Any], max_positions: object) -> dict[str, object]:
        found = super().read_ropes(fields, max_positions)
        rope = found["rope_parameters"]
        if not isinstance(rope, dict):
            return found
        rope.pop("max_position_embeddings", None)  # only a note
        growth = {name: rope[name] for name in QueryGrowth.model_fields if name in rope}
        rope.pop("llama_4_scaling_beta", None)
        return found | {"growth": growth}


class Mistral3(Mistral):
    architecture = "Mistral3ForConditionalGeneration"
    model_type = "mistral3"
    text_model_type = Mistral.model_type
    vision = VisionWiring(modules=("vision_tower", "multi_modal_projector"))

    tie_word_embeddings: bool = True


class NestedMinistral3(Ministral3):
    architecture = Mistral3.architecture
    model_type = Mistral3.model_type
    text_model_type = Ministral3.model_type
    vision = Mistral3.vision

    tie_word_embeddings: bool = True
