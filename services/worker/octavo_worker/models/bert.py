"""BERT and the RoBERTas: encoders that embed a text or, with a classifier, score a pair."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from octavo_worker.checkpoint.stored import Stored, StoredMlp
from octavo_worker.models.base import ModelConfig

if TYPE_CHECKING:
    from octavo_worker.layers.catalog import LayerCatalog
    from octavo_worker.layers.decoder import Model, Sublayer


class Bert(ModelConfig):
    architecture = "BertModel"
    model_type = "bert"
    is_encoder = True
    classifier: ClassVar[tuple[str, str] | None] = None  # the names of its two layers

    intermediate_size: PositiveInt
    max_position_embeddings: PositiveInt = 512
    type_vocab_size: PositiveInt = 2
    tie_word_embeddings: bool = True
    hidden_act: Literal["gelu", "gelu_new", "gelu_pytorch_tanh"] = "gelu"
    layer_norm_eps: float = 1e-12
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False
    add_cross_attention: Literal[False] = False

    @property
    def first_position(self) -> int:
        """The row of the position table that a text's first token takes."""
        return 0

    @property
    def context_length(self) -> int:
        return self.max_position_embeddings - self.first_position

    @property
    def feed_forward_parameters(self) -> int:
        return self.num_hidden_layers * 2 * self.hidden_size * self.intermediate_size

    def build(self, layers: LayerCatalog) -> Model:
        sublayers = []
        for index in range(self.num_hidden_layers):
            sublayers += self._block(layers, f"encoder.layer.{index}")
        return layers.encoder(self, sublayers)

    def _block(self, layers: LayerCatalog, name: str) -> list[Sublayer]:
        def stored(part: str) -> Stored:
            return Stored(f"{name}.{part}", bias=True)

        attention = layers.attention(
            qkv=[stored(f"attention.self.{part}") for part in ("query", "key", "value")],
            out=stored("attention.output.dense"),
            query_heads=self.num_attention_heads,
            kv_heads=self.kv_heads,
            head_size=self.head_size,
        )
        mlp = layers.mlp(
            StoredMlp(up=[stored("intermediate.dense")], down=stored("output.dense")),
            width=self.intermediate_size,
            activation="gelu" if self.hidden_act == "gelu" else "gelu_tanh",
            gated=False,
        )
        return [
            layers.sublayer(layers.norm(f"{name}.{output}.LayerNorm", self.layer_norm_eps, centred=True), mixer)
            for output, mixer in (("attention.output", attention), ("output", mlp))
        ]


class Roberta(Bert):
    architecture = "RobertaModel"
    model_type = "roberta"

    pad_token_id: NonNegativeInt = 1

    @property
    def first_position(self) -> int:
        return self.pad_token_id + 1


class XlmRoberta(Roberta):
    architecture = "XLMRobertaModel"
    model_type = "xlm-roberta"


class _Reranker(Bert):
    """It has one label, whose logit is the score. A config.json that names none has two."""

    id2label: dict[str, str] = Field(max_length=1)


class BertReranker(_Reranker):
    architecture = "BertForSequenceClassification"
    classifier = "pooler.dense", "classifier"


class RobertaReranker(_Reranker, Roberta):
    architecture = "RobertaForSequenceClassification"
    model_type = "roberta"
    classifier = "classifier.dense", "classifier.out_proj"


class XlmRobertaReranker(RobertaReranker):
    architecture = "XLMRobertaForSequenceClassification"
    model_type = "xlm-roberta"
