"""Adding drafts to a step that has room for them, and taking back the draft tokens that are rejected."""

from collections import defaultdict, deque
from functools import partial
from typing import NamedTuple

from torch import Tensor

from octavo_proto.steps import Capacity, NewRequest, Step, StepResult
from octavo_worker.kernels.interface import PAGE, Results
from octavo_worker.kernels.transfers import Download
from octavo_worker.readouts.guides import needs_guide
from octavo_worker.readouts.sampler import Sampler
from octavo_worker.readouts.tokens import TokenReadout, most_samples
from octavo_worker.settings import SpeculativeConfig
from octavo_worker.speculation.interface import DraftContext, Drafter, LoadedSpeculator, Opening
from octavo_worker.speculation.verifier import Draft, Verifier
from octavo_worker.step.parts import PendingResult, Work
from octavo_worker.step.rows import Row, StepPlan
from octavo_worker.step.runner import StepContext

# From this many tokens in a step, a draft token costs about as much as it can save.
_FULL_BATCH = {"cpu": 5, "cuda": 33}


def most_repeats(capacity: Capacity) -> int:
    """A recurrent state cannot take a token back, so it stops before a draft, and accepted tokens are computed again.

    This many of those may come on top of the engine's budget.
    """
    return most_samples(capacity) if capacity.state_blocks and capacity.max_draft_tokens else 0


class _Launched(NamedTuple):
    pending: PendingResult
    work: Work
    drafted: Work  # the rows that had drafts, and their lengths


class SpeculativeReadout(TokenReadout):
    def __init__(
        self, context: StepContext, sampler: Sampler, config: SpeculativeConfig, speculator: LoadedSpeculator
    ) -> None:
        super().__init__(context, sampler)
        device = context.kernels.device
        self._verifier = Verifier(context.capacity.max_num_seqs, device)
        self._speculator = speculator.start(DraftContext(context, config, sampler, self._verifier))
        self._full_batch = config.disable_by_batch_size or _FULL_BATCH[device.type]
        self._has_states = bool(context.capacity.state_blocks)
        self._drafters: dict[Row, Drafter] = {}
        self._decoding: set[Row] = set()  # the rows whose last token this worker sampled
        self._repeats: Work = {}  # accepted tokens that a row's recurrent state lacks
        self._unsettled: deque[_Launched] = deque()  # oldest first

    def add(self, row: Row, request: NewRequest) -> None:
        super().add(row, request)
        self._verifier.num_rejected[row.index].zero_()
        if not needs_guide(request):
            self._drafters[row] = self._speculator.begin(row.index, request)

    def release(self, row: Row) -> None:
        super().release(row)
        self._decoding.discard(row)
        self._repeats.pop(row, None)
        if drafter := self._drafters.pop(row, None):
            self._speculator.release(drafter)

    def reset(self) -> None:
        self._unsettled.clear()

    def prepare(self, step: Step, work: Work, pending: PendingResult) -> None:
        is_worthwhile = sum(work.values()) < self._full_batch and not self._drafters.keys().isdisjoint(work)
        self._settle(keep=1)
        if self._needs_last_step(work, is_worthwhile):
            self._settle(keep=0)
        self._verifier.is_ahead = any(earlier.drafted for earlier in self._unsettled)

        for row in [row for row in work if row.length >= row.max_length]:  # accepted draft tokens have ended it
            del work[row]
        drafted = self._propose(work) if is_worthwhile else {}
        for row in work:
            repeats = self._repeats.pop(row, 0)
            row.computed -= repeats
            row.num_tentative = drafted.get(row, 0)
            row.length += row.num_tentative
            work[row] += repeats + row.num_tentative
        pending.result.drafted = sum(drafted.values())
        self._unsettled.append(_Launched(pending, work, drafted))

    def stage(self, step: Step, plan: StepPlan[Row]) -> None:
        self._verifier.correct_inputs(self._context.inputs, plan)

    def read(self, plan: StepPlan[Row], hidden: Tensor, pending: PendingResult) -> None:
        super().read(plan, hidden, pending)
        self._decoding.update(plan.sampled)
        self._speculator.observe(hidden[: plan.num_tokens], sampled=list(map(self._drafters.get, plan.sampled)))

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
        drafts = [Draft(row.index, last_samples[row] - length, length) for row, length in drafted.items()]
        verifier.check(drafts, matches=draws[: len(sampled), 0] == proposed)
        pending.readers.append(partial(_drop_rejected, Download([verifier.num_rejected]), drafts, kept))
        return logits, draws

    def _settle(self, keep: int) -> None:
        """Rows learn of a step at a fixed point, however early its result is read, so that all ranks agree."""
        while len(self._unsettled) > keep:
            pending, work, drafted = self._unsettled.popleft()
            result = pending.wait()
            new_tokens = defaultdict(list)
            for request_id, token in zip(result.ids, result.tokens, strict=True):
                new_tokens[request_id].append(token)
            for row in work:
                if (tokens := new_tokens.get(row.request_id)) and (drafter := self._drafters.get(row)):
                    accepted = len(tokens) - 1
                    row.take_back(drafted.get(row, 0) - accepted)
                    drafter.add(tokens, drafted=drafted.get(row, 0))
                    if accepted and self._has_states:
                        self._repeats[row] = accepted

    def _needs_last_step(self, work: Work, is_worthwhile: bool) -> bool:
        if is_worthwhile and self._speculator.reads_tokens:
            return True
        if not any(earlier.drafted for earlier in self._unsettled):
            return False
        # A state computes the accepted tokens again, and a row may be full only if all were accepted.
        return self._has_states or any(row.length >= row.max_length for row in work)

    def _propose(self, work: Work) -> Work:
        capacity = self._context.capacity
        room = min(capacity.max_num_batched_tokens - sum(work.values()), most_samples(capacity) - len(work))
        if self._has_states:
            room = min(room, most_repeats(capacity) - sum(n for row, n in self._repeats.items() if row not in work))
        rows = [row for row in work if row in self._drafters and row in self._decoding]
        lengths = self._speculator.propose({self._drafters[row]: self._opening(row) for row in rows}, room)
        return {row: length for row, length in zip(rows, lengths, strict=True) if length}

    def _opening(self, row: Row) -> Opening:
        """Each draft token needs a place in the row's pages, and one more token is sampled after the last."""
        num_pages = min(row.num_pages[: len(self._context.capacity.groups)])
        return Opening(length=row.length, limit=min(num_pages * PAGE, row.max_length - 1) - row.length)


def _drop_rejected(download: Download, drafts: list[Draft], kept: dict[int, Row], result: StepResult) -> None:
    """The sample after a row's last accepted token is sound too."""
    num_rejected = download.wait()[0].tolist()
    for row_index, first_sample, length in drafts:
        accepted = length - num_rejected[row_index]
        result.accepted += accepted
        for depth in range(accepted + 1, length + 1):
            del kept[first_sample + depth]
