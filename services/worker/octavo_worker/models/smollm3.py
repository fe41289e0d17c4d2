"""SmolLM3: Llama with no rope in every fourth layer. Those layers may have a sliding window."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from octavo_worker.layers.attention import Attention
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.decoder import Mixer
from octavo_worker.models.base import LayerTypes, is_sliding
from octavo_worker.models.llama import Llama
from octavo_worker.models.rope import RopeDefaults


class SmolLM3(Llama):
    architecture = "SmolLM3ForCausalLM"
    model_type = "smollm3"
    rope_defaults = RopeDefaults(theta=2e6)
    per_layer_keys = ("layer_types", "no_rope_layers")

    num_key_value_heads: PositiveInt | None = 4
    max_position_embeddings: PositiveInt = 32768
    tie_word_embeddings: bool = True
    no_rope_layers: list[Literal[0, 1]] | None = None  # despite the name, 1 is a layer that has a rope
    no_rope_layer_interval: PositiveInt = 4
    use_sliding_window: bool = False
    sliding_window: NonNegativeInt | None = None
    layer_types: LayerTypes = None

    def has_rope(self, index: int) -> bool:
        if self.no_rope_layers:
            return bool(self.no_rope_layers[index])
        return (index + 1) % self.no_rope_layer_interval != 0

    def window(self, index: int) -> int:
        # transformers' masks follow `layer_types`, whatever `use_sliding_window` says.
        slides = is_sliding(self.layer_types, index, by_default=self.use_sliding_window and not self.has_rope(index))
        return (self.sliding_window or 0) if slides else 0

    def mixer(self, builder: LayerBuilder, layer: str, index: int) -> Mixer:
        stored = self.stored_attention(f"{layer}.self_attn")
        rope = self.rope_parameters if self.has_rope(index) else None
        return Attention(builder, stored, self.heads, rope=rope, window=self.window(index))
