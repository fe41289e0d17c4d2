"""Granite: Llama with a scalar each on the embedding, attention, the residual stream's updates and the logits."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import Field, FiniteFloat

from octavo_worker.models.llama import Llama

if TYPE_CHECKING:
    from octavo_worker.layers.catalog import LayerCatalog
    from octavo_worker.layers.decoder import Decoder


class Granite(Llama):
    architecture = "GraniteForCausalLM"
    model_type = "granite"

    embedding_multiplier: FiniteFloat = 1.0
    attention_multiplier: FiniteFloat = 1.0
    residual_multiplier: FiniteFloat = 1.0
    logits_scaling: FiniteFloat = Field(1.0, gt=0)  # divides

    @property
    def attention_scale(self) -> float:
        return self.attention_multiplier

    def build(self, layers: LayerCatalog) -> Decoder:
        return layers.decoder(
            sublayers=self.sublayers(layers),
            norm=layers.norm("norm", self.rms_norm_eps),
            tokens="embed_tokens",
            head="lm_head",
            embedding_scale=self.embedding_multiplier,
            update_scale=self.residual_multiplier,
            logit_scale=1 / self.logits_scaling,
        )
