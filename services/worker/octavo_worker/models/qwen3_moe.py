"""Qwen3-MoE: Qwen3 with Qwen2-MoE's routed experts, and no shared one."""

from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from octavo_worker.models.qwen2_moe import QwenExperts
from octavo_worker.models.qwen3 import Qwen3
from octavo_worker.models.routers import NUM_EXPERTS


class Qwen3Moe(Qwen3, QwenExperts):
    architecture = "Qwen3MoeForCausalLM"
    model_type = "qwen3_moe"

    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = None
    num_experts: PositiveInt = Field(128, validation_alias=NUM_EXPERTS)
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 768
    shared_expert_intermediate_size: Literal[0] | None = None

    def window(self, index: int) -> int:
        """In all layers or none: unlike the other Qwens, it has no `layer_types`."""
        return (self.sliding_window or 0) if self.use_sliding_window else 0

    @model_validator(mode="after")
    def _one_type_of_layer(self) -> Self:
        if self.window(0) and "full_attention" in (self.layer_types or ()):
            raise ValueError("layer_types has full_attention, and this family's window is in all layers or none")
        return self
