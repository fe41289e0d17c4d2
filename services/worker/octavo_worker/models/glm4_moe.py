"""GLM-4.5 to 4.7, which turn half of each head and have DeepSeek's experts. GLM-4.7-Flash is a small DeepSeek-V3."""

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from octavo_worker.checkpoint.stored import qkvo
from octavo_worker.layers.attention import Attention
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.decoder import Mixer
from octavo_worker.layers.norm import qk_norms
from octavo_worker.models.deepseek_v3 import ROUTED_EXPERTS, DeepseekMoe, DeepseekV3
from octavo_worker.models.rope import RopeDefaults


class Glm4Moe(DeepseekMoe):
    architecture = "Glm4MoeForCausalLM"
    model_type = "glm4_moe"
    rope_defaults = RopeDefaults(theta=1e4, share=0.5)

    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131072
    rms_norm_eps: float = 1e-5
    use_qk_norm: bool = False
    n_routed_experts: PositiveInt = Field(128, validation_alias=ROUTED_EXPERTS)
    moe_intermediate_size: PositiveInt = 1408
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    routed_scaling_factor: PositiveFloat = 1.0
    first_k_dense_replace: NonNegativeInt = 1

    def mixer(self, builder: LayerBuilder, layer: str, index: int) -> Mixer:
        name = f"{layer}.self_attn"
        stored = qkvo(name, qkv_bias=self.attention_bias)
        norms = qk_norms(builder, name, self.heads.size, self.rms_norm_eps) if self.use_qk_norm else None
        return Attention(builder, stored, self.heads, rope=self.rope_parameters, norms=norms)


class Glm4MoeLite(DeepseekV3):
    architecture = "Glm4MoeLiteForCausalLM"
    model_type = "glm4_moe_lite"

    max_position_embeddings: PositiveInt = 202752
    rms_norm_eps: float = 1e-5
    q_lora_rank: PositiveInt | None = 768
    qk_nope_head_dim: PositiveInt = 192
    v_head_dim: PositiveInt = 256
    n_routed_experts: PositiveInt = Field(64, validation_alias=ROUTED_EXPERTS)
    num_experts_per_tok: PositiveInt = 4
    moe_intermediate_size: PositiveInt = 1536
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    routed_scaling_factor: PositiveFloat = 1.8
    first_k_dense_replace: NonNegativeInt = 1
