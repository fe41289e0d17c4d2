"""Mixtral: Mistral with experts in every layer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from pydantic import NonNegativeInt

from octavo_worker.checkpoint.stored import FUSED, ONE_BY_ONE, ExpertNames, StoredExperts
from octavo_worker.models.mistral import Mistral
from octavo_worker.models.routers import RoutedLlama

if TYPE_CHECKING:
    from octavo_worker.layers.builder import LayerBuilder
    from octavo_worker.layers.decoder import Mixer

_NUMBERED = ExpertNames(up=("experts.{expert}.w1", "experts.{expert}.w3"), down="experts.{expert}.w2")


class Mixtral(Mistral, RoutedLlama):
    architecture = "MixtralForCausalLM"
    model_type = "mixtral"
    default_rope_theta = 1e6

    rms_norm_eps: float = 1e-5
    sliding_window: NonNegativeInt | None = None
    norm_topk_prob: Literal[True] = True

    def feed_forward(self, layers: LayerBuilder, index: int) -> Mixer:
        stored = StoredExperts(
            blocks=(f"layers.{index}.block_sparse_moe", f"layers.{index}.mlp"),
            experts=(_NUMBERED, ONE_BY_ONE, FUSED),
        )
        return layers.experts(
            stored,
            num_experts=self.num_experts,
            top_k=self.num_experts_per_tok,
            renormalize=True,
            width=self.intermediate_size,
            activation="silu",
        )
