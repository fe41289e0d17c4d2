"""Qwen3: a norm on each query and key head, in place of Qwen2's biases."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from pydantic import PositiveInt

from octavo_worker.models.qwen2 import Qwen

if TYPE_CHECKING:
    from octavo_worker.kernels.interface import HeadNorms
    from octavo_worker.layers.catalog import LayerCatalog


class Qwen3(Qwen):
    architecture = "Qwen3ForCausalLM"
    model_type = "qwen3"

    head_dim: PositiveInt | None = 128
    use_qk_norm: Literal[True] = True  # Qwen3-Coder's config says so

    def head_norms(self, layers: LayerCatalog, name: str) -> HeadNorms:
        return layers.head_norms(
            queries=f"{name}.q_norm",
            keys=f"{name}.k_norm",
            head_size=self.head_size,
            epsilon=self.rms_norm_eps,
            offset=self.norm_offset,
        )
