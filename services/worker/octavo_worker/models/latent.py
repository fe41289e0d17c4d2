"""The settings of latent attention, which several families share."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from pydantic import Field, PositiveInt

from octavo_worker.models.llama import Llama
from octavo_worker.models.rope import YarnRope

if TYPE_CHECKING:
    from octavo_worker.layers.catalog import LayerCatalog
    from octavo_worker.layers.decoder import Mixer


class LatentAttention(Llama):
    kv_lora_rank: PositiveInt = Field(512, multiple_of=2)
    q_lora_rank: PositiveInt | None
    qk_nope_head_dim: PositiveInt
    qk_rope_head_dim: PositiveInt = 64
    v_head_dim: PositiveInt
    rope_interleave: bool = True
    index_topk: None = None  # of sparse attention

    @property
    def kv_heads(self) -> int:
        return 1

    @property
    def head_size(self) -> int:
        """As far as it turns."""
        return self.qk_rope_head_dim

    @property
    def attention_scale(self) -> float:
        """YaRN's factor is on all the dimensions here, and not only on those that turn."""
        rope = self.rope_parameters
        factor = 1.0
        if isinstance(rope, YarnRope) and rope.mscale_all_dim:
            factor += 0.1 * rope.mscale_all_dim * math.log(max(rope.factor, 1))
        return factor**2 / math.sqrt(self.qk_nope_head_dim + self.qk_rope_head_dim)

    @property
    def attention_parameters(self) -> int:
        heads = self.num_attention_heads
        queries = heads * (self.qk_nope_head_dim + self.qk_rope_head_dim)
        to_queries = self.q_lora_rank * (self.hidden_size + queries) if self.q_lora_rank else self.hidden_size * queries
        to_latent = self.hidden_size * (self.kv_lora_rank + self.qk_rope_head_dim)
        from_latent = self.kv_lora_rank * heads * (self.qk_nope_head_dim + self.v_head_dim)
        out = heads * self.v_head_dim * self.hidden_size
        return self.num_hidden_layers * (to_queries + to_latent + from_latent + out)

    def attention(self, layers: LayerCatalog, index: int) -> Mixer:
        return layers.latent_attention(self, f"layers.{index}.self_attn")
