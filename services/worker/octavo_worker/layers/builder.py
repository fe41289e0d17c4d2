import logging
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from octavo_runtime.errors import StartupError
from octavo_worker.checkpoint.loader import Weights
from octavo_worker.checkpoint.matrices import MatrixLoader, Part, Stored
from octavo_worker.kernels.interface import Activation, Batch, HeadNorms, Heads, Kernels, NormWeights
from octavo_worker.layers.attention import Attention
from octavo_worker.layers.rotary import rotary_table
from octavo_worker.models.base import ModelConfig
from octavo_worker.models.rope import Rope
from octavo_worker.parallel import collectives
from octavo_worker.parallel.shard import Shard

log = logging.getLogger(__name__)

Layer = Callable[[Tensor], Tensor]
Embedding = Callable[[Batch], Tensor]
Norm = Callable[[Tensor, Tensor | None], Tensor]  # adds its second argument to its first, in place


class LayerBuilder:
    """Makes this rank's share of each layer.

    Layers that widen (qkv, mlp_in) are split by output. The layers after them (attention_out, mlp_out) are split by
    input, and the ranks add up their results.
    """

    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        matrices: MatrixLoader,
        kernels: Kernels,
        shard: Shard,
        in_order: bool,
        max_length: int,
    ) -> None:
        self._config, self._weights, self._matrices, self._kernels = config, weights, matrices, kernels
        self._shard, self._max_length = shard, max_length
        self._sum = partial(collectives.sum_in_rank_order, kernels) if in_order else collectives.sum_in_any_order

    def vocabulary(self, tokens: str, head: str, positions: str | None = None) -> tuple[Embedding, Layer]:
        """The embedding and the head, which are one matrix if they are tied."""
        config, kernels, matrices = self._config, self._kernels, self._matrices
        shape, ours = (config.vocab_size, config.hidden_size), self._shard.of_vocabulary(config.vocab_size)
        if config.tie_word_embeddings and not matrices.has(tokens, *shape) and matrices.has(head, *shape):
            tokens = head  # of a tied pair, some tools keep this name
        token_table = head_table = matrices.table(tokens, *shape, ours)
        order = token_table.coding.order if token_table.coding else None
        if order is not None and order[: config.hidden_size].tolist() != list(range(config.hidden_size)):
            raise StartupError(f"{tokens} is quantized with act-order, which an embedding cannot be")
        if self._has_own_head(tokens, head):
            head_table = matrices.table(head, *shape, ours)
        position_table = None
        if positions and self._shard.rank == 0:
            length = config.max_position_embeddings
            position_table = matrices.table(positions, length, config.hidden_size, slice(0, length), may_round=False)

        def embed(batch: Batch) -> Tensor:
            return self._summed(kernels.embed(batch, token_table, position_table, ours.start))

        def logits(hidden: Tensor) -> Tensor:
            part = kernels.linear(hidden, head_table)
            return (
                part if self._shard.size == 1 else kernels.exchange(part, config.vocab_size, collectives.side_by_side)
            )

        return embed, logits

    def qkv(self, *stored: Stored) -> Layer:
        """From three layers, or from one that holds queries, keys and values side by side."""
        config = self._config
        counts = [config.num_attention_heads, config.kv_heads, config.kv_heads]
        return self._widening(stored, counts, config.head_size)

    def attention_out(self, stored: Stored) -> Layer:
        return self._narrowing(stored, self._config.num_attention_heads, self._config.head_size)

    def mlp_in(self, width: int, *stored: Stored) -> Layer:
        """One product for all of `stored`, with their outputs side by side."""
        return self._widening(stored, [width] * len(stored), unit=1)

    def mlp_out(self, width: int, stored: Stored) -> Layer:
        return self._narrowing(stored, width, unit=1)

    def norm(self, name: str, epsilon: float, centred: bool = False) -> Norm:
        def vector(suffix: str) -> Tensor:
            return self._kernels.place(self._weights.read(f"{name}.{suffix}", self._config.hidden_size))

        weights = NormWeights(vector("weight"), vector("bias") if centred else None, epsilon)
        return partial(self._kernels.norm, weights=weights)

    def activation(self, activation: Activation, gated: bool) -> Layer:
        return partial(self._kernels.activate, activation=activation, gated=gated)

    def head_norms(self, queries: str, keys: str, epsilon: float) -> HeadNorms:
        scales = [self._weights.read(f"{name}.weight", self._config.head_size) for name in (queries, keys)]
        return HeadNorms(self._kernels.place(torch.stack(scales)), epsilon)

    def rotary(self, rope: Rope) -> Tensor:
        return self._kernels.place(rotary_table(rope, self._config.head_size, self._max_length))

    def attention(self, rotary: Tensor | None = None, window: int = 0, norms: HeadNorms | None = None) -> Attention:
        config, ranks = self._config, self._shard.size
        window = window if window < self._max_length else 0
        heads = Heads(config.num_attention_heads // ranks, max(config.kv_heads // ranks, 1), config.head_size, window)
        return Attention(self._kernels, heads, rotary, norms)

    def _widening(self, stored: Sequence[Stored], counts: Sequence[int], unit: int) -> Layer:
        widths, shares = [count * unit for count in counts], [self._shard.of(count, unit) for count in counts]
        if len(stored) == 1:
            starts = zip(accumulate(widths, initial=0), shares, strict=False)
            parts = [Part(stored[0], sum(widths), slice(at + ours.start, at + ours.stop)) for at, ours in starts]
        else:
            parts = list(map(Part, stored, widths, shares))
        hidden, kernels = self._config.hidden_size, self._kernels
        matrices = self._matrices.linear(parts, hidden, slice(0, hidden), stored[0].bias)
        if len(matrices) == 1:
            return partial(kernels.linear, weight=matrices[0])
        return lambda x: kernels.concatenate([kernels.linear(x, matrix) for matrix in matrices])

    def _narrowing(self, stored: Stored, count: int, unit: int) -> Layer:
        part = Part(stored, self._config.hidden_size, slice(0, self._config.hidden_size))
        with_bias = stored.bias and self._shard.rank == 0
        (matrix,) = self._matrices.linear([part], count * unit, self._shard.of(count, unit), with_bias)
        return lambda x: self._summed(self._kernels.linear(x, matrix))

    def _summed(self, x: Tensor) -> Tensor:
        return x if self._shard.size == 1 else self._kernels.exchange(x, x.shape[1], self._sum)

    def _has_own_head(self, tokens: str, head: str) -> bool:
        """The stored tensors decide, whatever the config says."""
        tied, shape = self._config.tie_word_embeddings, (self._config.vocab_size, self._config.hidden_size)
        own = tokens != head and self._matrices.has(head, *shape)
        own = own and not (tied and self._matrices.are_equal((tokens, head), *shape))
        if own == tied and self._shard.rank == 0:
            log.warning("tie_word_embeddings is %s, but the checkpoint has %s head", tied, "its own" if own else "no")
        return own
