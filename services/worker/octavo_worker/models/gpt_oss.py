"""gpt-oss: experts with biases and a clamped activation, a sink for each head, and a window in every other layer."""

from dataclasses import replace
from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from octavo_worker.checkpoint.stored import FUSED_TRANSPOSED, StoredExperts
from octavo_worker.kernels.activations import ClampedSwiglu
from octavo_worker.layers.attention import Attention
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.decoder import FeedForward, Mixer
from octavo_worker.layers.feed_forward import Experts
from octavo_worker.models.base import LayerTypes, is_sliding
from octavo_worker.models.llama import Llama
from octavo_worker.models.rope import RopeDefaults
from octavo_worker.models.softmax_router import NUM_EXPERTS, SoftmaxRouter

_EXPERT_NAMES = replace(FUSED_TRANSPOSED, interleaved=True, bias=True)
_DEFAULT_SCALING = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOss(Llama):
    architecture = "GptOssForCausalLM"
    model_type = "gpt_oss"
    rope_defaults = RopeDefaults(theta=1.5e5, scaling=_DEFAULT_SCALING)
    guard = SoftmaxRouter

    num_key_value_heads: PositiveInt | None = 8
    head_dim: PositiveInt | None = 64
    max_position_embeddings: PositiveInt = 131072
    rms_norm_eps: float = 1e-5
    attention_bias: bool = True
    mlp_bias: Literal[False] = False
    sliding_window: PositiveInt | None = 128
    layer_types: LayerTypes = None
    num_experts: PositiveInt = Field(128, validation_alias=NUM_EXPERTS)
    num_experts_per_tok: PositiveInt = 4
    swiglu_alpha: PositiveFloat = 1.702
    swiglu_limit: PositiveFloat = 7.0

    def window(self, index: int) -> int:
        return (self.sliding_window or 0) if is_sliding(self.layer_types, index, by_default=index % 2 == 0) else 0

    def mixer(self, builder: LayerBuilder, layer: str, index: int) -> Mixer:
        stored = self.stored_attention(f"{layer}.self_attn")
        sinks = f"{layer}.self_attn.sinks"
        return Attention(builder, stored, self.heads, rope=self.rope_parameters, window=self.window(index), sinks=sinks)

    def feed_forward(self, builder: LayerBuilder, layer: str, index: int) -> FeedForward:
        stored = StoredExperts(
            blocks=(f"{layer}.mlp",), routers=("router",), router_bias=True, experts=(_EXPERT_NAMES,)
        )
        swiglu = ClampedSwiglu(alpha=self.swiglu_alpha, limit=self.swiglu_limit)
        top_k = self.num_experts_per_tok
        return Experts(builder, stored, self.num_experts, top_k, self.intermediate_size, activation=swiglu)
