"""Mixtral: Llama with experts in every layer, and an optional sliding window."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from octavo_worker.checkpoint.stored import FUSED, NUMBERED, ONE_BY_ONE, StoredExperts
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.decoder import FeedForward
from octavo_worker.layers.feed_forward import Experts
from octavo_worker.models.llama import Llama
from octavo_worker.models.rope import RopeDefaults
from octavo_worker.models.softmax_router import NUM_EXPERTS, SoftmaxRouter


def mixtral_experts(layer: str) -> StoredExperts:
    return StoredExperts(blocks=(f"{layer}.block_sparse_moe", f"{layer}.mlp"), experts=(NUMBERED, ONE_BY_ONE, FUSED))


class Mixtral(Llama):
    architecture = "MixtralForCausalLM"
    model_type = "mixtral"
    rope_defaults = RopeDefaults(theta=1e6)
    guard = SoftmaxRouter

    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131072
    rms_norm_eps: float = 1e-5
    sliding_window: NonNegativeInt | None = None
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    num_experts: PositiveInt = Field(8, validation_alias=NUM_EXPERTS)
    num_experts_per_tok: PositiveInt = 2

    def window(self, index: int) -> int:
        return self.sliding_window or 0

    def feed_forward(self, builder: LayerBuilder, layer: str, index: int) -> FeedForward:
        top_k = self.num_experts_per_tok
        return Experts(builder, mixtral_experts(layer), self.num_experts, top_k, self.intermediate_size)
