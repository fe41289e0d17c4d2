"""The settings of a sliding window in some layers, which several families share."""

from typing import Literal, Self

from pydantic import NonNegativeInt, model_validator

from octavo_worker.models.llama import Llama


class WindowedLlama(Llama):
    sliding_window: NonNegativeInt | None = 4096
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    mlp_bias: Literal[False] = False

    def window(self, index: int) -> int:
        return (self.sliding_window or 0) if self.slides(index) else 0

    def slides(self, index: int) -> bool:
        return self.layer_types[index] == "sliding_attention" if self.layer_types else self.slides_by_default(index)

    def slides_by_default(self, index: int) -> bool:
        """Without `layer_types`, which transformers 4 does not write."""
        return True

    @model_validator(mode="after")
    def _a_type_for_each_layer(self) -> Self:
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(f"layer_types has {len(self.layer_types)} entries for {self.num_hidden_layers} layers")
        return self
