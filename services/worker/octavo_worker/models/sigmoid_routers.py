"""The experts of DeepSeek and GLM: a sigmoid router with a bias and groups, and shared experts with no gate."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, Self

from pydantic import AliasChoices, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from octavo_worker.checkpoint.stored import MtpNames, StoredExperts, gated_mlp
from octavo_worker.models.llama import Llama

if TYPE_CHECKING:
    from octavo_worker.layers.catalog import LayerCatalog
    from octavo_worker.layers.decoder import Mixer

ROUTED_EXPERTS = AliasChoices("n_routed_experts", "num_local_experts")


class SigmoidExperts(Llama):
    n_routed_experts: PositiveInt
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt
    n_shared_experts: NonNegativeInt | None = 1
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    routed_scaling_factor: PositiveFloat = 1.0
    norm_topk_prob: bool = True
    first_k_dense_replace: NonNegativeInt = 1
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    moe_layer_freq: Literal[1] = 1
    mlp_bias: Literal[False] = False
    swiglu_limit: None = None

    @property
    def expert_count(self) -> int:
        return self.n_routed_experts

    @property
    def shared_width(self) -> int:
        return (self.n_shared_experts or 0) * self.moe_intermediate_size

    @property
    def feed_forward_parameters(self) -> int:
        with_experts = sum(map(self.has_experts, range(self.num_hidden_layers)))
        experts = self.n_routed_experts * (3 * self.moe_intermediate_size + 1) + 3 * self.shared_width
        return self.hidden_size * (
            with_experts * experts + (self.num_hidden_layers - with_experts) * 3 * self.intermediate_size
        )

    @property
    def mtp_names(self) -> MtpNames:
        layer = self.layer_name(self.num_hidden_layers)
        return MtpNames(
            embedding_norm=f"{layer}.enorm",
            hidden_norm=f"{layer}.hnorm",
            projection=f"{layer}.eh_proj",
            norm=f"{layer}.shared_head.norm",
        )

    def has_experts(self, index: int) -> bool:
        return index >= self.first_k_dense_replace

    def feed_forward(self, layers: LayerCatalog, index: int) -> Mixer:
        if not self.has_experts(index):
            return super().feed_forward(layers, index)
        name = f"layers.{index}.mlp"
        shared = None
        if self.shared_width:
            stored = gated_mlp(f"{name}.shared_experts")
            shared = layers.shared_expert(stored, gate=None, width=self.shared_width, activation="silu")
        return layers.experts(
            StoredExperts(blocks=(name,)),
            num_experts=self.n_routed_experts,
            top_k=self.num_experts_per_tok,
            renormalize=self.norm_topk_prob,
            width=self.moe_intermediate_size,
            activation="silu",
            shared=shared,
            scales=self.routed_scaling_factor,
            sigmoid=layers.sigmoid_scores(
                [f"{name}.gate.e_score_correction_bias"],
                num_experts=self.n_routed_experts,
                groups=self.n_group,
                top_groups=self.topk_group,
            ),
        )

    @model_validator(mode="after")
    def _whole_groups_of_experts(self) -> Self:
        size, rest = divmod(self.n_routed_experts, self.n_group)
        if rest or size < 2 or self.topk_group > self.n_group or self.num_experts_per_tok > size * self.topk_group:
            raise ValueError("n_routed_experts, n_group, topk_group and num_experts_per_tok do not fit together")
        return self
