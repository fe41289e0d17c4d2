"""Adding drafts to a step where they pay, and taking back the draft tokens that are rejected."""

import random
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from torch import Tensor

from octavo_proto.steps import NewRequest, Step, StepResult
from octavo_worker.kernels.interface import PAGE, Results
from octavo_worker.kernels.transfers import Download, Moment
from octavo_worker.readouts.masking import Masking
from octavo_worker.readouts.sampler import Sampler
from octavo_worker.readouts.tokens import TokenReadout, most_samples
from octavo_worker.settings import SpeculativeConfig
from octavo_worker.speculation.interface import DraftContext, DraftRow, LoadedSpeculator, Opening
from octavo_worker.speculation.pacing import Pacer, Timing
from octavo_worker.speculation.verifier import Draft, Verifier
from octavo_worker.step.parts import PendingResult, Work
from octavo_worker.step.rows import Row, StepPlan
from octavo_worker.step.runner import StepContext

# Steps whose tokens the host has not read when it launches the next. A CPU has run a step once it is launched.
UNREAD_STEPS = {"cpu": 0, "cuda": 1}
_ROWS_A_REST = 4  # weighing drafts takes time for each row, so if none pays, a large batch rests for some steps


@dataclass
class _Launched:
    pending: PendingResult
    work: Work
    is_like_last: bool  # it decodes the same rows as the step before
    moments: list[Moment]  # before drafting, after it, and at the step's end
    drafted: Work = field(default_factory=dict)  # the rows that have drafts, and their lengths
    authors: dict[Row, DraftRow] = field(default_factory=dict)  # of those drafts
    passes: int = 0


class SpeculativeReadout(TokenReadout):
    def __init__(
        self,
        context: StepContext,
        sampler: Sampler,
        masking: Masking,
        config: SpeculativeConfig,
        loaded: Sequence[LoadedSpeculator],
    ) -> None:
        super().__init__(context, sampler)
        self._device = device = context.kernels.device
        self._masking = masking
        self._verifier = Verifier(context.capacity.max_num_seqs, device)
        self._speculators = [each.start(DraftContext(context, config, sampler, self._verifier)) for each in loaded]
        self._longest = [each.longest for each in loaded]
        first = self._speculators[0]
        self._pacer = Pacer(device, context.inputs.max_tokens, first.pass_cost, first.tokens_per_pass)
        self._full_batch = config.disable_by_batch_size or context.inputs.max_tokens
        self._unread_steps = UNREAD_STEPS[device.type]
        self._draft_rows: dict[Row, list[DraftRow]] = {}  # one for each speculator
        self._decoding: set[Row] = set()  # the rows whose last token this worker sampled
        self._unsettled: deque[_Launched] = deque()  # oldest first
        self._last_rows: list[Row] = []  # of the last step, if it only decoded
        self._rest = 0  # steps until drafts are weighed again
        self._random = random.Random(0)  # alike on all ranks

    def add(self, row: Row, request: NewRequest) -> None:
        super().add(row, request)
        self._verifier.num_rejected[row.index].zero_()
        self._draft_rows[row] = [speculator.begin(row.index, request) for speculator in self._speculators]

    def release(self, row: Row) -> None:
        super().release(row)
        self._decoding.discard(row)
        for speculator, draft_row in zip(self._speculators, self._draft_rows.pop(row), strict=True):
            speculator.release(draft_row)

    def reset(self) -> None:
        self._unsettled.clear()

    def prepare(self, step: Step, work: Work, pending: PendingResult) -> None:
        while len(self._unsettled) > self._unread_steps:
            self._settle(self._unsettled.popleft())
        self._verifier.is_ahead = any(earlier.drafted for earlier in self._unsettled)
        for row in [row for row in work if row.length >= row.max_length]:  # accepted draft tokens have ended it
            del work[row]

        rows = [row for row in work if row in self._decoding]
        only_decodes = len(rows) == len(work)
        launched = _Launched(pending, work, only_decodes and rows == self._last_rows, moments=[Moment(self._device)])
        self._last_rows = rows if only_decodes else []
        self._rest -= 1
        if rows and self._rest < 0:
            self._propose(launched, rows)
            self._rest = 0 if launched.passes or launched.drafted else len(rows) // _ROWS_A_REST
        launched.moments.append(Moment(self._device))

        for row in work:
            row.num_tentative = launched.drafted.get(row, 0)
            row.length += row.num_tentative
            work[row] += row.num_tentative
        pending.result.num_drafts = len(launched.drafted)
        pending.result.drafted = sum(launched.drafted.values())
        self._unsettled.append(launched)

    def stage(self, step: Step, plan: StepPlan[Row]) -> None:
        self._verifier.correct_inputs(self._context.inputs, plan)

    def read(self, plan: StepPlan[Row], hidden: Tensor, pending: PendingResult) -> None:
        super().read(plan, hidden, pending)
        self._decoding.update(plan.sampled)
        for index, speculator in enumerate(self._speculators):
            speculator.observe(
                hidden[: plan.num_tokens], sampled=[self._draft_rows[row][index] for row in plan.sampled]
            )
        self._unsettled[-1].moments.append(Moment(self._device))

    def _draw(self, sampled: list[Row], kept: dict[int, Row], pending: PendingResult) -> Results:
        verifier = self._verifier
        drafted = self._unsettled[-1].drafted
        if not drafted:
            verifier.num_rejected.zero_()
            return super()._draw(sampled, kept, pending)
        batch = self._context.inputs.sampled_tokens(len(sampled))
        proposed = batch.history[batch.rows, batch.positions + 1]  # before the sampler writes over them
        logits, draws = super()._draw(sampled, kept, pending)
        last_samples = {row: index for index, row in enumerate(sampled)}
        drafts = [
            Draft(row.index, last_samples[row] - length, length, num_checked=self._masking.num_checked(row))
            for row, length in drafted.items()
        ]
        verifier.check(drafts, matches=draws[: len(sampled), 0] == proposed)
        pending.readers.append(partial(_drop_rejected, Download([verifier.num_rejected]), drafts, kept))
        return logits, draws

    def _settle(self, launched: _Launched) -> None:
        """Rows learn of a step at a fixed point, however early its result is read, so that all ranks agree."""
        result = launched.pending.wait()
        new_tokens = defaultdict(list)
        for request_id, token in zip(result.ids, result.tokens, strict=True):
            new_tokens[request_id].append(token)
        for row in launched.work:
            tokens = new_tokens[row.request_id]
            accepted = max(len(tokens) - 1, 0)
            drafted = launched.drafted.get(row, 0)
            row.take_back(drafted - accepted)
            for draft_row in self._draft_rows.get(row, ()):
                draft_row.add(tokens, drafted=drafted if draft_row is launched.authors.get(row) else 0)
        if launched.work:
            start, drafted_at, end = launched.moments
            times = drafted_at.microseconds_since(start), end.microseconds_since(drafted_at)
            self._pacer.add(Timing(sum(launched.work.values()), launched.passes, launched.is_like_last, *times))

    def _propose(self, launched: _Launched, rows: list[Row]) -> None:
        capacity = self._context.capacity
        work = launched.work
        num_tokens = sum(work.values())
        held = sum(row.num_tentative for row in self._decoding.difference(work))  # in the logs of recurrent layers
        room = min(capacity.max_num_batched_tokens - num_tokens, most_samples(capacity) - len(work) - held)
        if room <= 0 or num_tokens >= self._full_batch:
            return
        chances = self._chances(rows)
        if not chances.any():
            return
        choice = self._pacer.choose(chances, num_tokens, room)
        launched.passes = choice.passes
        for index, speculator in enumerate(self._speculators):
            wanted = {
                row: Opening(row.length, limit=length)
                for row, chosen, length in zip(rows, choice.speculators, choice.lengths, strict=True)
                if length and chosen == index
            }
            openings = {self._draft_rows[row][index]: opening for row, opening in wanted.items()}
            for row, length in zip(wanted, speculator.propose(openings) if openings else (), strict=True):
                if length:
                    launched.drafted[row] = length
                    launched.authors[row] = self._draft_rows[row][index]

    def _chances(self, rows: list[Row]) -> np.ndarray:
        """[speculators, rows, depth]. The lookup searches for only a step's first rows, so any may come first."""
        chances = np.zeros((len(self._speculators), len(rows), max(self._longest)))
        for place in np.roll(np.arange(len(rows)), self._random.randrange(len(rows))).tolist():
            row = rows[place]
            if (limit := self._limit(row)) > 0:
                for index, speculator in enumerate(self._speculators):
                    opening = Opening(row.length, limit=min(limit, self._longest[index]))
                    found = speculator.chances(self._draft_rows[row][index], opening)
                    chances[index, place, : len(found)] = found
        return chances

    def _limit(self, row: Row) -> int:
        """Each draft token needs a slot in the row's pages, and so does the token that is sampled after the last.

        The engine plans the next step before it knows what was accepted, so that step may bring no page for it.
        An unread step must leave the row unfinished, or the next could not be launched without its result.
        """
        if not self._masking.can_check_drafts(row):
            return 0
        num_pages = min(row.num_pages[: len(self._context.capacity.groups)])
        return min(num_pages * PAGE, row.max_length - self._unread_steps) - 1 - row.length


def _drop_rejected(download: Download, drafts: list[Draft], kept: dict[int, Row], result: StepResult) -> None:
    """The sample after a row's last accepted token is sound too."""
    num_rejected = download.wait()[0].tolist()
    for draft in drafts:
        accepted = draft.length - num_rejected[draft.row_index]
        result.accepted += accepted
        for depth in range(accepted + 1, draft.length + 1):
            kept.pop(draft.first_sample + depth, None)
