"""Qwen2.5-VL and Qwen3-VL, whose text models are Qwen2, Qwen3 and Qwen3-MoE with other defaults."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, field_validator

from octavo_worker.checkpoint.stored import FUSED, FUSED_TRANSPOSED, ONE_BY_ONE
from octavo_worker.models.nested import NestedText, VisionWiring
from octavo_worker.models.qwen2 import Qwen2
from octavo_worker.models.qwen3 import Qwen3
from octavo_worker.models.qwen3_moe import Qwen3Moe
from octavo_worker.models.routers import NUM_EXPERTS

if TYPE_CHECKING:
    from octavo_worker.layers.catalog import LayerCatalog
    from octavo_worker.layers.decoder import Mixer


class TextPositions(BaseModel):
    @field_validator("rope_parameters", mode="before", check_fields=False)
    @classmethod
    def _without_sections(cls, rope: object) -> object:
        """M-RoPE gives a token three positions, which in text are equal. It is then the usual rope."""
        if not isinstance(rope, dict):
            return rope
        plain = {name: value for name, value in rope.items() if name not in ("mrope_section", "mrope_interleaved")}
        return plain | {"rope_type": "default"} if plain["rope_type"] == "mrope" else plain


class QwenVlText(NestedText, TextPositions):
    vision = VisionWiring(modules=("visual",), sections=(24, 20, 20), interleaves_sections=True)


class DeepStack(Qwen3):
    """What the tower's inner layers saw of an image is added after each of the first layers."""

    def feed_forward(self, layers: LayerCatalog, index: int) -> Mixer:
        return layers.WithImagePlane(mixer=super().feed_forward(layers, index), plane=index + 1)


class Qwen2Vl(Qwen2, QwenVlText):
    architecture = "Qwen2_5_VLForConditionalGeneration"
    model_type = "qwen2_5_vl"
    text_model_type = "qwen2_5_vl_text"
    default_rope_theta = 1e6
    vision = VisionWiring(modules=("visual",), sections=(16, 24, 24))

    num_key_value_heads: PositiveInt | None = 8
    max_window_layers: NonNegativeInt | None = 80
    rms_norm_eps: float = 1e-5


class Qwen3Vl(DeepStack, QwenVlText):
    architecture = "Qwen3VLForConditionalGeneration"
    model_type = "qwen3_vl"
    text_model_type = "qwen3_vl_text"
    default_rope_theta = 5e5

    max_position_embeddings: PositiveInt = 128000
    use_sliding_window: Literal[False] = False


class Qwen3VlMoe(Qwen3Moe, DeepStack, QwenVlText):
    architecture = "Qwen3VLMoeForConditionalGeneration"
    model_type = "qwen3_vl_moe"
    text_model_type = "qwen3_vl_moe_text"
    default_rope_theta = 5e5
    expert_names = (ONE_BY_ONE, FUSED_TRANSPOSED, FUSED)

    num_key_value_heads: PositiveInt | None = 16
    max_position_embeddings: PositiveInt = 128000
    use_sliding_window: Literal[False] = False
    num_experts: PositiveInt = Field(60, validation_alias=NUM_EXPERTS)
    num_experts_per_tok: PositiveInt = 4
    moe_intermediate_size: PositiveInt = 1408
    norm_topk_prob: Literal[True] = True
