import logging
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from octavo_worker.config import ModelConfig, Rope
from octavo_worker.kernels.interface import Activation, Batch, Heads, Kernels, Matrix, NormWeights
from octavo_worker.layers.attention import Attention, rotary_table
from octavo_worker.loader import Checkpoint

log = logging.getLogger(__name__)

Layer = Callable[[Tensor], Tensor]
Embedding = Callable[[Batch], Tensor]
Norm = Callable[[Tensor, Tensor | None], Tensor]  # adds its second argument to its first, in place


class LayerBuilder:
    """Makes layers from a checkpoint's tensors."""

    def __init__(self, config: ModelConfig, checkpoint: Checkpoint, kernels: Kernels, dtype: torch.dtype) -> None:
        self._config, self._checkpoint, self._kernels, self._dtype = config, checkpoint, kernels, dtype

    def vocabulary(self, tokens: str, head: str, positions: str | None = None) -> tuple[Embedding, Layer]:
        """The embedding and the head, which are one matrix if they are tied."""
        config = self._config
        token_table = head_table = self._table(tokens, config.vocab_size)
        if self._has_own_head(tokens, head):
            head_table = self._table(head, config.vocab_size)
        position_table = self._table(positions, config.max_position_embeddings) if positions else None
        embed = partial(self._kernels.embed, tokens=token_table, positions=position_table)
        return embed, partial(self._kernels.linear, weight=head_table)

    def linear(self, outputs: Mapping[str, int], inputs: int, bias: bool, transposed: bool = False) -> Layer:
        """One product for all the named layers, with their outputs side by side."""
        read = self._checkpoint.read
        weights = [
            read(f"{name}.weight", inputs, size).T if transposed else read(f"{name}.weight", size, inputs)
            for name, size in outputs.items()
        ]
        biases = torch.cat([read(f"{name}.bias", size) for name, size in outputs.items()]) if bias else None
        return partial(self._kernels.linear, weight=self._pack(torch.cat(weights), biases))

    def norm(self, name: str, epsilon: float, centred: bool = False) -> Norm:
        def vector(suffix: str) -> Tensor:
            return self._kernels.place(self._checkpoint.read(f"{name}.{suffix}", self._config.hidden_size))

        weights = NormWeights(vector("weight"), vector("bias") if centred else None, epsilon)
        return partial(self._kernels.norm, weights=weights)

    def activation(self, activation: Activation, gated: bool) -> Layer:
        return partial(self._kernels.activate, activation=activation, gated=gated)

    def rotary(self, rope: Rope) -> Tensor:
        return self._kernels.place(rotary_table(rope, self._config.head_size, self._config.max_position_embeddings))

    def attention(self, rotary: Tensor | None = None) -> Attention:
        heads = Heads(self._config.num_attention_heads, self._config.kv_heads, self._config.head_size)
        return Attention(self._kernels, heads, rotary)

    def _has_own_head(self, tokens: str, head: str) -> bool:
        """The stored tensors decide, whatever the config says."""
        shape, read = (self._config.vocab_size, self._config.hidden_size), self._checkpoint.read
        tied, stored = self._config.tie_word_embeddings, f"{head}.weight" in self._checkpoint
        own = stored and not (tied and torch.equal(read(f"{head}.weight", *shape), read(f"{tokens}.weight", *shape)))
        if own == tied:
            log.warning("tie_word_embeddings is %s, but the checkpoint has %s head", tied, "its own" if own else "no")
        return own

    def _table(self, name: str, rows: int) -> Matrix:
        return self._pack(self._checkpoint.read(f"{name}.weight", rows, self._config.hidden_size), None)

    def _pack(self, weight: Tensor, bias: Tensor | None) -> Matrix:
        return self._kernels.pack(weight.to(self._dtype) if weight.itemsize > self._dtype.itemsize else weight, bias)
