"""Running a model that embeds or scores texts. It samples nothing, so no step waits for another."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from octavo_proto.steps import Capacity, NewRequest, Sampling, Step
from octavo_runtime.pooling import Pooling
from octavo_worker.kernels.interface import Kernels, Results
from octavo_worker.kernels.transfers import Download, Event, upload
from octavo_worker.layers.decoder import Model
from octavo_worker.offload.copier import Copier
from octavo_worker.step.inputs import StepInputs
from octavo_worker.step.resources import Resources
from octavo_worker.step.results import PendingResult
from octavo_worker.step.rows import RequestRows
from octavo_worker.step.states import StateInputs


class PoolingRunner:
    """It stands where a ModelRunner does."""

    def __init__(
        self, model: Model, kernels: Kernels, capacity: Capacity, pooling: Pooling, hidden_size: int, vocab_size: int
    ) -> None:
        self.copier: Copier | None = None  # given once the pool is final
        self._model = model
        self._kernels = kernels
        self._pooling = pooling
        self._max_tokens = capacity.max_num_batched_tokens
        self._rows = RequestRows(capacity, kernels.device)
        self.resources = Resources()
        self._states = StateInputs(self._rows, capacity, kernels.device) if capacity.state_blocks else None
        self._inputs = StepInputs(
            tables=self._rows.tables,
            max_tokens=self._max_tokens,
            tile_sizes=model.tile_sizes,
            states=self._states.runs if self._states else None,
            device=kernels.device,
        )
        self._lookaheads = torch.zeros(self._max_tokens, dtype=torch.int32, device=kernels.device)
        self._token_types = torch.empty_like(self._rows.history)
        self._forward = kernels.record(self._run_model, max_rows=self._max_tokens)
        if pooling.scores:
            self._pooled = torch.zeros(capacity.max_num_seqs, hidden_size, dtype=kernels.dtype, device=kernels.device)
            self._score = kernels.record(lambda count: (model.head(self._pooled[:count]),), max_rows=len(self._pooled))

    def warm_up(self, largest: bool = False) -> None:
        if largest:
            self._forward(self._max_tokens)  # all padding
        request = NewRequest(
            id=0, tokens=[0], prompt_length=1, computed=0, blocks=[[0]] * self._rows._num_groups, sampling=Sampling()
        )
        self.launch(Step(new=[request], counts={0: 1})).wait()
        self.reset()

    def progress(self) -> int | None:
        return self._kernels.progress()

    def reset(self) -> None:
        self._rows.clear()
        if self.copier:
            self.copier.reset()

    def launch(self, step: Step) -> PendingResult:
        for row, request in self._rows.update(step):
            upload(self._token_types[row.index, : row.length], request.token_types or [0] * row.length)
        work = [(self._rows.by_id[request_id], count) for request_id, count in step.counts.items()]
        if self._states:
            self._states.stage(work, step)
        pending = PendingResult(copied=self.copier.run(step) if self.copier else {})
        num_tokens, pending.pooled = self._inputs.stage(work)
        if num_tokens:
            upload(self._lookaheads[:num_tokens], np.concatenate([np.arange(count)[::-1] for _, count in work]))
            (hidden,) = self._forward(num_tokens)
            chunks = hidden[:num_tokens].split([count for _, count in work])
            ended = [chunk for chunk, (row, _) in zip(chunks, work, strict=True) if row.computed == row.prompt_length]
            pending.vectors = Download([self._vectors(ended)]) if ended else None
        pending.end = Event(self._kernels.device)
        return pending

    def _vectors(self, chunks: list[Tensor]) -> Tensor:
        """Each prompt is reduced alone, so that its sums do not depend on the others."""
        vectors = torch.stack([self._pool(chunk) for chunk in chunks])
        if not self._pooling.scores:
            return vectors
        self._pooled[: len(vectors)] = vectors
        (scores,) = self._score(len(vectors))
        return scores[: len(vectors)].to(torch.float32, copy=True)

    def _pool(self, hidden: Tensor) -> Tensor:
        """Unless the last token is taken, `hidden` is of the whole prompt."""
        if self._pooling.mode == "mean":
            vector = hidden.mean(dim=0, dtype=torch.float32)
        else:
            vector = hidden[0 if self._pooling.mode == "first" else -1].float()
        return torch.nn.functional.normalize(vector, dim=0) if self._pooling.normalizes else vector

    def _run_model(self, count: int) -> Results:
        batch = replace(self._inputs.tokens(count), lookaheads=self._lookaheads[:count], token_types=self._token_types)
        return (self._model(batch),)
