"""Qwen2-MoE: Qwen2 with routed experts and a shared one. Some layers may keep a plain MLP."""

from typing import Protocol

from pydantic import Field, NonNegativeInt, PositiveInt

from octavo_worker.checkpoint.stored import FUSED, ONE_BY_ONE, ExpertNames, StoredExperts, gated_mlp, qkvo
from octavo_worker.layers.attention import Attention
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.decoder import Block, FeedForward
from octavo_worker.layers.feed_forward import Experts, Mlp, SharedExpert
from octavo_worker.models.base import is_sliding
from octavo_worker.models.qwen2 import Qwen2
from octavo_worker.models.softmax_router import NUM_EXPERTS, SoftmaxRouter


class QwenMoeFields(Protocol):
    """What every generation's config says of its experts."""

    intermediate_size: int
    num_experts: int
    num_experts_per_tok: int
    moe_intermediate_size: int
    norm_topk_prob: bool
    decoder_sparse_step: int  # every so many layers have experts
    mlp_only_layers: list[int] | None


def experts_or_mlp(
    builder: LayerBuilder,
    config: QwenMoeFields,
    name: str,
    index: int,
    shared_width: int = 0,
    expert_names: tuple[ExpertNames, ...] = (ONE_BY_ONE, FUSED),
) -> FeedForward:
    if (index + 1) % config.decoder_sparse_step or index in (config.mlp_only_layers or ()):
        return Mlp(builder, gated_mlp(name), config.intermediate_size)
    shared = None
    if shared_width:
        shared = SharedExpert(builder, f"{name}.shared_expert", shared_width, gate=f"{name}.shared_expert_gate")
    return Experts(
        builder,
        StoredExperts(blocks=(name,), experts=expert_names),
        count=config.num_experts,
        top_k=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        renormalize=config.norm_topk_prob,
        shared=shared,
    )


class Qwen2Moe(Qwen2):
    architecture = "Qwen2MoeForCausalLM"
    model_type = "qwen2_moe"
    guard = SoftmaxRouter

    num_key_value_heads: PositiveInt | None = 16
    qkv_bias: bool = True
    num_experts: PositiveInt = Field(60, validation_alias=NUM_EXPERTS)
    num_experts_per_tok: PositiveInt = 4
    moe_intermediate_size: PositiveInt = 1408
    shared_expert_intermediate_size: NonNegativeInt = 5632
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None

    def window(self, index: int) -> int:
        by_default = index % 2 == 0 and index < (self.max_window_layers or 0)
        slides = self.use_sliding_window and is_sliding(self.layer_types, index, by_default)
        return (self.sliding_window or 0) if slides else 0

    def block(self, builder: LayerBuilder, index: int) -> Block:
        name = f"layers.{index}"
        stored = qkvo(f"{name}.self_attn", qkv_bias=self.qkv_bias)
        attention = Attention(builder, stored, self.heads, rope=self.rope_parameters, window=self.window(index))
        mlp = experts_or_mlp(builder, self, f"{name}.mlp", index, self.shared_expert_intermediate_size)
        return self.pre_norm_block(builder, name, attention, mlp)
