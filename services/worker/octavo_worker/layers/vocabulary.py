"""The two ends of a model: the embedding and the head, split over the ranks by token id."""

import logging

from torch import Tensor

from octavo_runtime.errors import StartupError
from octavo_worker.checkpoint.matrices import MatrixLoader
from octavo_worker.kernels.interface import Batch, Kernels, Matrix
from octavo_worker.layers.linear import Linears
from octavo_worker.models.base import ModelConfig
from octavo_worker.parallel import collectives
from octavo_worker.parallel.shard import Shard

log = logging.getLogger(__name__)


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
        tokens: str,
        head: str,
        positions: str | None,
        embedding_scale: float,
        logit_scale: float,
    ) -> None:
        self._kernels = kernels
        self._linears = linears
        self._shard = shard
        self._vocab_size = config.vocab_size
        self._embedding_scale = embedding_scale
        self._logit_scale = logit_scale
        self._ids = shard.of_vocabulary(config.vocab_size)

        shape = (config.vocab_size, config.hidden_size)
        if config.tie_word_embeddings and not matrices.has(tokens, *shape) and matrices.has(head, *shape):
            tokens = head  # of a tied pair, some tools keep this name
        self._tokens = matrices.table(tokens, *shape, rows=self._ids)
        if _is_reordered(self._tokens):
            raise StartupError(f"{tokens} is quantized with act-order, which an embedding cannot be")

        has_own_head = _has_own_head(config, matrices, tokens=tokens, head=head)
        if has_own_head == config.tie_word_embeddings and shard.rank == 0:
            found = "its own" if has_own_head else "no"
            log.warning("tie_word_embeddings is %s, but the checkpoint has %s head", config.tie_word_embeddings, found)
        self._head = matrices.table(head, *shape, rows=self._ids) if has_own_head else self._tokens

        self._positions = None
        if positions and shard.rank == 0:  # the ranks' embeddings are summed, so only one adds these
            length = config.max_position_embeddings
            self._positions = matrices.table(positions, length, config.hidden_size, slice(0, length), may_round=False)

    def embed(self, batch: Batch) -> Tensor:
        x = self._kernels.embed(batch, self._tokens, self._positions, first_token=self._ids.start)
        return self._linears.sum_over_ranks(self._scaled(x, self._embedding_scale))

    def logits(self, hidden: Tensor) -> Tensor:
        ours = self._scaled(self._kernels.linear(hidden, self._head), self._logit_scale)
        if self._shard.size == 1:
            return ours
        return self._kernels.exchange(ours, self._vocab_size, collectives.side_by_side)

    def _scaled(self, x: Tensor, factor: float) -> Tensor:
        if factor != 1:
            self._kernels.scale(x, factor)
        return x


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
