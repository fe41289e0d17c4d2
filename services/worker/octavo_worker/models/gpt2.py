"""GPT-2: learned positions, LayerNorm and GELU, with every matrix stored transposed."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, PositiveInt

from octavo_worker.checkpoint.stored import Stored, StoredMlp
from octavo_worker.models.base import ModelConfig

if TYPE_CHECKING:
    from octavo_worker.layers.catalog import LayerCatalog
    from octavo_worker.layers.decoder import Decoder, Sublayer
    from octavo_worker.layers.norm import Norm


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

    @property
    def intermediate_size(self) -> int:
        return self.n_inner or 4 * self.hidden_size

    @property
    def feed_forward_parameters(self) -> int:
        return self.num_hidden_layers * 2 * self.hidden_size * self.intermediate_size

    def build(self, layers: LayerCatalog) -> Decoder:
        sublayers = []
        for index in range(self.num_hidden_layers):
            sublayers += self._block(layers, f"h.{index}")
        return layers.decoder(
            sublayers=sublayers,
            norm=self._norm(layers, "ln_f"),
            tokens="wte",
            head="lm_head",
            positions="wpe",
        )

    def _block(self, layers: LayerCatalog, name: str) -> list[Sublayer]:
        def stored(part: str) -> Stored:
            return Stored(f"{name}.{part}", bias=True, transposed=True)

        attention = layers.attention(
            qkv=[stored("attn.c_attn")],
            out=stored("attn.c_proj"),
            query_heads=self.num_attention_heads,
            kv_heads=self.kv_heads,
            head_size=self.head_size,
        )
        mlp = layers.mlp(
            StoredMlp(up=[stored("mlp.c_fc")], down=stored("mlp.c_proj")),
            width=self.intermediate_size,
            activation="gelu_tanh",
            gated=False,
        )
        return [
            layers.sublayer(self._norm(layers, f"{name}.ln_1"), attention),
            layers.sublayer(self._norm(layers, f"{name}.ln_2"), mlp),
        ]

    def _norm(self, layers: LayerCatalog, name: str) -> Norm:
        return layers.norm(name, self.layer_norm_epsilon, centred=True)
