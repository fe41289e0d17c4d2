"""The readout of a model that generates: logits and a sample for the rows that need them, and prompts' logprobs."""

from functools import partial

from torch import Tensor

from octavo_proto.steps import Capacity, NewRequest, PromptLogprobs, StepResult
from octavo_worker.kernels.interface import Results
from octavo_worker.kernels.transfers import Download
from octavo_worker.readouts.sampler import Sampler, read_logprobs
from octavo_worker.step.parts import PendingResult, Readout, fail_as_not_finite
from octavo_worker.step.rows import Row, StepPlan
from octavo_worker.step.runner import StepContext

_MAX_SCORED_TOKENS = 64  # whose logits are made at once, so that a long prompt needs no more memory


def most_samples(capacity: Capacity) -> int:
    """In one step."""
    return min(capacity.max_num_seqs + capacity.max_draft_tokens, capacity.max_num_batched_tokens)


class TokenReadout(Readout):
    """A sampled token goes into its request's row on the device, where the next step reads it.

    So a step does not wait for the one before, unless some part needs those tokens on the host.
    """

    def __init__(self, context: StepContext, sampler: Sampler) -> None:
        self._context = context
        self._sampler = sampler
        self._num_logprobs: dict[Row, int] = {}  # of the rows that want some with each token
        self._scored: dict[Row, tuple[int, int]] = {}  # for a prompt's logprobs: the first position, and how many each
        # The hidden states that are sampled from: the forward pass's recording leaves them here for the head's.
        self._last_hidden = context.new_hidden(most_samples(context.capacity))
        self._sample = context.kernels.record(self._run_head, max_rows=len(self._last_hidden))

    def add(self, row: Row, request: NewRequest) -> None:
        self._sampler.add(row.index, request)
        if request.sampling.logprobs is not None:
            self._num_logprobs[row] = request.sampling.logprobs
        if request.sampling.prompt_logprobs is not None:
            self._scored[row] = request.scored, request.sampling.prompt_logprobs

    def release(self, row: Row) -> None:
        self._num_logprobs.pop(row, None)
        self._scored.pop(row, None)

    def keep(self, hidden: Tensor) -> None:
        self._context.kernels.scatter(hidden, self._context.inputs.sample_indices(len(hidden)), out=self._last_hidden)

    def read(self, plan: StepPlan[Row], hidden: Tensor, pending: PendingResult) -> None:
        if plan.sampled:
            self._choose_tokens(plan.sampled, pending)
        for row, start, tokens in plan.chunks() if self._scored else ():
            if row in self._scored:
                self._score_prompt(row, start, hidden[tokens], pending)

    def _choose_tokens(self, sampled: list[Row], pending: PendingResult) -> None:
        """A row that an earlier part has postponed or failed is sampled with the others, and its token is dropped."""
        unanswered = {*pending.result.postponed, *pending.result.failed}
        kept = {index: row for index, row in enumerate(sampled) if row.request_id not in unanswered}
        counts = {index: self._num_logprobs[row] for index, row in kept.items() if row in self._num_logprobs}
        logits, draws = self._draw(sampled, kept, pending)
        results = [draws[: len(sampled)]]
        if counts:
            results += self._sampler.logprobs(logits, tokens=draws[:, 0], counts=counts)
        pending.readers.append(partial(_read_tokens, Download(results), kept, counts))

    def _draw(self, sampled: list[Row], kept: dict[int, Row], pending: PendingResult) -> Results:
        """The logits and the samples. A subclass may add a reader that takes more samples out of `kept`."""
        return self._sample(len(sampled))

    def _run_head(self, count: int) -> Results:
        logits = self._context.model.head(self._last_hidden[:count])
        return logits, self._sampler.sample(logits, self._context.inputs.sampled_tokens(count))

    def _score_prompt(self, row: Row, start: int, hidden: Tensor, pending: PendingResult) -> None:
        """`hidden` begins at position `start`. The state at one position scores the token at the next."""
        context = self._context
        first_wanted, num_top = self._scored[row]
        at_once = min(_MAX_SCORED_TOKENS, len(self._last_hidden))
        end = min(start + 1 + len(hidden), row.prompt_length)
        for first in range(max(start + 1, first_wanted), end, at_once):
            stop = min(first + at_once, end)
            tokens = context.rows.history[row.index, first:stop].clone()  # Triton compiles anew for an unaligned slice
            logits = context.model.head(hidden[first - 1 - start : stop - 1 - start])
            download = Download(self._sampler.score(logits, tokens=tokens, count=num_top))
            pending.readers.append(partial(_read_scores, download, row.request_id, first, num_top))


def _read_tokens(download: Download, kept: dict[int, Row], counts: dict[int, int], result: StepResult) -> None:
    """`kept` and the `counts` of logprobs are by sample."""
    draws, *scores = download.wait()
    tokens, faults = draws.T.tolist()
    logprobs = read_logprobs(scores, counts)
    for index, row in kept.items():
        if faults[index]:
            fail_as_not_finite(result, row.request_id, "logits that are")
        if index in logprobs:
            result.logprobs[len(result.ids)] = logprobs[index]
        result.ids.append(row.request_id)
        result.tokens.append(tokens[index])


def _read_scores(download: Download, request_id: int, start: int, num_top: int, result: StepResult) -> None:
    found = download.wait()
    logprobs = read_logprobs(found, dict.fromkeys(range(len(found[0])), num_top))
    result.prompt_logprobs.append(PromptLogprobs(request_id=request_id, start=start, tokens=list(logprobs.values())))
