"""Qwen3.5 and later, and Qwen3-Next: mostly gated delta nets, and attention with a gate between them."""

from typing import ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor

from octavo_worker.checkpoint.stored import StoredAttention, parts_by_output, rows_of
from octavo_worker.kernels.interface import Batch, HeadNorms, Heads
from octavo_worker.layers.attention import Attention, DenseAttention, MakeCore
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.decoder import Block, Mixer
from octavo_worker.layers.delta_net import DeltaNet
from octavo_worker.layers.linear import Linear
from octavo_worker.layers.mtp import MtpNames
from octavo_worker.layers.norm import qk_norms
from octavo_worker.layers.rotary import Rope
from octavo_worker.models.base import VisionWiring
from octavo_worker.models.qwen2 import Qwen
from octavo_worker.models.qwen2_moe import QwenMoe
from octavo_worker.models.rope import RopeDefaults
from octavo_worker.models.softmax_router import NUM_EXPERTS


class _GatedAttention(Attention):
    """The query projection holds each head's query, and then a gate on that head's output."""

    def __init__(
        self, builder: LayerBuilder, stored: StoredAttention, heads: Heads, rope: Rope, norms: HeadNorms, core: MakeCore
    ) -> None:
        size = heads.size
        inputs = builder.hidden_size
        starts = [2 * head * size for head in range(heads.query)[builder.shard.of(heads.query)]]
        queries = rows_of(stored.qkv[0], 2 * heads.query * size, inputs, [(start, size) for start in starts])
        gates = rows_of(stored.qkv[0], 2 * heads.query * size, inputs, [(start + size, size) for start in starts])
        keys_and_values = parts_by_output(stored.qkv[1:], inputs, [heads.key_value] * 2, size, builder.shard)
        super().__init__(builder, stored, heads, rope=rope, norms=norms, qkv_parts=queries + keys_and_values, core=core)
        self.gates = Linear(builder, gates)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        attended = self.attend(self.qkv(x), batch)
        self.kernels.gate(attended, self.gates(x))
        return self.out(attended)


class Qwen35Text(Qwen):
    architecture = "Qwen3_5ForCausalLM"
    model_type = "qwen3_5_text"
    rope_defaults = RopeDefaults(theta=1e4, share=0.25, has_mrope=True)
    norm_offset = 1.0
    packed_by_key_head: ClassVar[bool] = False  # how a delta net's projections are stored

    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None  # type: ignore[assignment]
    full_attention_interval: PositiveInt = 4
    linear_conv_kernel_dim: PositiveInt = 4
    linear_key_head_dim: PositiveInt = Field(128, multiple_of=4)
    linear_value_head_dim: PositiveInt = 128
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    attn_output_gate: Literal[True] = True
    output_gate_type: Literal["silu", "swish", "sigmoid"] | None = "silu"  # of a delta net
    use_qk_norm: Literal[True] = True
    use_sliding_window: Literal[False] = False

    def block(self, builder: LayerBuilder, index: int) -> Block:
        layer = "mtp.layers.0" if index == self.num_hidden_layers else f"layers.{index}"
        return self.pre_norm_block(builder, layer, index)

    def mixer(self, builder: LayerBuilder, layer: str, index: int) -> Mixer:
        if not self.is_recurrent(index):
            return self.attention(builder, f"{layer}.self_attn")
        return DeltaNet(
            builder,
            f"{layer}.linear_attn",
            key_heads=self.linear_num_key_heads,
            value_heads=self.linear_num_value_heads,
            key_size=self.linear_key_head_dim,
            value_size=self.linear_value_head_dim,
            num_taps=self.linear_conv_kernel_dim,
            epsilon=self.rms_norm_eps,
            packed_by_key_head=self.packed_by_key_head,
            sigmoid_gate=self.output_gate_type == "sigmoid",
        )

    def attention(self, builder: LayerBuilder, name: str) -> Mixer:
        return self.gated_attention(builder, name, DenseAttention)

    def gated_attention(self, builder: LayerBuilder, name: str, core: MakeCore) -> Attention:
        norms = qk_norms(builder, name, self.heads.size, self.rms_norm_eps, self.norm_offset)
        return _GatedAttention(builder, self.stored_attention(name), self.heads, self.rope_parameters, norms, core)

    def is_recurrent(self, index: int) -> bool:
        if index == self.num_hidden_layers:  # the MTP head
            return False
        if self.layer_types:
            return self.layer_types[index] == "linear_attention"
        return (index + 1) % self.full_attention_interval != 0

    @property
    def head_counts(self) -> tuple[set[int], set[int]]:
        return {self.heads.query, self.linear_num_key_heads}, {self.heads.key_value}

    @property
    def mtp_names(self) -> MtpNames | None:
        return MtpNames("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", projection="mtp.fc", norm="mtp.norm")

    @model_validator(mode="after")
    def _a_hybrid(self) -> Self:
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads is not a multiple of linear_num_key_heads")
        if all(map(self.is_recurrent, range(self.num_hidden_layers))):
            raise ValueError("no layer is a full_attention one, and the KV pool's blocks take their size from those")
        return self


class Qwen35MoeText(Qwen35Text, QwenMoe):
    architecture = "Qwen3_5MoeForCausalLM"
    model_type = "qwen3_5_moe_text"

    num_key_value_heads: PositiveInt | None = 2
    intermediate_size: PositiveInt = 1  # unused: every layer has experts
    num_experts: PositiveInt = Field(256, validation_alias=NUM_EXPERTS)
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 512
    shared_expert_intermediate_size: NonNegativeInt = 512
    norm_topk_prob: Literal[True] = True
    decoder_sparse_step: Literal[1] = 1
    mlp_only_layers: list[int] | None = Field(None, max_length=0)


class Qwen3Next(Qwen35Text, QwenMoe):
    architecture = "Qwen3NextForCausalLM"
    model_type = "qwen3_next"
    rope_defaults = RopeDefaults(theta=1e4, share=0.25)
    packed_by_key_head = True

    num_key_value_heads: PositiveInt | None = 2
    num_experts: PositiveInt = Field(512, validation_alias=NUM_EXPERTS)
    num_experts_per_tok: PositiveInt = 10
    moe_intermediate_size: PositiveInt = 512
    shared_expert_intermediate_size: NonNegativeInt = 512
    norm_topk_prob: bool = True


class Qwen35(Qwen35Text):
    architecture = "Qwen3_5ForConditionalGeneration"
    model_type = "qwen3_5"
    text_model_type = Qwen35Text.model_type
    vision = VisionWiring(modules=("visual",), sections=(11, 11, 10), interleaves_sections=True)


class Qwen35Moe(Qwen35MoeText):
    architecture = "Qwen3_5MoeForConditionalGeneration"
    model_type = "qwen3_5_moe"
    text_model_type = Qwen35MoeText.model_type
    vision = Qwen35.vision
