"""Qwen2-MoE: Qwen2 with routed experts and a shared one. Some layers may keep a plain MLP."""

from typing import ClassVar

from pydantic import Field, NonNegativeInt, PositiveInt

from octavo_worker.checkpoint.stored import FUSED, ONE_BY_ONE, ExpertNames, StoredAttention, StoredExperts, qkvo
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.decoder import FeedForward
from octavo_worker.layers.feed_forward import Experts, SharedExpert
from octavo_worker.models.base import is_sliding
from octavo_worker.models.llama import Llama
from octavo_worker.models.qwen2 import Qwen2
from octavo_worker.models.softmax_router import NUM_EXPERTS, SoftmaxRouter


class QwenMoe(Llama):
    """Every generation's experts. As a family's second base, it leaves all other fields as the first has them."""

    guard = SoftmaxRouter
    expert_names: ClassVar[tuple[ExpertNames, ...]] = (ONE_BY_ONE, FUSED)

    num_experts: PositiveInt = Field(60, validation_alias=NUM_EXPERTS)
    num_experts_per_tok: PositiveInt = 4
    moe_intermediate_size: PositiveInt = 1408
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1  # every so many layers have experts
    mlp_only_layers: list[int] | None = None

    def feed_forward(self, builder: LayerBuilder, layer: str, index: int) -> FeedForward:
        if (index + 1) % self.decoder_sparse_step or index in (self.mlp_only_layers or ()):
            return super().feed_forward(builder, layer, index)
        name = f"{layer}.mlp"
        shared = None
        if width := getattr(self, "shared_expert_intermediate_size", 0):  # which Qwen3 lacks
            shared = SharedExpert(builder, f"{name}.shared_expert", width, gate=f"{name}.shared_expert_gate")
        return Experts(
            builder,
            StoredExperts(blocks=(name,), experts=self.expert_names),
            count=self.num_experts,
            top_k=self.num_experts_per_tok,
            width=self.moe_intermediate_size,
            renormalize=self.norm_topk_prob,
            shared=shared,
        )


class Qwen2Moe(Qwen2, QwenMoe):
    architecture = "Qwen2MoeForCausalLM"
    model_type = "qwen2_moe"

    num_key_value_heads: PositiveInt | None = 16
    qkv_bias: bool = True
    shared_expert_intermediate_size: NonNegativeInt = 5632

    def window(self, index: int) -> int:
        by_default = index % 2 == 0 and index < (self.max_window_layers or 0)
        slides = self.use_sliding_window and is_sliding(self.layer_types, index, by_default)
        return (self.sliding_window or 0) if slides else 0

    def stored_attention(self, name: str) -> StoredAttention:
        return qkvo(name, qkv_bias=self.qkv_bias)
