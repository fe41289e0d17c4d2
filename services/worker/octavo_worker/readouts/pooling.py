"""The readout of a model that embeds or scores texts: a vector for each prompt, and no token."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from octavo_proto.steps import NewRequest, Step, StepResult
from octavo_runtime.pooling import Pooling
from octavo_worker.kernels.interface import Batch
from octavo_worker.kernels.transfers import Download, upload
from octavo_worker.step.parts import PendingResult, Readout, fail_as_not_finite
from octavo_worker.step.rows import Row, StepPlan
from octavo_worker.step.runner import StepContext


class PoolingReadout(Readout):
    def __init__(self, context: StepContext, pooling: Pooling) -> None:
        self._pooling = pooling
        self._lookaheads = torch.zeros(context.inputs.max_tokens, dtype=torch.int32, device=context.kernels.device)
        self._token_types = torch.empty_like(context.rows.history)
        if pooling.scores:
            self._pooled = pooled = context.new_hidden(context.capacity.max_num_seqs)
            self._score = context.kernels.record(lambda count: (context.model.head(pooled[:count]),), len(pooled))

    def add(self, row: Row, request: NewRequest) -> None:
        upload(self._token_types[row.index, : row.length], request.token_types or [0] * row.length)

    def stage(self, step: Step, plan: StepPlan[Row]) -> None:
        if plan.num_tokens:
            to_the_end = np.concatenate([np.arange(count)[::-1] for count in plan.counts])
            upload(self._lookaheads[: plan.num_tokens], to_the_end)

    def extend(self, batch: Batch) -> Batch:
        return replace(batch, lookaheads=self._lookaheads[: len(batch.rows)], token_types=self._token_types)

    def read(self, plan: StepPlan[Row], hidden: Tensor, pending: PendingResult) -> None:
        if not plan.sampled:
            return
        chunks = dict(zip(plan.rows, hidden[: plan.num_tokens].split(plan.counts), strict=True))
        vectors = torch.stack([self._pool(chunks[row]) for row in plan.sampled])
        if self._pooling.scores:
            self._pooled[: len(vectors)] = vectors
            (scores,) = self._score(len(vectors))
            vectors = scores[: len(vectors)].to(torch.float32, copy=True)
        pending.readers.append(partial(_read_vectors, Download([vectors]), plan.sampled))

    def _pool(self, hidden: Tensor) -> Tensor:
        """One prompt alone, so that its sums do not depend on the others. It is whole, unless its last token counts."""
        if self._pooling.mode == "mean":
            vector = hidden.mean(dim=0, dtype=torch.float32)
        else:
            vector = hidden[0 if self._pooling.mode == "first" else -1].float()
        return torch.nn.functional.normalize(vector, dim=0) if self._pooling.normalizes else vector


def _read_vectors(download: Download, rows: list[Row], result: StepResult) -> None:
    (vectors,) = download.wait()
    are_finite = vectors.isfinite().all(dim=1).tolist()
    for row, vector, is_finite in zip(rows, vectors.numpy(), are_finite, strict=True):
        if is_finite:
            result.vectors[row.request_id] = vector.tobytes()
        else:
            fail_as_not_finite(result, row.request_id, "a vector that is")
