"""Granite: Llama with a scalar each on the embedding, attention, the residual stream's updates and the logits."""

from typing import Literal

from pydantic import Field, FiniteFloat, PositiveInt

from octavo_worker.checkpoint.stored import FUSED, ONE_BY_ONE, ExpertNames, StoredExperts
from octavo_worker.layers.attention import Attention
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.decoder import Block, FeedForward, Mixer, Model
from octavo_worker.layers.feed_forward import Experts
from octavo_worker.layers.vocabulary import embedding_and_head
from octavo_worker.models.llama import Llama
from octavo_worker.models.softmax_router import NUM_EXPERTS, SoftmaxRouter

_PARALLEL_LINEARS = ExpertNames(up=("input_linear",), down="output_linear")


class Granite(Llama):
    architecture = "GraniteForCausalLM"
    model_type = "granite"

    embedding_multiplier: FiniteFloat = 1.0
    attention_multiplier: FiniteFloat = 1.0
    residual_multiplier: FiniteFloat = 1.0
    logits_scaling: FiniteFloat = Field(1.0, gt=0)  # divides

    def build(self, builder: LayerBuilder) -> Model:
        blocks = [self.block(builder, index) for index in range(self.num_hidden_layers)]
        embed, head = embedding_and_head(
            builder,
            self.vocab_size,
            self.tie_word_embeddings,
            embedding_scale=self.embedding_multiplier,
            logit_scale=1 / self.logits_scaling,
        )
        return Model(embed, blocks, self.norm(builder, "norm"), head)

    def block(self, builder: LayerBuilder, index: int) -> Block:
        return self.pre_norm_block(builder, f"layers.{index}", index, update_scale=self.residual_multiplier)

    def mixer(self, builder: LayerBuilder, layer: str, index: int) -> Mixer:
        stored = self.stored_attention(f"{layer}.self_attn")
        return Attention(builder, stored, self.heads, rope=self.rope_parameters, scale=self.attention_multiplier)


class GraniteMoe(Granite):
    architecture = "GraniteMoeForCausalLM"
    model_type = "granitemoe"
    guard = SoftmaxRouter

    mlp_bias: Literal[False] = False
    num_experts: PositiveInt = Field(8, validation_alias=NUM_EXPERTS)
    num_experts_per_tok: PositiveInt = 2

    def feed_forward(self, builder: LayerBuilder, layer: str, index: int) -> FeedForward:
        stored = StoredExperts(
            blocks=(f"{layer}.block_sparse_moe",),
            routers=("router.layer", "router"),
            experts=(_PARALLEL_LINEARS, FUSED, ONE_BY_ONE),
        )
        return Experts(builder, stored, self.num_experts, self.num_experts_per_tok, self.intermediate_size)
