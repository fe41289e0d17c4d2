import torch
from torch import Tensor

from octavo_proto.steps import Capacity, NewRequest, Sampling, Step, StepResult
from octavo_worker.kernels.interface import Batch, Kernels
from octavo_worker.models.decoder import Decoder
from octavo_worker.rows import RequestRows
from octavo_worker.sampler import Sampler

# The input buffer's lines: three with an entry for each token, and two with one for each request that samples.
_ROWS, _POSITIONS, _SLOTS, _SAMPLED_ROWS, _SAMPLED_POSITIONS = range(5)


class ModelRunner:
    """Runs steps: all scheduled tokens as one flat batch, then logits and sampling for the rows that need them."""

    def __init__(self, model: Decoder, kernels: Kernels, capacity: Capacity, hidden_size: int) -> None:
        self._model, self._kernels = model, kernels
        self._rows = RequestRows(capacity)
        self._sampler = Sampler(kernels, capacity.max_num_seqs)
        max_sampled = min(capacity.max_num_seqs, capacity.max_num_batched_tokens)
        self._inputs = torch.zeros(5, capacity.max_num_batched_tokens, dtype=torch.int32)
        self._staged = self._inputs.numpy()
        self._last_hidden = torch.empty(max_sampled, hidden_size)
        self._forward = kernels.record(self._run_model, capacity.max_num_batched_tokens)
        self._sample = kernels.record(self._run_head, max_sampled)

    def warm_up(self) -> None:
        """Run every kernel once, so that none is compiled while a request waits."""
        self.execute(Step(new=[NewRequest(0, [0], 1, 0, [0], Sampling(logprobs=1))], counts={0: 1}))
        self.reset()

    def reset(self) -> None:
        for request_id in list(self._rows.by_id):
            self._rows.release(request_id)

    def execute(self, step: Step) -> StepResult:
        for request_id in step.released:
            self._rows.release(request_id)
        for request in step.new:
            self._sampler.add(self._rows.add(request).index, request)
        for request_id, blocks in step.new_blocks.items():
            self._rows.extend(request_id, blocks)
        num_tokens, ids = self._stage(step.counts)
        self._forward(num_tokens)
        if not ids:
            return StepResult()
        logits, tokens = self._sample(len(ids))
        logprobs = self._sampler.logprobs(logits, tokens, [self._rows.by_id[i].logprobs for i in ids])
        return StepResult(ids, tokens[: len(ids)].tolist(), logprobs)

    def _stage(self, counts: dict[int, int]) -> tuple[int, list[int]]:
        """Fill the input buffer and advance the rows. Returns the number of tokens, and the requests that sample."""
        lines: list[list[int]] = [[] for _ in self._staged]
        ids: list[int] = []
        for request_id, count in counts.items():
            row = self._rows.by_id[request_id]
            lines[_ROWS] += [row.index] * count
            lines[_POSITIONS] += range(row.computed, row.computed + count)
            lines[_SLOTS] += [-1] * count
            row.computed += count
            if row.computed == row.length:
                lines[_SLOTS][-1] = len(ids)
                lines[_SAMPLED_ROWS].append(row.index)
                lines[_SAMPLED_POSITIONS].append(row.length - 1)
                ids.append(request_id)
                row.length += 1
        for target, line in zip(self._staged, lines, strict=True):
            target[: len(line)] = line
        return len(lines[_ROWS]), ids

    def _batch(self, rows: int, positions: int, count: int) -> Batch:
        return Batch(self._inputs[rows, :count], self._inputs[positions, :count], self._rows.history, self._rows.pages)

    def _run_model(self, count: int) -> None:
        hidden = self._model(self._batch(_ROWS, _POSITIONS, count))
        self._kernels.scatter(hidden, self._inputs[_SLOTS, :count], self._last_hidden)

    def _run_head(self, count: int) -> tuple[Tensor, Tensor]:
        logits = self._model.head(self._last_hidden[:count])
        return logits, self._sampler.sample(logits, self._batch(_SAMPLED_ROWS, _SAMPLED_POSITIONS, count))
