"""Phi-3 and Phi-4: Llama with its projections fused in the file, and an optional sliding window."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from octavo_worker.checkpoint.stored import Stored, StoredAttention, StoredMlp
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.decoder import FeedForward
from octavo_worker.layers.feed_forward import Mlp
from octavo_worker.models.llama import Llama
from octavo_worker.models.rope import RopeDefaults


class Phi3(Llama):
    architecture = "Phi3ForCausalLM"
    model_type = "phi3"
    rope_defaults = RopeDefaults(theta=1e4, share=1.0)

    max_position_embeddings: PositiveInt = 4096
    rms_norm_eps: float = 1e-5
    sliding_window: NonNegativeInt | None = None
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False

    def window(self, index: int) -> int:
        return self.sliding_window or 0

    def stored_attention(self, name: str) -> StoredAttention:
        return StoredAttention(qkv=[Stored(f"{name}.qkv_proj")], out=Stored(f"{name}.o_proj"))

    def feed_forward(self, builder: LayerBuilder, layer: str, index: int) -> FeedForward:
        stored = StoredMlp(up=[Stored(f"{layer}.mlp.gate_up_proj")], down=Stored(f"{layer}.mlp.down_proj"))
        return Mlp(builder, stored, self.intermediate_size)
