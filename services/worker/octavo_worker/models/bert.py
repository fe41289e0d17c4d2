"""BERT and the RoBERTas: encoders that embed a text or, with a classifier, score a pair."""

from dataclasses import replace
from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor
from torch.nn import Identity

from octavo_worker.checkpoint.stored import Stored, StoredAttention, StoredMlp
from octavo_worker.kernels.interface import Batch, Matrix
from octavo_worker.layers.attention import Attention
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.decoder import Model, Stream
from octavo_worker.layers.feed_forward import Mlp
from octavo_worker.layers.linear import scoring_linear
from octavo_worker.layers.norm import layer_norm
from octavo_worker.layers.vocabulary import Embedding
from octavo_worker.models.base import ModelConfig


class _Embeddings:
    """The normalized sum of a token's own, its type's and its position's."""

    def __init__(self, builder: LayerBuilder, config: "Bert") -> None:
        width = config.hidden_size

        def table(name: str, length: int, first_row: int = 0) -> Matrix:
            rows = slice(first_row, length)
            return builder.matrices.table(f"embeddings.{name}", length, width, rows=rows, may_round=False)

        self.kernels = builder.kernels
        self.words = Embedding(builder, "embeddings.word_embeddings", shape=(config.vocab_size, width))
        self.types = table("token_type_embeddings", config.type_vocab_size)
        self.positions = table("position_embeddings", config.max_position_embeddings, config.first_position)
        self.norm = layer_norm(builder, "embeddings.LayerNorm", config.layer_norm_eps)

    def __call__(self, batch: Batch) -> Stream:
        assert batch.token_types is not None
        places = self.kernels.embed(replace(batch, history=batch.token_types), self.types, self.positions)
        return Stream(self.norm(self.words.look_up(batch), places))


class _PostNormBlock:
    """It normalizes the residual stream itself, after each update."""

    def __init__(self, builder: LayerBuilder, config: "Bert", name: str) -> None:
        def stored(part: str) -> Stored:
            return Stored(f"{name}.{part}", bias=True)

        qkv = [stored(f"attention.self.{part}") for part in ("query", "key", "value")]
        projections = StoredAttention(qkv, out=stored("attention.output.dense"))
        self.attention = Attention(builder, projections, config.heads, is_causal=False)
        self.attention_norm = layer_norm(builder, f"{name}.attention.output.LayerNorm", config.layer_norm_eps)
        self.mlp = Mlp(
            builder,
            StoredMlp(up=[stored("intermediate.dense")], down=stored("output.dense")),
            config.intermediate_size,
            activation="gelu" if config.hidden_act == "gelu" else "gelu_tanh",
            gated=False,
        )
        self.mlp_norm = layer_norm(builder, f"{name}.output.LayerNorm", config.layer_norm_eps)
        self.caches = self.attention.caches

    def __call__(self, stream: Stream, batch: Batch) -> Stream:
        stream.residual = self.attention_norm(stream.residual, self.attention(stream.residual, batch))
        stream.residual = self.mlp_norm(stream.residual, self.mlp(stream.residual, batch))
        return stream


class _Classifier:
    def __init__(self, builder: LayerBuilder, dense: str, out: str) -> None:
        self.kernels = builder.kernels
        self.dense = scoring_linear(builder, Stored(dense, bias=True), outputs=builder.hidden_size)
        self.out = scoring_linear(builder, Stored(out, bias=True), outputs=1)

    def __call__(self, pooled: Tensor) -> Tensor:
        hidden = self.dense(pooled)
        self.kernels.soft_cap(hidden, cap=1)  # which is tanh
        return self.out(hidden)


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

    def build(self, builder: LayerBuilder) -> Model:
        blocks = [_PostNormBlock(builder, self, f"encoder.layer.{index}") for index in range(self.num_hidden_layers)]
        embed = _Embeddings(builder, self)
        head = _Classifier(builder, *self.classifier) if self.classifier else Identity()
        return Model(embed, blocks, norm=None, head=head)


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


# A reranker has one label, whose logit is the score. A config.json that names none has two.
_OneLabel = Annotated[dict[str, str], Field(max_length=1)]


class BertReranker(Bert):
    architecture = "BertForSequenceClassification"
    classifier = "pooler.dense", "classifier"

    id2label: _OneLabel


class RobertaReranker(Roberta):
    architecture = "RobertaForSequenceClassification"
    classifier = "classifier.dense", "classifier.out_proj"

    id2label: _OneLabel


class XlmRobertaReranker(RobertaReranker):
    architecture = "XLMRobertaForSequenceClassification"
    model_type = "xlm-roberta"
