"""Mistral: Llama with a sliding window. Mistral 3 holds one beside its vision model."""

from typing import Literal

from pydantic import PositiveInt

from octavo_worker.models.nested import NestedText
from octavo_worker.models.windows import WindowedLlama


class Mistral(WindowedLlama):
    architecture = "MistralForCausalLM"
    model_type = "mistral"

    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131072
    attention_bias: Literal[False] = False


class Mistral3(Mistral, NestedText):
    architecture = "Mistral3ForConditionalGeneration"
    model_type = "mistral3"
    text_model_type = Mistral.model_type

    tie_word_embeddings: bool = True
