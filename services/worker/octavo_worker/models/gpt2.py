"""GPT-2: learned positions, LayerNorm and GELU, with every matrix stored transposed."""

from typing import Any, Literal

from pydantic import Field, PositiveInt

from octavo_worker.checkpoint.stored import Stored, StoredAttention, StoredMlp
from octavo_worker.layers.attention import Attention
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.decoder import Block, Model, PreNormBlock
from octavo_worker.layers.feed_forward import Mlp
from octavo_worker.layers.norm import layer_norm
from octavo_worker.layers.vocabulary import embedding_and_head
from octavo_worker.models.base import ModelConfig


class GPT2(ModelConfig):
    architecture = "GPT2LMHeadModel"
    model_type = "gpt2"

    vocab_size: PositiveInt = 50257
    hidden_size: PositiveInt = Field(768, alias="n_embd")
    num_hidden_layers: PositiveInt = Field(12, alias="n_layer")
    num_attention_heads: PositiveInt = Field(12, alias="n_head")
    max_position_embeddings: PositiveInt = Field(1024, alias="n_positions")
    n_inner: PositiveInt | None = None
    tie_word_embeddings: bool = True
    activation_function: Literal["gelu_new", "gelu_pytorch_tanh", "gelu_fast"] = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: Literal[True] = True
    scale_attn_by_inverse_layer_idx: Literal[False] = False
    add_cross_attention: Literal[False] = False
    pruned_heads: dict[str, Any] = Field({}, max_length=0)

    def build(self, builder: LayerBuilder) -> Model:
        blocks = [self.block(builder, f"h.{index}") for index in range(self.num_hidden_layers)]
        positions = None
        if builder.shard.rank == 0:  # the ranks' embeddings are summed, so only one adds these
            length = self.max_position_embeddings
            positions = builder.matrices.table("wpe", length, self.hidden_size, rows=slice(0, length), may_round=False)
        tied = self.tie_word_embeddings
        embed, head = embedding_and_head(builder, self.vocab_size, tied, name="wte", positions=positions)
        return Model(embed, blocks, layer_norm(builder, "ln_f", self.layer_norm_epsilon), head)

    def block(self, builder: LayerBuilder, name: str) -> Block:
        def stored(part: str) -> Stored:
            return Stored(f"{name}.{part}", bias=True, transposed=True)

        attention = StoredAttention(qkv=[stored("attn.c_attn")], out=stored("attn.c_proj"))
        mlp = StoredMlp(up=[stored("mlp.c_fc")], down=stored("mlp.c_proj"))
        return PreNormBlock(
            attention_norm=layer_norm(builder, f"{name}.ln_1", self.layer_norm_epsilon),
            attention=Attention(builder, attention, self.heads),
            mlp_norm=layer_norm(builder, f"{name}.ln_2", self.layer_norm_epsilon),
            mlp=Mlp(builder, mlp, self.n_inner or 4 * self.hidden_size, activation="gelu_tanh", gated=False),
        )
