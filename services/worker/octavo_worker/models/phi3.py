"""Phi-3 and Phi-4: Llama with its projections fused in the file, and an optional sliding window."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from octavo_worker.checkpoint.stored import Stored, StoredAttention, StoredMlp
from octavo_worker.layers.attention import Attention
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.decoder import Block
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

    def block(self, builder: LayerBuilder, index: int) -> Block:
        name = f"layers.{index}"
        stored = StoredAttention(qkv=[Stored(f"{name}.self_attn.qkv_proj")], out=Stored(f"{name}.self_attn.o_proj"))
        attention = Attention(builder, stored, self.heads, rope=self.rope_parameters, window=self.window(index))
        stored_mlp = StoredMlp(up=[Stored(f"{name}.mlp.gate_up_proj")], down=Stored(f"{name}.mlp.down_proj"))
        return self.pre_norm_block(builder, name, attention, Mlp(builder, stored_mlp, self.intermediate_size))
