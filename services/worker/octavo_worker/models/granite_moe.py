"""Granite with experts in every layer."""

from octavo_worker.checkpoint.stored import FUSED, ONE_BY_ONE, ExpertNames, StoredExperts
from octavo_worker.models.granite import Granite
from octavo_worker.models.routers import ExpertsInEveryLayer

_PARALLEL_LINEARS = ExpertNames(up=("input_linear",), down="output_linear")


class GraniteMoe(ExpertsInEveryLayer, Granite):
    architecture = "GraniteMoeForCausalLM"
    model_type = "granitemoe"

    def stored_experts(self, index: int) -> StoredExperts:
        return StoredExperts(
            blocks=(f"layers.{index}.block_sparse_moe",),
            routers=("router.layer", "router"),
            experts=(_PARALLEL_LINEARS, FUSED, ONE_BY_ONE),
        )
