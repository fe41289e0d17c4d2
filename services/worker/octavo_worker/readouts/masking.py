"""Which rows of a step have their masks in time. The others are postponed, so that a slow mask delays only its own."""

from collections import deque

import numpy as np
from torch import Tensor

from octavo_proto.steps import GrammarSource, NewRequest, Step, StepResult
from octavo_worker.kernels.transfers import Download
from octavo_worker.parallel.collectives import Agreement, Status
from octavo_worker.readouts.grammars import GrammarCompiler, Parser
from octavo_worker.readouts.guides import OVER_BUDGET, Guide, needs_guide
from octavo_worker.readouts.mask_threads import MaskThreads
from octavo_worker.readouts.sampler import Sampler
from octavo_worker.step.parts import PendingResult, StepPart, Work
from octavo_worker.step.resources import Loader
from octavo_worker.step.rows import Row, StepPlan
from octavo_worker.step.runner import StepContext

# A step waits this long for its quick masks, and not at all for slow ones.
_PATIENCE_SECONDS = 0.005
_PATIENCE_SECONDS_A_MASK = 0.0003
# A step that would otherwise do nothing waits for its first mask, or the engine would send step after step.
_IDLE_SECONDS = 0.02
_LONGEST_REST = 256  # tokens with no draft, for a request whose masks do not keep up with its drafts


class Masking(StepPart):
    """A row's first try for a token always runs the model, since the engine has counted the KV that this writes.

    If its mask is then late, the row is left out of every step until the mask is there.
    """

    def __init__(self, context: StepContext, sampler: Sampler) -> None:
        self._vocab_size = context.config.vocab_size
        self._resources = context.resources
        self._resources.loaders[GrammarSource] = Loader(GrammarCompiler(self._vocab_size).start)
        self._history = context.rows.history
        self._longest_draft = context.capacity.max_draft_tokens
        self._sampler = sampler
        self._threads = MaskThreads()
        self._agreement = Agreement()
        self._guides: dict[Row, Guide] = {}  # of the rows that have one
        self._waiting: set[Row] = set()  # their last token's KV is cached, and they lack the mask for the next
        self._retries: dict[Guide, Row] = {}  # this step's rows that an earlier one postponed
        self._unread: deque[tuple[PendingResult, dict[Guide, Row]]] = deque()  # steps that their guides have not seen
        self._drafts: dict[Row, tuple[int, Download]] = {}  # this step's, each within the history from a position
        self._num_checked: dict[Row, int] = {}  # of those drafts' tokens, which have a mask after them
        self._rests: dict[Row, tuple[int, int]] = {}  # the length from which a row has drafts again, and its last rest

    def add(self, row: Row, request: NewRequest) -> None:
        if needs_guide(request):
            parser = Parser(self._resources[request.grammar], self._vocab_size) if request.grammar else None
            self._guides[row] = Guide(request, parser, self._vocab_size)

    def release(self, row: Row) -> None:
        self._waiting.discard(row)
        self._rests.pop(row, None)
        if guide := self._guides.pop(row, None):
            guide.abandon()

    def reset(self) -> None:
        self._unread.clear()

    def can_check_drafts(self, row: Row) -> bool:
        if row in self._rests and row.length < self._rests[row][0]:
            return False
        return self._guides.get(row) not in self._retries

    def num_checked(self, row: Row) -> int:
        """How many of its draft tokens in this step may be accepted."""
        return self._num_checked.get(row, row.num_tentative)

    def prepare(self, step: Step, work: Work, pending: PendingResult) -> None:
        """Take out the rows that are still waiting."""
        while self._unread and self._unread[0][0].is_ready():
            self._read_oldest_step()
        self._retries = {self._guides[row]: row for row in work if row in self._waiting} if self._waiting else {}
        if not self._retries:
            return
        if len(self._retries) == len(work):
            self._threads.wait_idle(self._retries, count=1, seconds=_IDLE_SECONDS)
        else:
            self._threads.wait(self._retries, count=len(self._retries), seconds=0)  # which calls in a free thread
        for row in self._decide(self._retries, pending.result):
            del work[row]

    def stage(self, step: Step, plan: StepPlan[Row]) -> None:
        guides = self._guides_of(plan)
        if not self._unread:  # no step waits for slow masks, so they run beside the model
            self._threads.start([guide for guide in guides if guide.is_slow])
        self._drafts = {}
        for row in guides.values():
            if row.num_tentative:  # which lie earlier, if the device has rejected some of the last step's
                first = max(row.length - row.num_tentative - self._longest_draft, 0)
                self._drafts[row] = first, Download([self._history[row.index, first : row.length]])

    def read(self, plan: StepPlan[Row], hidden: Tensor, pending: PendingResult) -> None:
        """Decide for the rows on their first try, while the device runs the forward pass."""
        guides = self._guides_of(plan)
        while guides and self._unread:
            self._read_oldest_step()
        self._unread.append((pending, guides))
        if tries := {guide: row for guide, row in guides.items() if guide not in self._retries}:
            self._compute(tries, is_whole_step=len(tries) == len(plan.rows))
            for row in self._decide(tries, pending.result):
                row.take_back(1)  # the token that the readout will drop
        for row in guides.values():
            row.is_retry = row in self._waiting
        self._agree_on_drafts()
        self._sampler.set_masks(self._masks_of(plan) if guides else {})

    def _guides_of(self, plan: StepPlan[Row]) -> dict[Guide, Row]:
        return {self._guides[row]: row for row in plan.sampled if row in self._guides} if self._guides else {}

    def _read_oldest_step(self) -> None:
        pending, guides = self._unread.popleft()
        result = pending.wait()
        by_request = {guide.request_id: guide for guide in guides}
        for request_id, token in zip(result.ids, result.tokens, strict=True) if guides else ():
            if request_id in by_request:
                by_request[request_id].add(token)

    def _compute(self, tries: dict[Guide, Row], is_whole_step: bool) -> None:
        for row, (first, download) in self._drafts.items():
            guide = self._guides[row]
            if not guide.is_started:
                start = row.prompt_length + guide.output_length - first
                guide.draft = download.wait()[0][start : start + row.num_tentative].tolist()
        quick = [guide for guide in tries if not guide.is_slow]
        num_masks = sum(1 + len(guide.draft) for guide in quick)
        self._threads.start(tries)
        self._threads.wait(quick, count=len(quick), seconds=_PATIENCE_SECONDS + _PATIENCE_SECONDS_A_MASK * num_masks)
        if is_whole_step:
            self._threads.wait_idle(tries, count=1, seconds=_IDLE_SECONDS)

    def _decide(self, rows: dict[Guide, Row], result: StepResult) -> list[Row]:
        """Returns the rows whose masks are not ready."""
        statuses = self._agreement.highest([_status_of(guide) for guide in rows])
        for (guide, row), status in zip(rows.items(), statuses, strict=True):
            if status == Status.DONE:
                self._waiting.discard(row)
                continue
            self._waiting.add(row)
            if status == Status.RUNNING:
                result.postponed.append(row.request_id)
            else:  # only time can fail one rank and not another
                result.failed[row.request_id] = guide.failure or OVER_BUDGET
        return [row for row in rows.values() if row in self._waiting]

    def _agree_on_drafts(self) -> None:
        """A row that gets no token of its draft checked rests, twice as long each time."""
        self._num_checked = {}
        if not self._drafts:
            return
        counts = [0 if row in self._waiting else len(self._guides[row].draft_masks) for row in self._drafts]
        for row, negated in zip(self._drafts, self._agreement.highest([-count for count in counts]), strict=True):
            self._num_checked[row] = -negated
            _, last_rest = self._rests.pop(row, (0, 1))
            if not negated:
                rest = min(2 * last_rest, _LONGEST_REST)
                self._rests[row] = row.length - row.num_tentative + rest, rest

    def _masks_of(self, plan: StepPlan[Row]) -> dict[int, np.ndarray]:
        """By sample. A row's samples follow each other."""
        first_samples = {row: index for index, row in reversed(list(enumerate(plan.sampled))) if row in self._guides}
        masks: dict[int, np.ndarray] = {}
        for row, first in first_samples.items():
            guide = self._guides[row]
            if row not in self._waiting:
                assert guide.mask is not None
                masks.update(enumerate([guide.mask, *guide.draft_masks[: self.num_checked(row)]], start=first))
        return masks


def _status_of(guide: Guide) -> Status:
    if not guide.is_settled:
        return Status.RUNNING
    return Status.FAILED if guide.failure else Status.DONE
