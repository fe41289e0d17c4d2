"""The text models of Qwen2.5-VL and Qwen3-VL: Qwen2, Qwen3 and Qwen3-MoE, with other defaults."""

from typing import Literal

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, field_validator

from octavo_worker.checkpoint.stored import FUSED, FUSED_TRANSPOSED, ONE_BY_ONE
from octavo_worker.models.nested import NestedText
from octavo_worker.models.qwen2 import Qwen2
from octavo_worker.models.qwen3 import Qwen3
from octavo_worker.models.qwen3_moe import Qwen3Moe
from octavo_worker.models.routers import NUM_EXPERTS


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
    pass


class Qwen2Vl(Qwen2, QwenVlText):
    architecture = "Qwen2_5_VLForConditionalGeneration"
    model_type = "qwen2_5_vl"
    text_model_type = "qwen2_5_vl_text"
    default_rope_theta = 1e6

    num_key_value_heads: PositiveInt | None = 8
    max_window_layers: NonNegativeInt | None = 80
    rms_norm_eps: float = 1e-5


class Qwen3Vl(Qwen3, QwenVlText):
    architecture = "Qwen3VLForConditionalGeneration"
    model_type = "qwen3_vl"
    text_model_type = "qwen3_vl_text"
    default_rope_theta = 5e5

    max_position_embeddings: PositiveInt = 128000
    use_sliding_window: Literal[False] = False


class Qwen3VlMoe(Qwen3Moe, QwenVlText):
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
