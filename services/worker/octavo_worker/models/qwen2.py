"""Qwen2: Llama with biases on queries, keys and values, and a window that is off unless asked for."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from octavo_worker.checkpoint.stored import StoredAttention, qkvo
from octavo_worker.models.base import LayerTypes, VisionWiring, is_sliding
from octavo_worker.models.llama import Llama
from octavo_worker.models.rope import RopeDefaults


class Qwen(Llama):
    """What every generation's config has."""

    num_key_value_heads: PositiveInt | None = 32
    max_position_embeddings: PositiveInt = 32768
    mlp_bias: Literal[False] = False
    use_sliding_window: bool = False
    sliding_window: NonNegativeInt | None = 4096
    layer_types: LayerTypes = None
    max_window_layers: NonNegativeInt | None = 28
    use_mrope: Literal[False] = False
    dual_chunk_attention_config: None = None

    def window(self, index: int) -> int:
        slides = is_sliding(self.layer_types, index, by_default=index >= (self.max_window_layers or 0))
        return (self.sliding_window or 0) if self.use_sliding_window and slides else 0


class Qwen2(Qwen):
    architecture = "Qwen2ForCausalLM"
    model_type = "qwen2"

    def stored_attention(self, name: str) -> StoredAttention:
        return qkvo(name, qkv_bias=True)  # transformers ignores attention_bias, which some configs set


class Qwen2Vl(Qwen2):
    architecture = "Qwen2VLForConditionalGeneration"
    model_type = "qwen2_vl"
    text_model_type = "qwen2_vl_text"
    rope_defaults = RopeDefaults(theta=1e6, has_mrope=True)
    vision = VisionWiring(modules=("visual",), sections=(16, 24, 24))

    num_key_value_heads: PositiveInt | None = 8
    max_window_layers: NonNegativeInt | None = 80
    rms_norm_eps: float = 1e-5


class Qwen25Vl(Qwen2Vl):
    """Only its vision tower differs."""

    architecture = "Qwen2_5_VLForConditionalGeneration"
    model_type = "qwen2_5_vl"
    text_model_type = "qwen2_5_vl_text"
