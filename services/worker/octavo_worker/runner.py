from dataclasses import dataclass, field

import torch

from octavo_proto.steps import Capacity, NewRequest, Sampling, Step, StepResult
from octavo_worker.inputs import StepInputs
from octavo_worker.kernels.interface import Kernels, Results
from octavo_worker.models.decoder import Decoder
from octavo_worker.rows import RequestRows
from octavo_worker.sampler import Sampler, read_logprobs
from octavo_worker.transfers import Download


@dataclass
class PendingResult:
    """A step that the device may still be running."""

    ids: list[int] = field(default_factory=list)
    logprob_counts: dict[int, int] = field(default_factory=dict)  # by index into `ids`
    download: Download | None = None

    def is_ready(self) -> bool:
        return self.download is None or self.download.is_ready()

    def wait(self) -> StepResult:
        if self.download is None:
            return StepResult()
        tokens, *logprobs = self.download.wait()
        return StepResult(self.ids, tokens.tolist(), read_logprobs(logprobs, self.logprob_counts))


class ModelRunner:
    """Runs steps: all scheduled tokens as one flat batch, then logits and sampling for the rows that need them.

    Nothing here waits for the device. A sampled token goes into its request's row there, where the next step reads it.
    """

    def __init__(self, model: Decoder, kernels: Kernels, capacity: Capacity, hidden_size: int) -> None:
        self._model, self._kernels = model, kernels
        self._rows = RequestRows(capacity, kernels.device)
        self._sampler = Sampler(kernels, capacity.max_num_seqs)
        max_tokens, tile_tokens = capacity.max_num_batched_tokens, kernels.tile_tokens(model.blocks[0].attention.heads)
        self._max_tokens = max_tokens
        self._inputs = StepInputs(self._rows, max_tokens, tile_tokens, kernels.device)
        max_sampled = min(capacity.max_num_seqs, max_tokens)
        self._last_hidden = torch.zeros(max_sampled, hidden_size, dtype=kernels.dtype, device=kernels.device)
        self._forward = kernels.record(self._run_model, max_tokens)
        self._sample = kernels.record(self._run_head, max_sampled)

    def warm_up(self, largest: bool = False) -> None:
        """Run every kernel, so that none is compiled while a request waits. The largest step shows the peak memory."""
        requests = len(self._last_hidden) if largest else 1
        if largest:
            self._forward(self._max_tokens)  # all padding
        new = [NewRequest(index, [0], 1, 0, [0], Sampling(logprobs=1)) for index in range(requests)]
        self.launch(Step(new=new, counts=dict.fromkeys(range(requests), 1))).wait()
        self.reset()

    def progress(self) -> int | None:
        return self._kernels.progress()

    def reset(self) -> None:
        for request_id in list(self._rows.by_id):
            self._rows.release(request_id)

    def launch(self, step: Step) -> PendingResult:
        rows = self._rows
        for request_id in step.released:
            rows.release(request_id)
        for request in step.new:
            self._sampler.add(rows.add(request).index, request)
        for request_id, blocks in step.new_blocks.items():
            rows.extend(request_id, blocks)
        num_tokens, sampled = self._inputs.stage((rows.by_id[i], count) for i, count in step.counts.items())
        self._forward(num_tokens)
        if not sampled:
            return PendingResult()
        logits, tokens = self._sample(len(sampled))
        counts = {index: row.logprobs for index, row in enumerate(sampled) if row.logprobs is not None}
        logprobs = self._sampler.logprobs(logits, tokens, counts) if counts else ()
        return PendingResult([row.request_id for row in sampled], counts, Download([tokens[: len(sampled)], *logprobs]))

    def _run_model(self, count: int) -> Results:
        hidden = self._model(self._inputs.tokens(count))
        self._kernels.scatter(hidden, self._inputs.slots(count), self._last_hidden)
        return ()

    def _run_head(self, count: int) -> Results:
        logits = self._model.head(self._last_hidden[:count])
        return logits, self._sampler.sample(logits, self._inputs.sampled_tokens(count))
