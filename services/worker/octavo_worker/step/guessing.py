"""Adding guesses to a step that has room for them, and taking back those that prove wrong."""

from collections import deque
from collections.abc import Callable
from typing import Any

from torch import Tensor

from octavo_proto.steps import NewRequest
from octavo_worker.kernels.interface import Kernels, Results
from octavo_worker.kernels.transfers import Download
from octavo_worker.readouts.sampler import Sampler
from octavo_worker.settings import SpeculativeConfig
from octavo_worker.speculation.draft_model import Draft, DraftModelSpeculator
from octavo_worker.speculation.interface import Opening, Speculator
from octavo_worker.speculation.mtp import MtpHead, MtpSpeculator
from octavo_worker.speculation.ngram import NgramSpeculator
from octavo_worker.step.inputs import StepInputs
from octavo_worker.step.results import PendingResult
from octavo_worker.step.rows import RequestRows, Row, Work
from octavo_worker.step.verifier import Guessed

# From this many tokens in a step, a guess costs about as much as it can save.
_FULL_BATCH = {"cpu": 5, "cuda": 33}


class Guessing:
    def __init__(
        self,
        config: SpeculativeConfig,
        draft: Draft | MtpHead | None,
        kernels: Kernels,
        rows: RequestRows,
        inputs: StepInputs,
        sampler: Sampler,
        has_states: bool,
    ) -> None:
        self._rows = rows
        self._inputs = inputs
        self._verifier = rows.tables.verifier
        self._has_states = has_states
        self._full_batch = config.disable_by_batch_size or _FULL_BATCH[kernels.device.type]
        self._unsettled: deque[PendingResult] = deque()  # oldest first
        longest = config.num_speculative_tokens
        self._speculator: Speculator[Any]
        if isinstance(draft, MtpHead):
            self._speculator = MtpSpeculator(draft, kernels, inputs=inputs, sampler=sampler, longest=longest)
        elif draft:
            self._speculator = DraftModelSpeculator(
                draft, kernels, tables=rows.tables, sampler=sampler, longest=longest
            )
        else:
            self._speculator = NgramSpeculator(config, history=rows.history)

    def reset(self) -> None:
        self._unsettled.clear()

    def add(self, row: Row, request: NewRequest) -> None:
        self._verifier.forget(row.index)
        if not row.guide:
            row.drafter = self._speculator.begin(row.index, request)

    def extend(self, work: Work, pending: PendingResult, room: Callable[[Work], int]) -> Work:
        """The work with its guesses, and without the rows that right guesses have ended."""
        is_worthwhile = sum(count for _, count in work) < self._full_batch and any(row.drafter for row, _ in work)
        self._settle(keep=1)
        if self._needs_last_step(work, is_worthwhile):
            self._settle(keep=0)
        self._verifier.is_ahead = any(earlier.guesses for earlier in self._unsettled)
        self._unsettled.append(pending)

        work = [(row, count) for row, count in work if not row.is_full]
        if is_worthwhile:
            pending.guesses = self._propose([row for row, _ in work if row.drafter and row.is_decoding], room(work))
        for row, _ in work:
            row.num_guesses = pending.guesses.get(row.index, 0)
            row.length += row.num_guesses
        return [(row, count + row.num_guesses) for row, count in work]

    def sample_and_check(self, sample: Callable[[int], Results], pending: PendingResult) -> Results:
        count = len(pending.sampled)
        if not pending.guesses:
            self._verifier.wrong.zero_()
            return sample(count)
        guesses = self._verifier.guesses(self._inputs.sampled_tokens(count))
        logits, draws = sample(count)
        last_samples = {row.index: index for index, row in enumerate(pending.sampled)}
        guessed = [
            Guessed(row_index=row_index, first_sample=last_samples[row_index] - num_guesses, num_guesses=num_guesses)
            for row_index, num_guesses in pending.guesses.items()
        ]
        self._verifier.check(guessed, are_right=draws[:count, 0] == guesses)
        pending.wrong = Download([self._verifier.wrong])
        return logits, draws

    def observe(self, hidden: Tensor, sampled: list[Row]) -> None:
        self._speculator.observe(hidden, sampled=[row.drafter for row in sampled])

    def _settle(self, keep: int) -> None:
        """Rows learn of a step at a fixed point, however early its result is read, so that all ranks agree."""
        while len(self._unsettled) > keep:
            self._unsettled.popleft().settle()

    def _needs_last_step(self, work: Work, is_worthwhile: bool) -> bool:
        if is_worthwhile and self._speculator.reads_tokens:
            return True
        if not any(earlier.guesses for earlier in self._unsettled):
            return False
        # A state computes the right guesses again, and a row may be full only if they were all right.
        return self._has_states or any(row.is_full for row, _ in work)

    def _propose(self, rows: list[Row], room: int) -> dict[int, int]:
        openings = {row.drafter: Opening(length=row.length, limit=self._rows.room_for_guesses(row)) for row in rows}
        counts = self._speculator.propose(openings, room)
        return {row.index: count for row, count in zip(rows, counts, strict=True) if count}
