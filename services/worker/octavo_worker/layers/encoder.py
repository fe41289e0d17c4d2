"""BERT's transformer. It normalizes the residual stream itself, after each mixer, which a decoder never does."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from octavo_worker.checkpoint.stored import Stored
from octavo_worker.kernels.interface import Batch, Kernels, Matrix
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.decoder import Cache, Model, Sublayer
from octavo_worker.layers.linear import Linear
from octavo_worker.layers.norm import Norm
from octavo_worker.layers.vocabulary import Embedding
from octavo_worker.models.bert import Bert


@dataclass
class Encoder(Model):
    kernels: Kernels
    embed: Embedding
    types: Matrix
    positions: Matrix
    norm: Norm
    sublayers: list[Sublayer]
    head: Callable[[Tensor], Tensor]

    @property
    def caches(self) -> list[Cache]:
        return [sublayer.mixer.cache for sublayer in self.sublayers if sublayer.mixer.cache]

    def __call__(self, batch: Batch) -> Tensor:
        assert batch.token_types is not None
        places = self.kernels.embed(replace(batch, history=batch.token_types), self.types, self.positions)
        x = self.norm(self.embed(batch), places)
        for norm, mixer in self.sublayers:
            x = norm(x, mixer(x, batch))
        return x


def encoder(layers: LayerBuilder, config: Bert, sublayers: list[Sublayer]) -> Encoder:
    width = config.hidden_size

    def table(name: str, length: int, first_row: int = 0) -> Matrix:
        return layers.matrices.table(f"embeddings.{name}", length, width, slice(first_row, length), may_round=False)

    (embed,) = layers.embeddings("embeddings.word_embeddings", length=config.vocab_size, count=1, width=width, scale=1)
    return Encoder(
        kernels=layers.kernels,
        embed=embed,
        types=table("token_type_embeddings", config.type_vocab_size),
        positions=table("position_embeddings", config.max_position_embeddings, first_row=config.first_position),
        norm=layers.norm("embeddings.LayerNorm", config.layer_norm_eps, centred=True),
        sublayers=sublayers,
        head=_classifier(layers, *config.classifier) if config.classifier else lambda pooled: pooled,
    )


def _classifier(layers: LayerBuilder, dense: str, out: str) -> Linear:
    to_hidden = layers.linears.gate(Stored(dense, bias=True), outputs=layers.config.hidden_size)
    to_logit = layers.linears.gate(Stored(out, bias=True), outputs=1)
    kernels = layers.kernels

    def classify(pooled: Tensor) -> Tensor:
        hidden = to_hidden(pooled)
        kernels.soft_cap(hidden, cap=1)  # which is tanh
        return to_logit(hidden)

    return classify
