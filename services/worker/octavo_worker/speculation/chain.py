"""Drafting a token a pass, from the target's hidden state of one token and the embedding of the next.

After a step, only the drafter's cache is written, since that needs every token's state. The rest runs for the requests
that draft. The cache is in the target's KV pool, so it shares cached prefixes, whose last position may have been
computed with another next token: that can only cost a draft.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from octavo_proto.steps import NewRequest
from octavo_worker.kernels.interface import Batch, Results
from octavo_worker.kernels.transfers import upload
from octavo_worker.readouts.tokens import most_samples
from octavo_worker.speculation.borrowed import Taps
from octavo_worker.speculation.interface import DraftContext, Opening
from octavo_worker.speculation.on_device import Acceptance, DeviceRow, DeviceSpeculator
from octavo_worker.step.inputs import StepInputs


class ChainModel(Protocol):
    """`following` has the token after each of `batch`'s."""

    hidden_size: int  # of the state that goes from pass to pass
    tile_sizes: set[int]

    def observe(self, batch: Batch, following: Batch, states: list[Tensor]) -> Tensor:
        """Write its cache from the target's states, and give the `hidden` from which a draft would begin."""

    def __call__(self, batch: Batch, following: Batch, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The logits of the token after `following`, and the next pass's `hidden`. It may overwrite this one."""


class ChainSpeculator(DeviceSpeculator[DeviceRow]):
    def __init__(
        self, model: ChainModel, context: DraftContext, pass_cost: float, layer_ids: Sequence[int] = ()
    ) -> None:
        """With no `layer_ids`, the model reads the target's final hidden state."""
        step = context.step
        max_tokens = step.inputs.max_tokens
        max_rows = min(len(step.rows.history), max_tokens)
        super().__init__(context, StepInputs(step.rows.history, step.rows.pages, max_rows, model.tile_sizes), pass_cost)
        self._model = model
        self._step_inputs = step.inputs
        self._taps = Taps(step, layer_ids) if layer_ids else None
        self._final = step.new_hidden(0 if layer_ids else max_tokens)
        self._sampled = self._final.new_zeros(most_samples(step.capacity), model.hidden_size)  # `hidden`, by sample
        self._last_samples: dict[DeviceRow, int] = {}  # of the last step
        self._hidden = self._final.new_zeros(max_rows, model.hidden_size)  # of the requests that draft
        self._observe = self._kernels.record(self._run_observe, max_rows=max_tokens)
        self._draft = self._kernels.record(self._run_pass, max_rows=max_rows)

    def begin(self, row_index: int, request: NewRequest) -> DeviceRow:
        return DeviceRow(index=row_index, acceptance=Acceptance(self._acceptance))

    def observe(self, hidden: Tensor, sampled: Sequence[DeviceRow]) -> None:
        if not self._taps:
            self._final[: len(hidden)].copy_(hidden)
        self._observe(len(hidden))
        self._last_samples = {row: index for index, row in enumerate(sampled)}

    def chances(self, row: DeviceRow, opening: Opening) -> list[float]:
        return super().chances(row, opening) if row in self._last_samples else []

    def propose(self, openings: dict[DeviceRow, Opening]) -> list[int]:
        lengths = {}
        for row, opening in openings.items():
            row.known, lengths[row] = opening
        # Longest first, so that those who go on keep their places in the buffers.
        rows = sorted(lengths, key=lengths.__getitem__, reverse=True)
        self._gather_hidden(rows)
        for depth in range(lengths[rows[0]]):
            rows = [row for row in rows if lengths[row] > depth]
            self._stage_pass(rows, depth)
            self._draft(len(rows))
        self._last_samples = {}
        return self._share(lengths)

    def _gather_hidden(self, rows: list[DeviceRow]) -> None:
        """Each one's at its last accepted token."""
        places = np.array([(row.index, self._last_samples[row]) for row in rows])
        indices, lasts = upload(torch.empty(places.shape, dtype=torch.int64, device=self._kernels.device), places).T
        self._hidden[: len(places)] = self._sampled.index_select(0, lasts - self._verifier.num_rejected[indices])

    def _stage_pass(self, rows: list[DeviceRow], depth: int) -> None:
        for row in rows:
            row.computed = row.known - 2 + depth
            row.length = row.computed + 1
        self._stage(dict.fromkeys(rows, 1))

    def _batch(self, count: int) -> Batch:
        """Where a pass attends from."""
        return self._inputs.tokens(count)

    def _run_observe(self, count: int) -> Results:
        inputs = self._step_inputs
        states = self._taps(count) if self._taps else [self._final[:count]]
        hidden = self._model.observe(inputs.tokens(count), inputs.next_tokens(count), states)
        self._kernels.scatter(hidden, inputs.sample_indices(count), out=self._sampled)
        return ()

    def _run_pass(self, count: int) -> Results:
        following = self._inputs.next_tokens(count)
        logits, hidden = self._model(self._batch(count), following, self._hidden[:count])
        self._kernels.scatter(hidden, self._inputs.sample_indices(count), out=self._hidden)
        return (self._sampler.sample_draft(logits, following),)
