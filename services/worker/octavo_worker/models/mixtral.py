"""Mixtral: Llama with experts in every layer, and an optional sliding window."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from octavo_worker.checkpoint.stored import FUSED, ONE_BY_ONE, ExpertNames, StoredExperts
from octavo_worker.models.routers import ExpertsInEveryLayer

_NUMBERED = ExpertNames(up=("experts.{expert}.w1", "experts.{expert}.w3"), down="experts.{expert}.w2")


class Mixtral(ExpertsInEveryLayer):
    architecture = "MixtralForCausalLM"
    model_type = "mixtral"
    default_rope_theta = 1e6

    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131072
    rms_norm_eps: float = 1e-5
    sliding_window: NonNegativeInt | None = None
    attention_bias: Literal[False] = False

    def window(self, index: int) -> int:
        return self.sliding_window or 0

    def stored_experts(self, index: int) -> StoredExperts:
        return StoredExperts(
            blocks=(f"layers.{index}.block_sparse_moe", f"layers.{index}.mlp"),
            experts=(_NUMBERED, ONE_BY_ONE, FUSED),
        )
