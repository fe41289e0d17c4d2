"""Qwen2: Llama with biases on queries, keys and values, and a window that is off unless asked for."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt, field_validator

from octavo_worker.checkpoint.stored import Stored
from octavo_worker.models.windows import WindowedLlama


class Qwen(WindowedLlama):
    """What all generations share."""

    num_key_value_heads: PositiveInt | None = 32
    max_position_embeddings: PositiveInt = 32768
    use_sliding_window: bool = False
    max_window_layers: NonNegativeInt | None = 28
    use_mrope: Literal[False] = False
    dual_chunk_attention_config: None = None

    def window(self, index: int) -> int:
        return super().window(index) if self.use_sliding_window else 0

    def slides_by_default(self, index: int) -> bool:
        return index >= (self.max_window_layers or 0)


class Qwen2(Qwen):
    architecture = "Qwen2ForCausalLM"
    model_type = "qwen2"

    def stored_qkv(self, name: str) -> list[Stored]:
        return [Stored(f"{name}.{part}_proj", bias=True) for part in "qkv"]

    @field_validator("attention_bias")
    @classmethod
    def _no_output_bias(cls, _: bool) -> bool:
        """Some configs set this for the biases above. transformers ignores it."""
        return False
