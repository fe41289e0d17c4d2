"""The two ends of a model: the embedding and the head, split over the ranks by token id."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from octavo_runtime.errors import StartupError
from octavo_worker.checkpoint.matrices import MatrixLoader
from octavo_worker.kernels.interface import Batch, Kernels, Matrix
from octavo_worker.layers.linear import Linears
from octavo_worker.models.base import ModelConfig
from octavo_worker.parallel import collectives
from octavo_worker.parallel.shard import Shard

log = logging.getLogger(__name__)


@dataclass
class Embedding:
    kernels: Kernels
    name: str
    table: Matrix  # this rank's rows
    first_token: int
    scale: float
    sum_over_ranks: Callable[[Tensor], Tensor]
    positions: Matrix | None = None

    def __post_init__(self) -> None:
        if _is_reordered(self.table):
            raise StartupError(f"{self.name} is quantized with act-order, which an embedding cannot be")

    def __call__(self, batch: Batch) -> Tensor:
        x = self.kernels.embed(batch, self.table, self.positions, first_token=self.first_token)
        if self.scale != 1:
            self.kernels.scale(x, self.scale)
        return self.sum_over_ranks(x)


class Vocabulary:
    """`tokens`, `head` and `positions` name stored tables. A tied embedding and head are one matrix."""

    def __init__(
        self,
        config: ModelConfig,
        matrices: MatrixLoader,
        kernels: Kernels,
        linears: Linears,
        shard: Shard,
        *,
        vocab_size: int,
        tokens: str,
        head: str,
        positions: str | None,
        embedding_scale: float,
        logit_scale: float,
        logit_cap: float | None,
    ) -> None:
        self._kernels = kernels
        self._shard = shard
        self._vocab_size = vocab_size
        self._logit_scale = logit_scale
        self._logit_cap = logit_cap
        ids = shard.of_vocabulary(vocab_size)

        shape = (config.vocab_size, config.hidden_size)
        if config.tie_word_embeddings and not matrices.has(tokens, *shape) and matrices.has(head, *shape):
            tokens = head  # of a tied pair, some tools keep this name
        table = matrices.table(tokens, *shape, rows=ids)

        has_own_head = _has_own_head(config, matrices, tokens=tokens, head=head)
        if has_own_head and config.tie_word_embeddings and shard.rank == 0:
            log.warning("tie_word_embeddings is true, but the checkpoint has a head of its own, which is used")
        self._head = matrices.table(head, *shape, rows=ids) if has_own_head else table

        of_positions = None
        if positions and shard.rank == 0:  # the ranks' embeddings are summed, so only one adds these
            length = config.max_position_embeddings
            of_positions = matrices.table(positions, length, config.hidden_size, slice(0, length), may_round=False)
        self._embed = Embedding(
            kernels=kernels,
            name=tokens,
            table=table,
            first_token=ids.start,
            scale=embedding_scale,
            sum_over_ranks=linears.sum_over_ranks,
            positions=of_positions,
        )

    def embed(self, batch: Batch) -> Tensor:
        x = self._embed(batch)
        if batch.images:
            self._kernels.scatter(batch.images.planes[0], slots=batch.images.slots, out=x)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        ours = self._kernels.linear(hidden, self._head)
        if self._logit_scale != 1:
            self._kernels.scale(ours, self._logit_scale)
        if self._logit_cap:
            self._kernels.soft_cap(ours, self._logit_cap)
        if self._shard.size == 1:
            return ours
        return self._kernels.exchange(ours, self._vocab_size, collectives.side_by_side)


def _is_reordered(table: Matrix) -> bool:
    """An order that only pads the last group does not count."""
    order = table.coding.order if table.coding else None
    return order is not None and order[: table.inputs].tolist() != list(range(table.inputs))


def _has_own_head(config: ModelConfig, matrices: MatrixLoader, tokens: str, head: str) -> bool:
    """The stored tensors decide, whatever the config says."""
    shape = (config.vocab_size, config.hidden_size)
    if tokens == head or not matrices.has(head, *shape):
        return False
    return not (config.tie_word_embeddings and matrices.are_equal((tokens, head), *shape))
