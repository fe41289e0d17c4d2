"""Qwen4: Qwen3.5 with sparse attention and gated residual streams. Those with experts may have tables of n-grams."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.decoder import Block, Mixer, Model
from octavo_worker.layers.ngram_embedding import NgramBlock
from octavo_worker.layers.sparse_attention import PooledSparseAttention, SelectedAttention
from octavo_worker.layers.streams import GatedConnection, Narrowing, StreamsBlock, Widening
from octavo_worker.layers.vocabulary import embedding_and_head
from octavo_worker.models.qwen3_5 import Qwen35, Qwen35MoeText, Qwen35Text
from octavo_worker.models.rope import RopeDefaults
from octavo_worker.models.softmax_router import NUM_EXPERTS

# All but the first are names for sparse attention.
_LayerType = Literal["linear_attention", "indexed_attention", "full_attention", "qwen_sparse_attention"]


class Qwen4Text(Qwen35Text):
    architecture = "Qwen4ForCausalLM"
    model_type = "qwen4_text"
    rope_defaults = RopeDefaults(theta=1e4, share=1.0, has_mrope=True)

    num_key_value_heads: PositiveInt | None = 2
    layer_types: list[_LayerType] | None = None  # type: ignore[assignment]
    output_gate_type: Literal["silu", "swish", "sigmoid"] | None = None
    hc_count: int = Field(4, ge=2)
    hc_lowrank: PositiveInt = 320
    indexer_n_heads: PositiveInt | None = 16  # with none, attention is dense
    indexer_kv_heads: Literal[1] = 1
    indexer_head_dim: PositiveInt = 256
    indexer_budget: PositiveInt = 2048
    indexer_compress_ratio: Literal[1, 2, 4, 8, 16] = 4

    def build(self, builder: LayerBuilder) -> Model:
        blocks: list[Block] = [Widening(builder.kernels, self.hc_count)]
        for index in range(self.num_hidden_layers):
            blocks += [*self.blocks_before(builder, index), self.block(builder, index)]
        blocks.append(Narrowing(self.connection(builder, "hyper_connection_mixer", is_last=True)))
        embed, head = embedding_and_head(builder, self.vocab_size, self.tie_word_embeddings)
        return Model(embed, blocks, None, head)

    def blocks_before(self, builder: LayerBuilder, index: int) -> list[Block]:
        return []

    def block(self, builder: LayerBuilder, index: int) -> Block:
        name = f"layers.{index}"
        return StreamsBlock(
            self.connection(builder, f"{name}.attn_hyper_connection"),
            self.mixer(builder, name, index),
            self.connection(builder, f"{name}.mlp_hyper_connection"),
            self.feed_forward(builder, name, index),
        )

    def connection(self, builder: LayerBuilder, name: str, is_last: bool = False) -> GatedConnection:
        return GatedConnection(builder, name, self.hc_count, self.hc_lowrank, self.rms_norm_eps, is_last)

    def attention(self, builder: LayerBuilder, name: str) -> Mixer:
        if self.indexer_n_heads is None:
            return super().attention(builder, name)
        return PooledSparseAttention(
            builder,
            f"{name}.indexer",
            self.gated_attention(builder, name, SelectedAttention),
            heads=self.indexer_n_heads,
            size=self.indexer_head_dim,
            budget=self.indexer_budget,
            ratio=self.indexer_compress_ratio,
            epsilon=self.rms_norm_eps,
        )

    @property
    def mtp_names(self) -> None:
        """Its head reads all the streams, where a drafter is given only the final hidden state."""
        return None

    @property
    def spare_tensors(self) -> tuple[str, ...]:
        ngram_layers = [f"layers.{index}.ple.ple_embedding" for index in range(self.num_hidden_layers)]
        from_training = (f"{layer}.{name}" for layer in ngram_layers for name in ("hashstats_", "token_lookup"))
        return "hyper_connection_mixer.block_inject_weight", *from_training

    @model_validator(mode="after")
    def _indexer_fits(self) -> Self:
        if self.indexer_budget % self.indexer_compress_ratio:
            raise ValueError("indexer_budget is not a multiple of indexer_compress_ratio")
        if self.rope_parameters.turning_size(self.heads.size) > self.indexer_head_dim:
            raise ValueError("indexer_head_dim is less than the dimensions that the rope turns")
        return self


class Qwen4MoeText(Qwen4Text, Qwen35MoeText):
    architecture = "Qwen4MoeForCausalLM"
    model_type = "qwen4_moe_text"

    intermediate_size: PositiveInt = 1  # unused: every layer has experts
    num_experts: PositiveInt = Field(512, validation_alias=NUM_EXPERTS)
    num_experts_per_tok: PositiveInt = 10
    norm_topk_prob: bool = True  # type: ignore[assignment]
    indexer_n_heads: PositiveInt | None = 4
    mtp_layer_types: list[str] | None = None
    eos_token_id: NonNegativeInt | list[NonNegativeInt] | None = None  # the first one ends an n-gram
    ple_layer_ids: list[PositiveInt]  # counted from 1
    ple_embed_dim: PositiveInt
    ple_conv_kernel_size: PositiveInt = 4
    ple_embedding_dtype: Literal["bfloat16", "float16", "float32", "float8_e4m3fn"] | None = None
    ngram_size: int = Field(3, ge=2)
    heads_per_ngram: PositiveInt = 8
    ngram_vocab_size_base: int = Field(20_000_000, gt=0, lt=2**31)
    make_ngram_vocab_size_divisible_by: PositiveInt = 128
    split_ngram_parts: PositiveInt = 512
    seed: int = 1234  # unused: the checkpoint holds the multipliers that follow from it

    def blocks_before(self, builder: LayerBuilder, index: int) -> list[Block]:
        numbers = sorted(set(self.ple_layer_ids))
        if index + 1 not in numbers:
            return []
        return [NgramBlock(builder, self, f"layers.{index}.ple", numbers.index(index + 1), self.end_tokens[0])]

    @property
    def end_tokens(self) -> list[int]:
        return [self.eos_token_id] if isinstance(self.eos_token_id, int) else self.eos_token_id or []

    @model_validator(mode="before")
    @classmethod
    def _ngram_defaults(cls, fields: dict[str, object]) -> dict[str, object]:
        defaults = {"ple_layer_ids": [], "ple_embed_dim": fields.get("hidden_size")}
        return fields | {name: value for name, value in defaults.items() if fields.get(name) is None}

    @model_validator(mode="after")
    def _ngrams_fit(self) -> Self:
        if self.ple_layer_ids and not self.end_tokens:
            raise ValueError("ple_layer_ids needs an eos_token_id, at which n-grams end")
        if self.ple_layer_ids and self.ple_embed_dim % ((self.ngram_size - 1) * self.heads_per_ngram):
            raise ValueError("ple_embed_dim is not a multiple of (ngram_size - 1) * heads_per_ngram")
        return self


class Qwen4ExpText(Qwen4MoeText):
    architecture = "Qwen4ExpForCausalLM"
    model_type = "qwen4_exp_text"

    indexer_n_heads: PositiveInt | None = None

    @model_validator(mode="before")
    @classmethod
    def _whole_indexer_or_none(cls, fields: dict[str, object]) -> dict[str, object]:
        missing = [name for name in cls.model_fields if name.startswith("indexer_") and fields.get(name) is None]
        if missing and "indexer_n_heads" not in missing:
            raise ValueError(f"indexer_n_heads needs {' and '.join(missing)} too")
        return {name: value for name, value in fields.items() if name not in missing}


class Qwen4(Qwen4Text):
    architecture = "Qwen4ForConditionalGeneration"
    model_type = "qwen4"
    text_model_type = Qwen4Text.model_type
    vision = Qwen35.vision


class Qwen4Moe(Qwen4MoeText):
    architecture = "Qwen4MoeForConditionalGeneration"
    model_type = "qwen4_moe"
    text_model_type = Qwen4MoeText.model_type
    vision = Qwen35.vision


class Qwen4Exp(Qwen4ExpText):
    architecture = "Qwen4ExpForConditionalGeneration"
    model_type = "qwen4_exp"
    text_model_type = Qwen4ExpText.model_type
    vision = Qwen35.vision
