import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from octavo_worker.config import ModelConfig, Rope
from octavo_worker.kernels.interface import Activation, Batch, Heads, Kernels, Matrix, NormWeights
from octavo_worker.layers.attention import Attention, rotary_table
from octavo_worker.loader import Weights
from octavo_worker.parallel import collectives
from octavo_worker.parallel.shard import Shard

log = logging.getLogger(__name__)

Layer = Callable[[Tensor], Tensor]
Embedding = Callable[[Batch], Tensor]
Norm = Callable[[Tensor, Tensor | None], Tensor]  # adds its second argument to its first, in place


@dataclass(frozen=True)
class Stored:
    """How a linear layer lies in the checkpoint."""

    name: str
    bias: bool = False
    transposed: bool = False


class LayerBuilder:
    """Makes this rank's share of each layer, reading only that share.

    Layers that widen (qkv, mlp_in) are split by output. The layers after them (attention_out, mlp_out) are split by
    input, and the ranks add up their results.
    """

    def __init__(
        self, config: ModelConfig, weights: Weights, kernels: Kernels, dtype: torch.dtype, shard: Shard, in_order: bool
    ) -> None:
        self._config, self._weights, self._kernels, self._dtype, self._shard = config, weights, kernels, dtype, shard
        self._sum = partial(collectives.sum_in_rank_order, kernels) if in_order else collectives.sum_in_any_order

    def vocabulary(self, tokens: str, head: str, positions: str | None = None) -> tuple[Embedding, Layer]:
        """The embedding and the head, which are one matrix if they are tied."""
        config, kernels = self._config, self._kernels
        ours = self._shard.of_vocabulary(config.vocab_size)
        token_table = head_table = self._table(tokens, config.vocab_size, ours)
        if self._has_own_head(tokens, head):
            head_table = self._table(head, config.vocab_size, ours)
        position_table = None
        if positions and self._shard.rank == 0:
            length = config.max_position_embeddings
            position_table = self._table(positions, length, slice(0, length))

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

    def rotary(self, rope: Rope) -> Tensor:
        return self._kernels.place(rotary_table(rope, self._config.head_size, self._config.max_position_embeddings))

    def attention(self, rotary: Tensor | None = None) -> Attention:
        config, ranks = self._config, self._shard.size
        heads = Heads(config.num_attention_heads // ranks, max(config.kv_heads // ranks, 1), config.head_size)
        return Attention(self._kernels, heads, rotary)

    def _widening(self, stored: Sequence[Stored], counts: Sequence[int], unit: int) -> Layer:
        widths = [count * unit for count in counts]

        def our_rows(read: Callable[[Stored, int], Tensor]) -> Tensor:
            parts = read(stored[0], sum(widths)).split(widths) if len(stored) == 1 else map(read, stored, widths)
            return torch.cat([part[self._shard.of(count, unit)] for part, count in zip(parts, counts, strict=True)])

        weight = our_rows(partial(self._matrix, inputs=self._config.hidden_size))
        return partial(
            self._kernels.linear, weight=self._pack(weight, our_rows(self._bias) if stored[0].bias else None)
        )

    def _narrowing(self, stored: Stored, count: int, unit: int) -> Layer:
        hidden = self._config.hidden_size
        weight = self._matrix(stored, hidden, count * unit)[:, self._shard.of(count, unit)]
        matrix = self._pack(weight, self._bias(stored, hidden) if stored.bias and self._shard.rank == 0 else None)
        return lambda x: self._summed(self._kernels.linear(x, matrix))

    def _summed(self, x: Tensor) -> Tensor:
        return x if self._shard.size == 1 else self._kernels.exchange(x, x.shape[1], self._sum)

    def _matrix(self, stored: Stored, outputs: int, inputs: int) -> Tensor:
        name, read = f"{stored.name}.weight", self._weights.read
        return read(name, inputs, outputs).T if stored.transposed else read(name, outputs, inputs)

    def _bias(self, stored: Stored, outputs: int) -> Tensor:
        return self._weights.read(f"{stored.name}.bias", outputs)

    def _table(self, name: str, length: int, ours: slice) -> Matrix:
        rows = self._matrix(Stored(name), length, self._config.hidden_size)[ours]
        missing = ours.stop - ours.start - len(rows)
        return self._pack(torch.nn.functional.pad(rows, (0, 0, 0, missing)) if missing else rows, None)

    def _has_own_head(self, tokens: str, head: str) -> bool:
        """The stored tensors decide, whatever the config says."""
        config = self._config
        tables = (self._matrix(Stored(name), config.vocab_size, config.hidden_size) for name in (tokens, head))
        tied = config.tie_word_embeddings
        own = f"{head}.weight" in self._weights and not (tied and torch.equal(*tables))
        if own == tied and self._shard.rank == 0:
            log.warning("tie_word_embeddings is %s, but the checkpoint has %s head", tied, "its own" if own else "no")
        return own

    def _pack(self, weight: Tensor, bias: Tensor | None) -> Matrix:
        return self._kernels.pack(weight.to(self._dtype) if weight.itemsize > self._dtype.itemsize else weight, bias)
