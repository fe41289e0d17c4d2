"""Which rows of a step have their masks in time. The others are postponed, so that a slow mask delays only its own."""

from collections import deque

from torch import Tensor

from octavo_proto.steps import GrammarSource, NewRequest, Step, StepResult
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


class Masking(StepPart):
    """A row's first try for a token always runs the model, since the engine has counted the KV that this writes.

    If its mask is then late, the row is left out of every step until the mask is there.
    """

    def __init__(self, context: StepContext, sampler: Sampler) -> None:
        self._vocab_size = context.config.vocab_size
        self._resources = context.resources
        self._resources.loaders[GrammarSource] = Loader(GrammarCompiler(self._vocab_size).start)
        self._sampler = sampler
        self._threads = MaskThreads()
        self._agreement = Agreement()
        self._guides: dict[Row, Guide] = {}  # of the rows that have one
        self._waiting: set[Row] = set()  # their last token's KV is cached, and they lack the mask for the next
        self._retries: dict[Guide, Row] = {}  # this step's rows that an earlier one postponed
        self._unread: deque[tuple[PendingResult, dict[Guide, Row]]] = deque()  # steps that their guides have not seen

    def add(self, row: Row, request: NewRequest) -> None:
        if needs_guide(request):
            parser = Parser(self._resources[request.grammar], self._vocab_size) if request.grammar else None
            self._guides[row] = Guide(request, parser, self._vocab_size)

    def release(self, row: Row) -> None:
        self._waiting.discard(row)
        if guide := self._guides.pop(row, None):
            guide.abandon()

    def reset(self) -> None:
        self._unread.clear()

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
        """No step waits for slow masks, so they run beside the model, if their guides have seen all tokens."""
        if not self._unread:
            self._threads.start([guide for guide in self._guides_of(plan) if guide.is_slow])

    def read(self, plan: StepPlan[Row], hidden: Tensor, pending: PendingResult) -> None:
        """Decide for the rows on their first try, while the device runs the forward pass."""
        guides = self._guides_of(plan)
        while guides and self._unread:
            self._read_oldest_step()
        self._unread.append((pending, guides))
        tries = {guide: row for guide, row in guides.items() if guide not in self._retries}
        if not tries:
            return
        quick = [guide for guide in tries if not guide.is_slow]
        self._threads.start(tries)
        self._threads.wait(quick, count=len(quick), seconds=_PATIENCE_SECONDS + _PATIENCE_SECONDS_A_MASK * len(quick))
        if len(tries) == len(plan.rows):
            self._threads.wait_idle(tries, count=1, seconds=_IDLE_SECONDS)
        for row in self._decide(tries, pending.result):
            row.take_back(1)  # the token that the readout will drop

    def _guides_of(self, plan: StepPlan[Row]) -> dict[Guide, Row]:
        return {self._guides[row]: row for row in plan.sampled if row in self._guides} if self._guides else {}

    def _read_oldest_step(self) -> None:
        pending, guides = self._unread.popleft()
        result = pending.wait()
        tokens = dict(zip(result.ids, result.tokens, strict=True)) if guides else {}
        for guide in guides:
            if guide.request_id in tokens:
                guide.add(tokens[guide.request_id])

    def _decide(self, rows: dict[Guide, Row], result: StepResult) -> list[Row]:
        """Give the sampler the masks that are ready, and return the other rows."""
        statuses = self._agreement.highest([_status_of(guide) for guide in rows])
        masks = {}
        for (guide, row), status in zip(rows.items(), statuses, strict=True):
            if status == Status.DONE:
                assert guide.mask is not None
                masks[row.index] = guide.mask
                self._waiting.discard(row)
                continue
            self._waiting.add(row)
            if status == Status.RUNNING:
                result.postponed.append(row.request_id)
            else:  # only time can fail one rank and not another
                result.failed[row.request_id] = guide.failure or OVER_BUDGET
        self._sampler.set_masks(masks)
        return [row for row in rows.values() if row in self._waiting]


def _status_of(guide: Guide) -> Status:
    if not guide.is_settled:
        return Status.RUNNING
    return Status.FAILED if guide.failure else Status.DONE
