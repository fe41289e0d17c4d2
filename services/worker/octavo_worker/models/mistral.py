"""Mistral: Llama with a sliding window."""

from typing import Literal

from pydantic import PositiveInt

from octavo_worker.models.windows import WindowedLlama


class Mistral(WindowedLlama):
    architecture = "MistralForCausalLM"
    model_type = "mistral"

    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131072
    attention_bias: Literal[False] = False
