"""Qwen3: a norm on each query and key head, in place of Qwen2's biases. Qwen3-MoE has no shared expert."""

from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from octavo_worker.checkpoint.stored import FUSED, FUSED_TRANSPOSED, ONE_BY_ONE
from octavo_worker.kernels.interface import Batch, Term, Update
from octavo_worker.layers.attention import Attention
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.decoder import Block, Mixer, Stream
from octavo_worker.layers.norm import qk_norms
from octavo_worker.models.base import VisionWiring
from octavo_worker.models.qwen2 import Qwen
from octavo_worker.models.qwen2_moe import QwenMoe
from octavo_worker.models.rope import RopeDefaults
from octavo_worker.models.softmax_router import NUM_EXPERTS


class Qwen3(Qwen):
    architecture = "Qwen3ForCausalLM"
    model_type = "qwen3"

    head_dim: PositiveInt | None = 128
    use_qk_norm: Literal[True] = True  # Qwen3-Coder's config says so

    def block(self, builder: LayerBuilder, index: int) -> Block:
        block = super().block(builder, index)
        return _WithDeepStack(block, feature=index + 1) if self.vision else block

    def mixer(self, builder: LayerBuilder, layer: str, index: int) -> Mixer:
        stored = self.stored_attention(f"{layer}.self_attn")
        norms = qk_norms(builder, f"{layer}.self_attn", self.heads.size, self.rms_norm_eps)
        return Attention(builder, stored, self.heads, rope=self.rope_parameters, window=self.window(index), norms=norms)


class Qwen3Moe(Qwen3, QwenMoe):
    architecture = "Qwen3MoeForCausalLM"
    model_type = "qwen3_moe"

    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = None
    num_experts: PositiveInt = Field(128, validation_alias=NUM_EXPERTS)
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 768

    def window(self, index: int) -> int:
        """In all layers or none: unlike the other Qwens, it has no `layer_types`."""
        return (self.sliding_window or 0) if self.use_sliding_window else 0

    @model_validator(mode="after")
    def _one_type_of_layer(self) -> Self:
        if self.window(0) and "full_attention" in (self.layer_types or ()):
            raise ValueError("layer_types has full_attention, and this family's window is in all layers or none")
        return self


class Qwen3Vl(Qwen3):
    architecture = "Qwen3VLForConditionalGeneration"
    model_type = "qwen3_vl"
    text_model_type = "qwen3_vl_text"
    rope_defaults = RopeDefaults(theta=5e5, has_mrope=True)
    vision = VisionWiring(modules=("visual",), sections=(24, 20, 20), interleaves_sections=True)

    max_position_embeddings: PositiveInt = 128000
    use_sliding_window: Literal[False] = False


class Qwen3VlMoe(Qwen3Moe):
    architecture = "Qwen3VLMoeForConditionalGeneration"
    model_type = "qwen3_vl_moe"
    text_model_type = "qwen3_vl_moe_text"
    rope_defaults = Qwen3Vl.rope_defaults
    vision = Qwen3Vl.vision
    expert_names = (ONE_BY_ONE, FUSED_TRANSPOSED, FUSED)

    num_key_value_heads: PositiveInt | None = 16
    max_position_embeddings: PositiveInt = 128000
    use_sliding_window: Literal[False] = False
    num_experts: PositiveInt = Field(60, validation_alias=NUM_EXPERTS)
    num_experts_per_tok: PositiveInt = 4
    moe_intermediate_size: PositiveInt = 1408
    norm_topk_prob: Literal[True] = True


class _WithDeepStack:
    """Qwen3-VL adds what the tower's inner layers saw of an image after each of its first blocks."""

    def __init__(self, block: Block, feature: int) -> None:
        self.block = block
        self.feature = feature
        self.caches = block.caches

    def __call__(self, stream: Stream, batch: Batch) -> Stream:
        stream = self.block(stream, batch)
        if batch.images and self.feature < len(batch.images.features):
            terms = (*stream.take_pending().terms, Term(batch.images.features[self.feature]))
            stream.add(Update(terms))
        return stream
