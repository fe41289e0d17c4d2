"""gpt-oss: experts with biases and a clamped activation, a sink for each head, and a window in every other layer."""

from typing import Any

from pydantic import Field, PositiveFloat, PositiveInt

from octavo_worker.checkpoint.stored import ExpertNames, StoredExperts
from octavo_worker.kernels.activations import Activation, ClampedSwiglu
from octavo_worker.models.routers import NUM_EXPERTS, ExpertsInEveryLayer
from octavo_worker.models.windows import WindowedLlama

_EXPERT_NAMES = ExpertNames(
    up=("experts.gate_up_proj",),
    down="experts.down_proj",
    weight_suffix="",
    transposed=True,
    interleaved=True,
    bias=True,
)
_DEFAULT_SCALING = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOss(ExpertsInEveryLayer, WindowedLlama):
    architecture = "GptOssForCausalLM"
    model_type = "gpt_oss"
    default_rope_theta = 150000.0

    num_key_value_heads: PositiveInt | None = 8
    head_dim: PositiveInt | None = 64
    max_position_embeddings: PositiveInt = 131072
    rms_norm_eps: float = 1e-5
    attention_bias: bool = True
    sliding_window: PositiveInt | None = 128
    num_experts: PositiveInt = Field(128, validation_alias=NUM_EXPERTS)
    num_experts_per_tok: PositiveInt = 4
    swiglu_alpha: PositiveFloat = 1.702
    swiglu_limit: PositiveFloat = 7.0  # type: ignore[assignment]

    @property
    def expert_activation(self) -> Activation:
        return ClampedSwiglu(alpha=self.swiglu_alpha, limit=self.swiglu_limit)

    def stored_experts(self, index: int) -> StoredExperts:
        block = f"layers.{index}.mlp"
        return StoredExperts(blocks=(block,), routers=("router",), router_bias=True, experts=(_EXPERT_NAMES,))

    def stored_sinks(self, name: str) -> str:
        return f"{name}.sinks"

    def slides_by_default(self, index: int) -> bool:
        return index % 2 == 0

    @classmethod
    def read_ropes(cls, fields: dict[str, Any]) -> dict[str, object]:
        has_rope = fields.get("rope_parameters") or fields.get("rope_scaling")
        return super().read_ropes(fields if has_rope else fields | {"rope_scaling": _DEFAULT_SCALING})
