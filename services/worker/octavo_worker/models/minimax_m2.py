"""MiniMax-M2: Mixtral with a sigmoid router, a partial rope, and query and key norms that span all heads."""

from typing import Any, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from octavo_worker.checkpoint.stored import qkvo
from octavo_worker.kernels.interface import Batch, Heads
from octavo_worker.layers.attention import Attention
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.decoder import FeedForward, Mixer
from octavo_worker.layers.feed_forward import Experts, sigmoid_scores
from octavo_worker.layers.norm import norm_with
from octavo_worker.layers.rotary import Rope
from octavo_worker.models.llama import Llama
from octavo_worker.models.mixtral import mixtral_experts
from octavo_worker.models.rope import RopeDefaults
from octavo_worker.models.softmax_router import NUM_EXPERTS, SoftmaxRouter


class _AttentionWithNormsAcrossHeads(Attention):
    """The ranks add up their squares. A KV head that several of them hold counts as often in the mean."""

    def __init__(self, builder: LayerBuilder, name: str, heads: Heads, rope: Rope, epsilon: float) -> None:
        super().__init__(builder, qkvo(name), heads, rope=rope)
        scales = [
            builder.vector(f"{name}.{part}_norm.weight", count * heads.size)[builder.shard.of(count, heads.size)]
            for part, count in (("q", heads.query), ("k", heads.key_value))
        ]
        self.norm = norm_with(builder, torch.cat(scales), epsilon).weights
        self.ranks = builder.shard.size
        self.sum_over_ranks = builder.sum_over_ranks

    def attend(self, qkv: Tensor, batch: Batch) -> Tensor:
        squares = self.sum_over_ranks(self.kernels.sum_squares(qkv, self.spec.heads))
        self.kernels.norm_across_heads(qkv, self.spec.heads, squares=squares, ranks=self.ranks, weights=self.norm)
        return super().attend(qkv, batch)


class MiniMaxM2(Llama):
    architecture = "MiniMaxM2ForCausalLM"
    model_type = "minimax_m2"
    rope_defaults = RopeDefaults(theta=5e6, share=1.0)
    rope_keys = (*Llama.rope_keys, "rotary_dim")
    guard = SoftmaxRouter

    num_key_value_heads: PositiveInt | None = 8
    head_dim: PositiveInt | None = 128
    max_position_embeddings: PositiveInt = 196608
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    num_experts: PositiveInt = Field(256, validation_alias=NUM_EXPERTS)
    num_experts_per_tok: PositiveInt = 8
    sliding_window: None = None
    attn_type_list: list[Literal[1]] | None = None  # 1 is full attention
    use_qk_norm: Literal[True] = True
    qk_norm_type: Literal["per_layer"] = "per_layer"
    scoring_func: Literal["sigmoid"] = "sigmoid"
    use_routing_bias: Literal[True] = True

    def mixer(self, builder: LayerBuilder, layer: str, index: int) -> Mixer:
        name = f"{layer}.self_attn"
        return _AttentionWithNormsAcrossHeads(builder, name, self.heads, self.rope_parameters, self.rms_norm_eps)

    def feed_forward(self, builder: LayerBuilder, layer: str, index: int) -> FeedForward:
        stored = mixtral_experts(layer)
        count = self.num_experts
        scores = sigmoid_scores(builder, [f"{block}.e_score_correction_bias" for block in stored.blocks], count)
        return Experts(builder, stored, count, self.num_experts_per_tok, self.intermediate_size, sigmoid=scores)

    @classmethod
    def read_ropes(cls, fields: dict[str, Any], max_positions: object) -> dict[str, object]:
        turning = fields.get("rotary_dim")
        size = fields.get("head_dim", cls.model_fields["head_dim"].default)
        if isinstance(turning, int) and isinstance(size, int) and size:
            fields = {"partial_rotary_factor": turning / size} | fields
        return super().read_ropes(fields, max_positions)
