"""DSpark: DFlash with a Markov head, which adds to each place's logits a bias for the token that was drawn before it.

Its confidence head is not read. The host chooses a draft's length, and would have to wait for the device to hear it.
"""

from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np
import torch
from pydantic import NonNegativeInt
from torch import Tensor

from octavo_worker.checkpoint.stored import Stored
from octavo_worker.kernels.interface import Batch
from octavo_worker.kernels.transfers import upload
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.linear import replicated_linear
from octavo_worker.speculation.dflash import BlockRow, DFlashConfig, DFlashLayers, DFlashSpeculator, block_method
from octavo_worker.speculation.interface import DraftContext


class DSparkConfig(DFlashConfig):
    architecture = "Qwen3DSparkModel"
    method = "dspark"
    architectures_read = (architecture, "DSparkDraftModel", "DSparkSpeculator", "DFlashDraftModel")

    sample_from_anchor: bool = True
    markov_rank: NonNegativeInt
    markov_head_type: Literal["vanilla"] = "vanilla"

    @property
    def spare_tensors(self) -> tuple[str, ...]:
        return (*super().spare_tensors, "confidence_head.")

    def speculator(self, builder: LayerBuilder, layers: DFlashLayers) -> Callable[..., DFlashSpeculator]:
        if not self.markov_rank:
            return super().speculator(builder, layers)
        return partial(DSparkSpeculator, _MarkovHead(builder, self, layers.vocabulary.size), layers)


DSPARK = block_method(DSparkConfig)


class _MarkovHead:
    """Every rank has it whole, so that a draft token costs no exchange."""

    def __init__(self, builder: LayerBuilder, config: DSparkConfig, draft_vocab_size: int) -> None:
        rank = config.markov_rank
        self.kernels = builder.kernels
        self.w1 = builder.matrices.table("markov_head.markov_w1", config.vocab_size, rank, slice(0, config.vocab_size))
        self.w2 = replicated_linear(builder, Stored("markov_head.markov_w2"), outputs=draft_vocab_size, inputs=rank)

    def __call__(self, batch: Batch) -> Tensor:
        return self.w2(self.kernels.embed(batch, self.w1, positions=None))


class DSparkSpeculator(DFlashSpeculator):
    """The large head runs once for all places, and the Markov head and the sampler once for each."""

    def __init__(
        self, markov: _MarkovHead, layers: DFlashLayers, pass_cost: float, longest: int, context: DraftContext
    ) -> None:
        self._markov = markov
        super().__init__(layers, pass_cost, longest, context)

    def _record_heads(self) -> None:
        max_requests = min(len(self._history), len(self._hidden))
        self._unbiased = self._hidden.new_zeros(max_requests, self._layers.vocabulary.size)  # of one depth
        self._head = self._kernels.record(lambda count: (DFlashSpeculator._logits(self, count),), len(self._hidden))
        self._head(1)  # so that its kernels are compiled now
        self._sample = self._kernels.record(self._run_sampler, max_rows=max_requests)

    def _draft(self, lengths: dict[BlockRow, int]) -> None:
        (logits,) = self._head(sum(lengths.values()))
        firsts = dict(zip(lengths, np.cumsum([0, *lengths.values()]), strict=False))
        for depth in range(max(lengths.values())):
            rows = [row for row, length in lengths.items() if length > depth]
            for row in rows:
                row.computed = row.known - 1 + depth
            count = self._stage(dict.fromkeys(rows, 1)).num_tokens
            places = upload(self._history.new_empty(count), [firsts[row] + depth for row in rows])
            torch.index_select(logits, 0, places, out=self._unbiased[:count])
            self._draw(count)

    def _logits(self, count: int) -> Tensor:
        bias = self._markov(self._inputs.tokens(count))
        return self._kernels.exchange(bias, bias.shape[1], self._add_unbiased)

    def _add_unbiased(self, bias: Tensor, out: Tensor) -> None:
        torch.add(bias, self._unbiased[: len(bias)], out=out)
