"""DeepSeek-V3, and so R1 and Kimi K2: latent attention, and experts with a sigmoid router."""

import math
from typing import ClassVar, Literal, Self

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from octavo_worker.checkpoint.stored import StoredExperts, gated_mlp
from octavo_worker.kernels.activations import Activation
from octavo_worker.kernels.interface import Heads
from octavo_worker.layers.attention import DenseAttention, MakeCore
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.decoder import FeedForward, Mixer
from octavo_worker.layers.feed_forward import Experts, Latent, Mlp, SharedExpert, sigmoid_scores
from octavo_worker.layers.latent_attention import LatentAttention
from octavo_worker.layers.mtp import MtpNames
from octavo_worker.layers.rotary import YarnRope
from octavo_worker.models.llama import Llama

ROUTED_EXPERTS = AliasChoices("n_routed_experts", "num_local_experts")


class DeepseekMoe(Llama):
    """DeepSeekMoE and its MTP head, which GLM has too: a sigmoid router with a bias and groups, and shared experts."""

    n_routed_experts: PositiveInt = Field(256, validation_alias=ROUTED_EXPERTS)
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 2048
    n_shared_experts: NonNegativeInt | None = 1
    n_group: PositiveInt = 8
    topk_group: PositiveInt = 4
    routed_scaling_factor: PositiveFloat = 2.5
    norm_topk_prob: bool = True
    first_k_dense_replace: NonNegativeInt = 3
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    moe_layer_freq: Literal[1] = 1
    mlp_bias: Literal[False] = False

    @property
    def activation(self) -> Activation:
        return "silu"

    def has_experts(self, index: int) -> bool:
        return index >= self.first_k_dense_replace

    def feed_forward(self, builder: LayerBuilder, layer: str, index: int) -> FeedForward:
        name = f"{layer}.mlp"
        if not self.has_experts(index):
            return Mlp(builder, gated_mlp(name), self.intermediate_size, self.activation)
        width = (self.n_shared_experts or 0) * self.moe_intermediate_size
        shared = SharedExpert(builder, f"{name}.shared_experts", width, activation=self.activation) if width else None
        return self.experts(builder, StoredExperts(blocks=(name,)), shared)

    def experts(
        self, builder: LayerBuilder, stored: StoredExperts, shared: SharedExpert | None, latent: Latent | None = None
    ) -> Experts:
        biases = [f"{block}.gate.e_score_correction_bias" for block in stored.blocks]
        return Experts(
            builder,
            stored,
            count=self.n_routed_experts,
            top_k=self.num_experts_per_tok,
            width=self.moe_intermediate_size,
            renormalize=self.norm_topk_prob,
            activation=self.activation,
            shared=shared,
            scales=self.routed_scaling_factor,
            sigmoid=sigmoid_scores(builder, biases, self.n_routed_experts, self.n_group, self.topk_group),
            latent=latent,
        )

    @property
    def expert_count(self) -> int:
        return self.n_routed_experts

    @property
    def mtp_names(self) -> MtpNames:
        name = f"layers.{self.num_hidden_layers}"
        return MtpNames(f"{name}.enorm", f"{name}.hnorm", f"{name}.eh_proj", norm=f"{name}.shared_head.norm")

    @model_validator(mode="after")
    def _whole_groups_of_experts(self) -> Self:
        size, rest = divmod(self.n_routed_experts, self.n_group)
        if rest or size < 2 or self.topk_group > self.n_group or self.num_experts_per_tok > size * self.topk_group:
            raise ValueError("n_routed_experts, n_group, topk_group and num_experts_per_tok do not fit together")
        return self


class DeepseekV3(DeepseekMoe):
    architecture = "DeepseekV3ForCausalLM"
    model_type = "deepseek_v3"
    per_layer_keys: ClassVar[tuple[str, ...]] = ("mlp_layer_types",)

    max_position_embeddings: PositiveInt = 4096
    kv_lora_rank: PositiveInt = Field(512, multiple_of=2)
    q_lora_rank: PositiveInt | None = 1536
    qk_nope_head_dim: PositiveInt = 128
    qk_rope_head_dim: PositiveInt = 64
    v_head_dim: PositiveInt = 128
    rope_interleave: bool = True
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None

    def has_experts(self, index: int) -> bool:
        if self.mlp_layer_types and index < self.num_hidden_layers:
            return self.mlp_layer_types[index] == "sparse"
        return super().has_experts(index)

    @property
    def latent_epsilon(self) -> float:
        """Of the norms within attention, whatever the config says."""
        return 1e-6

    @property
    def heads(self) -> Heads:
        """All share one key. A head's size is as far as it turns."""
        return Heads(query=self.num_attention_heads, key_value=1, size=self.qk_rope_head_dim)

    def mixer(self, builder: LayerBuilder, layer: str, index: int) -> Mixer:
        return self.attention(builder, layer, core=DenseAttention)

    def attention(self, builder: LayerBuilder, layer: str, core: MakeCore) -> LatentAttention:
        rope = self.rope_parameters
        # YaRN's factor is on all the dimensions here, and not only on those that turn.
        gain = rope.gain(rope.mscale_all_dim or 0) if isinstance(rope, YarnRope) else 1.0
        return LatentAttention(
            builder,
            f"{layer}.self_attn",
            num_heads=self.num_attention_heads,
            q_rank=self.q_lora_rank,
            kv_rank=self.kv_lora_rank,
            nope_size=self.qk_nope_head_dim,
            rope_size=self.qk_rope_head_dim,
            value_size=self.v_head_dim,
            rope=rope if self.qk_rope_head_dim else None,
            interleaved=self.rope_interleave,
            scale=gain**2 / math.sqrt(self.qk_nope_head_dim + self.qk_rope_head_dim),
            bias=self.attention_bias,
            epsilon=self.latent_epsilon,
            core=core,
        )
