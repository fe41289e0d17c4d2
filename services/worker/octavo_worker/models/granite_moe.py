"""Granite with experts in every layer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from octavo_worker.checkpoint.stored import FUSED, ONE_BY_ONE, ExpertNames, StoredExperts
from octavo_worker.models.granite import Granite
from octavo_worker.models.routers import RoutedLlama

if TYPE_CHECKING:
    from octavo_worker.layers.builder import LayerBuilder
    from octavo_worker.layers.decoder import Mixer

_PARALLEL_LINEARS = ExpertNames(up=("input_linear",), down="output_linear")


class GraniteMoe(RoutedLlama, Granite):
    architecture = "GraniteMoeForCausalLM"
    model_type = "granitemoe"

    norm_topk_prob: Literal[True] = True

    def feed_forward(self, layers: LayerBuilder, index: int) -> Mixer:
        stored = StoredExperts(
            blocks=(f"layers.{index}.block_sparse_moe",),
            routers=("router.layer", "router"),
            experts=(_PARALLEL_LINEARS, FUSED, ONE_BY_ONE),
        )
        return layers.experts(
            stored,
            num_experts=self.num_experts,
            top_k=self.num_experts_per_tok,
            renormalize=True,
            width=self.intermediate_size,
            activation="silu",
        )
