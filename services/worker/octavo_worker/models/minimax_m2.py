"""MiniMax-M2: Mixtral with a sigmoid router, a partial rope, and query and key norms that span all heads."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, PositiveInt

from octavo_worker.models.mixtral import Mixtral
from octavo_worker.models.routers import NUM_EXPERTS

if TYPE_CHECKING:
    from octavo_worker.layers.catalog import LayerCatalog
    from octavo_worker.layers.decoder import Mixer


class MiniMaxM2(Mixtral):
    architecture = "MiniMaxM2ForCausalLM"
    model_type = "minimax_m2"
    default_rope_theta = 5e6
    default_rotary_share = 1.0
    rope_keys = (*Mixtral.rope_keys, "rotary_dim")

    head_dim: PositiveInt | None = 128
    max_position_embeddings: PositiveInt = 196608
    rms_norm_eps: float = 1e-6
    num_experts: PositiveInt = Field(256, validation_alias=NUM_EXPERTS)
    num_experts_per_tok: PositiveInt = 8
    sliding_window: None = None
    attn_type_list: list[Literal[1]] | None = None  # 1 is full attention
    use_qk_norm: Literal[True] = True
    qk_norm_type: Literal["per_layer"] = "per_layer"
    scoring_func: Literal["sigmoid"] = "sigmoid"  # type: ignore[assignment]
    use_routing_bias: Literal[True] = True  # type: ignore[assignment]

    def attention(self, layers: LayerCatalog, index: int) -> Mixer:
        name = f"layers.{index}.self_attn"
        attention = layers.attention(
            qkv=self.stored_qkv(name),
            out=self.stored_out(name),
            query_heads=self.num_attention_heads,
            kv_heads=self.kv_heads,
            head_size=self.head_size,
            rope=self.rope_parameters,
        )
        return layers.with_norms_across_heads(attention, name, epsilon=self.rms_norm_eps)

    def feed_forward(self, layers: LayerCatalog, index: int) -> Mixer:
        stored = self.stored_experts(index)
        biases = [f"{block}.e_score_correction_bias" for block in stored.blocks]
        return layers.experts(
            stored,
            num_experts=self.num_experts,
            top_k=self.num_experts_per_tok,
            renormalize=True,
            width=self.intermediate_size,
            activation="silu",
            sigmoid=layers.sigmoid_scores(biases, num_experts=self.num_experts),
        )

    @classmethod
    def read_ropes(cls, fields: dict[str, Any]) -> dict[str, object]:
        turning = fields.get("rotary_dim")
        size = fields.get("head_dim", cls.model_fields["head_dim"].default)
        if isinstance(turning, int) and isinstance(size, int) and size:
            fields = {"partial_rotary_factor": turning / size} | fields
        return super().read_ropes(fields)
