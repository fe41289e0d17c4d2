"""Mistral: Llama with a sliding window. Mistral 3 holds one, or a Ministral 3, beside its vision model."""

from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt

from octavo_worker.models.nested import NestedText
from octavo_worker.models.rope import QueryGrowth
from octavo_worker.models.windows import WindowedLlama

_MINISTRAL_SCALING = {
    "rope_type": "yarn",
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


class Mistral(WindowedLlama):
    architecture = "MistralForCausalLM"
    model_type = "mistral"

    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131072
    attention_bias: Literal[False] = False


class Ministral3(Mistral):
    """Its queries grow with the position."""

    architecture = "Ministral3ForCausalLM"
    model_type = "ministral3"
    default_rope_theta = 1e6

    head_dim: PositiveInt | None = 128
    max_position_embeddings: PositiveInt = 262144
    rms_norm_eps: float = 1e-5
    sliding_window: NonNegativeInt | None = None
    growth: QueryGrowth

    @property
    def query_growth(self) -> QueryGrowth:
        return self.growth

    @classmethod
    def read_ropes(cls, fields: dict[str, Any]) -> dict[str, object]:
        has_rope = fields.get("rope_parameters") or fields.get("rope_scaling")
        found = super().read_ropes(fields if has_rope else fields | {"rope_scaling": _MINISTRAL_SCALING})
        rope = found["rope_parameters"]
        if not isinstance(rope, dict):
            return found
        rope.pop("max_position_embeddings", None)  # only a note
        growth = {name: rope[name] for name in QueryGrowth.model_fields if name in rope}
        rope.pop("llama_4_scaling_beta", None)
        return found | {"growth": growth}


class Mistral3(Mistral, NestedText):
    architecture = "Mistral3ForConditionalGeneration"
    model_type = "mistral3"
    text_model_type = Mistral.model_type

    tie_word_embeddings: bool = True


class NestedMinistral3(Ministral3, NestedText):
    architecture = Mistral3.architecture
    model_type = Mistral3.model_type
    text_model_type = Ministral3.model_type

    tie_word_embeddings: bool = True
