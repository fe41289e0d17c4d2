"""What a trained drafter takes from its target: inner layers' states, and the vocabulary."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from octavo_runtime.errors import StartupError
from octavo_worker.checkpoint.loader import Checkpoint
from octavo_worker.kernels.interface import Batch
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.decoder import Stream
from octavo_worker.layers.vocabulary import Embedding, Head
from octavo_worker.speculation.interface import Target
from octavo_worker.step.runner import StepContext

# For a token outside a draft vocabulary. It is finite, since a request may allow only such tokens, and fits float16.
_UNKNOWN_LOGIT = -3e4


class Taps:
    """Keeps the residual stream of a step's tokens, after so many of the target's layers as each id says.

    A speculator makes it when it starts, which is before the target's forward pass is recorded.
    """

    def __init__(self, step: StepContext, layer_ids: Sequence[int]) -> None:
        if len(step.model.blocks) != step.config.num_hidden_layers:
            raise StartupError(f"no drafter can read the several residual streams of a {step.config.architecture}")
        max_tokens = step.inputs.max_tokens
        buffers = {layer_id: step.new_hidden(max_tokens) for layer_id in layer_ids}
        self._kernels = step.kernels
        self._slots = torch.arange(max_tokens, dtype=torch.int32, device=step.kernels.device)
        self._buffers = [buffers[layer_id] for layer_id in layer_ids]
        step.model.taps = {layer_id: partial(self._keep, buffer) for layer_id, buffer in buffers.items()}

    def __call__(self, count: int) -> list[Tensor]:
        """Of the last step's first `count` tokens, in the ids' order. They never move, so a recording can read them."""
        return [buffer[:count] for buffer in self._buffers]

    def _keep(self, buffer: Tensor, residual: Tensor) -> None:
        self._kernels.scatter(residual, self._slots[: len(residual)], out=buffer)


def _may_borrow(builder: LayerBuilder, target: Target, name: str) -> bool:
    has_its_own = isinstance(builder.weights, Checkpoint) and builder.weights.has_layer(name)
    return not has_its_own and builder.hidden_size == target.config.hidden_size


def draft_embedding(builder: LayerBuilder, target: Target) -> Callable[[Batch], Stream]:
    """The drafter's own, if its checkpoint has one. It was trained on the bare table, without a scale like Gemma's."""
    if not _may_borrow(builder, target, "embed_tokens"):
        return Embedding(builder, "embed_tokens", (target.config.vocab_size, builder.hidden_size))
    embed = copy(getattr(target.model.embed, "main", target.model.embed))  # Gemma 4 has more for each layer
    if isinstance(embed, Embedding):
        embed.scale = 1.0
    return embed


class DraftVocabulary:
    """The tokens that a drafter can propose, which may be only the commonest of the target's."""

    def __init__(self, builder: LayerBuilder, target: Target, size: int | None) -> None:
        self._kernels = builder.kernels
        self._full_size = target.config.vocab_size
        self.size = size or self._full_size
        self.target_ids = self._read_ids(builder) if self.size != self._full_size else None
        self.head = target.model.head  # which gives a logit for each of these tokens
        if self.target_ids is not None or not _may_borrow(builder, target, "lm_head"):
            ours = builder.shard.of_vocabulary(self.size)
            table = builder.matrices.table("lm_head", self.size, builder.hidden_size, rows=ours)
            self.head = Head(self._kernels, table, self.size, is_split=builder.shard.size > 1, scale=1.0, cap=None)
        elif isinstance(self.head, Head):
            self.head = replace(self.head, scale=1.0, cap=None)  # as in the drafter's training

    def widen(self, logits: Tensor) -> Tensor:
        """To the target's vocabulary, so that the sampler's noise and a request's token ids mean the same for both."""
        return logits if self.target_ids is None else self._kernels.exchange(logits, self._full_size, self._spread)

    def _spread(self, logits: Tensor, out: Tensor) -> None:
        assert self.target_ids is not None
        out.fill_(_UNKNOWN_LOGIT).index_copy_(1, self.target_ids, logits)

    def _read_ids(self, builder: LayerBuilder) -> Tensor:
        ids = torch.arange(self.size)
        if isinstance(builder.weights, Checkpoint):
            ids += builder.weights.read("d2t", self.size, dtypes=[torch.int64, torch.int32])  # which holds offsets
        if ids.min() < 0 or ids.max() >= self._full_size:
            raise StartupError(f"the drafter's d2t names tokens outside the model's vocabulary of {self._full_size}")
        return ids.to(self._kernels.device)
