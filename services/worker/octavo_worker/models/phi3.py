"""Phi-3 and Phi-4: Llama with its projections fused in the file, and an optional sliding window."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from pydantic import NonNegativeInt, PositiveInt

from octavo_worker.checkpoint.stored import Stored, StoredMlp
from octavo_worker.models.llama import Llama

if TYPE_CHECKING:
    from octavo_worker.layers.catalog import LayerCatalog
    from octavo_worker.layers.decoder import Mixer


class Phi3(Llama):
    architecture = "Phi3ForCausalLM"
    model_type = "phi3"

    max_position_embeddings: PositiveInt = 4096
    rms_norm_eps: float = 1e-5
    sliding_window: NonNegativeInt | None = None
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False

    def window(self, index: int) -> int:
        return self.sliding_window or 0

    def stored_qkv(self, name: str) -> list[Stored]:
        return [Stored(f"{name}.qkv_proj")]

    def feed_forward(self, layers: LayerCatalog, index: int) -> Mixer:
        name = f"layers.{index}.mlp"
        stored = StoredMlp(up=[Stored(f"{name}.gate_up_proj")], down=Stored(f"{name}.down_proj"))
        return layers.mlp(stored, width=self.intermediate_size, activation="silu", gated=True)
