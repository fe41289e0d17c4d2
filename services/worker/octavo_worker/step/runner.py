from collections import deque

import torch

from octavo_proto.steps import Capacity, NewRequest, Sampling, Step
from octavo_worker.kernels.interface import Kernels, Results
from octavo_worker.layers.decoder import Decoder
from octavo_worker.readouts.grammars import GrammarError, Grammars
from octavo_worker.readouts.sampler import Sampler
from octavo_worker.readouts.scoring import Scorer
from octavo_worker.settings import SpeculativeConfig
from octavo_worker.speculation.ngram import Drafter
from octavo_worker.step.inputs import StepInputs
from octavo_worker.step.results import PendingResult
from octavo_worker.step.rows import RequestRows, Row
from octavo_worker.step.transfers import Download

_MAX_SCORED_ROWS = 64
# From this many tokens in a step, a guess costs about as much as it can save.
_FULL_BATCH = {"cpu": 5, "cuda": 33}


class ModelRunner:
    """Runs steps: all scheduled tokens as one flat batch, then logits and sampling for the rows that need them.

    A sampled token goes into its request's row on the device, where the next step reads it. So only a step with a
    grammar, or a small one under speculation, waits for the one before.
    """

    def __init__(
        self,
        model: Decoder,
        kernels: Kernels,
        capacity: Capacity,
        hidden_size: int,
        vocab_size: int,
        speculation: SpeculativeConfig | None = None,
    ) -> None:
        self._model, self._kernels, self._speculation = model, kernels, speculation
        self._rows = RequestRows(capacity, kernels.device)
        self._sampler = Sampler(kernels, capacity.max_num_seqs, vocab_size)
        self.grammars = Grammars(vocab_size)
        max_tokens = capacity.max_num_batched_tokens
        self._max_tokens, self._max_requests = max_tokens, min(capacity.max_num_seqs, max_tokens)
        self._inputs = StepInputs(self._rows, max_tokens, model.tile_sizes, kernels.device)
        max_sampled = min(capacity.max_num_seqs + capacity.max_draft_tokens, max_tokens)
        self._last_hidden = torch.zeros(max_sampled, hidden_size, dtype=kernels.dtype, device=kernels.device)
        self._scorer = Scorer(kernels, model.head, self._rows.history, min(_MAX_SCORED_ROWS, max_sampled))
        self._unread: deque[PendingResult] = deque()
        self._forward = kernels.record(self._run_model, max_tokens)
        self._sample = kernels.record(self._run_head, max_sampled)

    def warm_up(self, largest: bool = False) -> None:
        """Run every kernel, so that none is compiled while a request waits. The largest step shows the peak memory."""
        requests = self._max_requests if largest else 1
        if largest:
            self._forward(self._max_tokens)  # all padding
        new = [NewRequest(index, [0], 1, 0, [0], Sampling(logprobs=1), max_length=2) for index in range(requests)]
        self.launch(Step(new=new, counts=dict.fromkeys(range(requests), 1))).wait()
        self.reset()

    def progress(self) -> int | None:
        return self._kernels.progress()

    def reset(self) -> None:
        self.grammars.reset()
        self._unread.clear()
        for request_id in list(self._rows.by_id):
            self._rows.release(request_id)

    def launch(self, step: Step) -> PendingResult:
        while self._unread and self._unread[0].is_ready():
            self._unread.popleft().wait()
        self._update_rows(step)
        work, pending = [(self._rows.by_id[i], count) for i, count in step.counts.items()], PendingResult()
        if self._speculation:
            work = self._with_drafts(work, pending, self._speculation)
        starts = [row.computed for row, _ in work]
        num_tokens, pending.sampled = self._inputs.stage(work)
        if num_tokens:
            (hidden,) = self._forward(num_tokens)
            if pending.sampled:
                self._choose_tokens(pending)
            pending.scores += self._scorer.score(work, starts, hidden)
        self._unread.append(pending)
        return pending

    def _update_rows(self, step: Step) -> None:
        for request_id in step.released:
            self._rows.release(request_id)
        for request in step.new:
            row = self._rows.add(request)
            self._sampler.add(row.index, request)
            if request.grammar:
                row.guide = self.grammars.guide(request)
            elif self._speculation:
                row.drafter = Drafter(self._speculation, request.tokens)
        for request_id, blocks in step.new_blocks.items():
            self._rows.extend(request_id, blocks)

    def _catch_up(self) -> None:
        while self._unread:
            self._unread.popleft().wait()

    def _with_drafts(
        self, work: list[tuple[Row, int]], pending: PendingResult, config: SpeculativeConfig
    ) -> list[tuple[Row, int]]:
        tokens = sum(count for _, count in work)
        guessing = tokens < (config.disable_by_batch_size or _FULL_BATCH[self._kernels.device.type])
        guessing = guessing and any(row.drafter for row, _ in work)
        if guessing or any(earlier.drafted for earlier in self._unread):
            self._catch_up()
        room = min(self._max_tokens - tokens, len(self._last_hidden) - len(work)) if guessing else 0
        extended = []
        for row, count in work:
            if row.length < row.request.max_length:  # right guesses can end it before the engine knows
                drafted = self._rows.add_draft(row, room - pending.drafted) if guessing else 0
                pending.drafted += drafted
                extended.append((row, count + drafted))
        return extended

    def _choose_tokens(self, pending: PendingResult) -> None:
        for index, row in enumerate(pending.sampled):
            if (count := row.request.sampling.logprobs) is not None:
                pending.logprob_counts[index] = count
            if row.guide:
                self._catch_up()  # while the device runs this step's forward pass
                try:
                    self._sampler.set_mask(row.index, row.guide.next_mask())
                except GrammarError as error:
                    pending.failed[row.request_id] = str(error)
        logits, tokens = self._sample(len(pending.sampled))
        logprobs = self._sampler.logprobs(logits, tokens, pending.logprob_counts) if pending.logprob_counts else ()
        pending.download = Download([tokens[: len(pending.sampled)], *logprobs])

    def _run_model(self, count: int) -> Results:
        hidden = self._model(self._inputs.tokens(count))
        self._kernels.scatter(hidden, self._inputs.slots(count), self._last_hidden)
        return (hidden,)

    def _run_head(self, count: int) -> Results:
        logits = self._model.head(self._last_hidden[:count])
        return logits, self._sampler.sample(logits, self._inputs.sampled_tokens(count))
