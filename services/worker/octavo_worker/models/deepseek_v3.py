"""DeepSeek-V3, and so R1 and Kimi K2: latent attention, and experts with a sigmoid router."""

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from octavo_worker.models.latent import LatentAttention
from octavo_worker.models.sigmoid_routers import ROUTED_EXPERTS, SigmoidExperts


class DeepseekV3(SigmoidExperts, LatentAttention):
    architecture = "DeepseekV3ForCausalLM"
    model_type = "deepseek_v3"

    max_position_embeddings: PositiveInt = 4096
    q_lora_rank: PositiveInt | None = 1536
    qk_nope_head_dim: PositiveInt = 128
    v_head_dim: PositiveInt = 128
    n_routed_experts: PositiveInt = Field(256, validation_alias=ROUTED_EXPERTS)
    moe_intermediate_size: PositiveInt = 2048
    n_group: PositiveInt = 8
    topk_group: PositiveInt = 4
    routed_scaling_factor: PositiveFloat = 2.5
    first_k_dense_replace: NonNegativeInt = 3
