"""The two ends of a model: the embedding and the head, split over the ranks by token id."""

import logging
from dataclasses import dataclass

from torch import Tensor

from octavo_runtime.errors import StartupError
from octavo_worker.kernels.backend import Kernels
from octavo_worker.kernels.interface import Batch, Matrix
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.decoder import Stream
from octavo_worker.parallel import collectives

log = logging.getLogger(__name__)

_HEAD = "lm_head"


class Embedding:
    def __init__(
        self,
        builder: LayerBuilder,
        name: str,
        shape: tuple[int, int],  # of the stored table
        scale: float = 1.0,
        columns: slice | None = None,  # if the table holds several embeddings side by side
        positions: Matrix | None = None,  # learned ones, which are added
        vocab_size: int | None = None,  # if the stored table is longer than the model's vocabulary
    ) -> None:
        self.kernels = builder.kernels
        self.vocab_size = builder.vocab_size or vocab_size or shape[0]
        self.ids = builder.shard.of_vocabulary(self.vocab_size)
        self.table = builder.matrices.table(name, *shape, rows=self.ids, columns=columns)
        if _is_reordered(self.table):
            raise StartupError(f"{name} is quantized with act-order, which an embedding cannot be")
        self.scale = scale
        self.positions = positions
        self.sum_over_ranks = builder.sum_over_ranks

    def __call__(self, batch: Batch) -> Stream:
        """The start of the residual stream, with the images' embeddings in place of their tokens'."""
        x = self.look_up(batch)
        if batch.images:
            self.kernels.scatter(batch.images.features[0], slots=batch.images.slots, out=x)
        return Stream(x)

    def look_up(self, batch: Batch) -> Tensor:
        x = self.kernels.embed(batch, self.table, self.positions, first_token=self.ids.start)
        if self.scale != 1:
            self.kernels.scale(x, self.scale)
        return self.sum_over_ranks(x)


@dataclass
class Head:
    kernels: Kernels
    table: Matrix  # this rank's rows
    vocab_size: int
    is_split: bool
    scale: float
    cap: float | None

    def __call__(self, hidden: Tensor) -> Tensor:
        ours = self.kernels.linear(hidden, self.table)
        if self.scale != 1:
            self.kernels.scale(ours, self.scale)
        if self.cap:
            self.kernels.soft_cap(ours, self.cap)
        return self.kernels.exchange(ours, self.vocab_size, collectives.side_by_side) if self.is_split else ours


def embedding_and_head(
    builder: LayerBuilder,
    vocab_size: int,
    tied: bool,
    *,
    name: str = "embed_tokens",
    positions: Matrix | None = None,
    embedding_scale: float = 1.0,
    logit_scale: float = 1.0,
    logit_cap: float | None = None,
) -> tuple[Embedding, Head]:
    """A tied pair is one matrix. The stored tensors decide whether it is one, whatever the config says."""
    matrices = builder.matrices
    shape = (vocab_size, builder.hidden_size)
    if tied and not matrices.has(name, *shape) and matrices.has(_HEAD, *shape):
        name = _HEAD  # of a tied pair, some tools keep this name
    embed = Embedding(builder, name, shape, scale=embedding_scale, positions=positions)
    table = embed.table
    if name != _HEAD and matrices.has(_HEAD, *shape) and not (tied and matrices.are_equal((name, _HEAD), *shape)):
        if tied and builder.shard.rank == 0:
            log.warning("tie_word_embeddings is true, but the checkpoint has a head of its own, which is used")
        table = matrices.table(_HEAD, *shape, rows=embed.ids)
    is_split = builder.shard.size > 1
    return embed, Head(builder.kernels, table, embed.vocab_size, is_split, scale=logit_scale, cap=logit_cap)


def _is_reordered(table: Matrix) -> bool:
    """An order that only pads the last group does not count."""
    order = table.coding.order if table.coding else None
    return order is not None and order[: table.inputs].tolist() != list(range(table.inputs))
