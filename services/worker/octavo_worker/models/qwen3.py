"""Qwen3: a norm on each query and key head, in place of Qwen2's biases. Qwen3-MoE has no shared expert."""

from typing import ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from octavo_worker.checkpoint.stored import FUSED, FUSED_TRANSPOSED, ONE_BY_ONE, ExpertNames, gated_mlp, qkvo
from octavo_worker.kernels.interface import Batch, Term, Update
from octavo_worker.layers.attention import Attention
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.decoder import Block, FeedForward, Stream
from octavo_worker.layers.feed_forward import Mlp
from octavo_worker.layers.norm import qk_norms
from octavo_worker.models.base import LayerTypes, VisionWiring, is_sliding
from octavo_worker.models.llama import Llama
from octavo_worker.models.qwen2_moe import experts_or_mlp
from octavo_worker.models.rope import RopeDefaults
from octavo_worker.models.softmax_router import NUM_EXPERTS, SoftmaxRouter


class Qwen3(Llama):
    architecture = "Qwen3ForCausalLM"
    model_type = "qwen3"

    head_dim: PositiveInt | None = 128
    use_qk_norm: Literal[True] = True  # Qwen3-Coder's config says so
    num_key_value_heads: PositiveInt | None = 32
    max_position_embeddings: PositiveInt = 32768
    mlp_bias: Literal[False] = False
    use_sliding_window: bool = False
    sliding_window: NonNegativeInt | None = 4096
    layer_types: LayerTypes = None
    max_window_layers: NonNegativeInt | None = 28
    use_mrope: Literal[False] = False
    dual_chunk_attention_config: None = None

    def window(self, index: int) -> int:
        slides = is_sliding(self.layer_types, index, by_default=index >= (self.max_window_layers or 0))
        return (self.sliding_window or 0) if self.use_sliding_window and slides else 0

    def block(self, builder: LayerBuilder, index: int) -> Block:
        name = f"layers.{index}"
        attention = Attention(
            builder,
            qkvo(f"{name}.self_attn", qkv_bias=self.attention_bias, out_bias=self.attention_bias),
            self.heads,
            rope=self.rope_parameters,
            window=self.window(index),
            norms=qk_norms(builder, f"{name}.self_attn", self.heads.size, self.rms_norm_eps),
        )
        block = self.pre_norm_block(builder, name, attention, self.feed_forward(builder, f"{name}.mlp", index))
        return _WithDeepStack(block, feature=index + 1) if self.vision else block

    def feed_forward(self, builder: LayerBuilder, name: str, index: int) -> FeedForward:
        return Mlp(builder, gated_mlp(name), self.intermediate_size)


class Qwen3Moe(Qwen3):
    architecture = "Qwen3MoeForCausalLM"
    model_type = "qwen3_moe"
    guard = SoftmaxRouter
    expert_names: ClassVar[tuple[ExpertNames, ...]] = (ONE_BY_ONE, FUSED)

    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = None
    num_experts: PositiveInt = Field(128, validation_alias=NUM_EXPERTS)
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None

    def window(self, index: int) -> int:
        """In all layers or none: unlike the other Qwens, it has no `layer_types`."""
        return (self.sliding_window or 0) if self.use_sliding_window else 0

    def feed_forward(self, builder: LayerBuilder, name: str, index: int) -> FeedForward:
        return experts_or_mlp(builder, self, name, index, expert_names=self.expert_names)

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
