"""Which rows of a step have their masks in time. The others are postponed, so that a slow mask delays only its own."""

from enum import IntEnum

from octavo_worker.parallel.agreement import Agreement
from octavo_worker.readouts.guides import OVER_BUDGET, Guide
from octavo_worker.readouts.mask_threads import MaskThreads
from octavo_worker.readouts.sampler import Sampler
from octavo_worker.step.results import PendingResult
from octavo_worker.step.rows import Row, Work

# A step waits this long for its quick masks, and not at all for slow ones.
_PATIENCE_SECONDS = 0.005
_PATIENCE_SECONDS_A_MASK = 0.0003
# A step that would otherwise do nothing waits for its first mask, or the engine would send step after step.
_IDLE_SECONDS = 0.02


class _Status(IntEnum):
    """Of a mask. Among ranks the highest counts, so nothing is decided until all have an outcome."""

    READY = 0
    FAILED = 1
    LATE = 2


class Masking:
    """A row's first try for a token always runs the model, since the engine has counted the KV that this writes.

    If its mask is then late, the row is left out of every step until the mask is there.
    """

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._threads = MaskThreads()
        self._agreement = Agreement()
        self._retries: dict[Guide, Row] = {}  # this step's rows that an earlier one postponed

    def before_model(self, work: Work, pending: PendingResult) -> Work:
        """The work without the rows that are still waiting."""
        self._retries = {row.guide: row for row, _ in work if row.is_waiting and row.guide}
        if not self._retries:
            return work
        if len(self._retries) == len(work):
            self._threads.wait_idle(self._retries, count=1, seconds=_IDLE_SECONDS)
        else:
            self._threads.wait(self._retries, count=len(self._retries), seconds=0)  # which calls in a free thread
        self._decide(self._retries, pending)
        return [(row, count) for row, count in work if not row.is_waiting]

    def start_slow_masks(self, sampled: list[Row]) -> None:
        """No step waits for them, so they run beside the model. Every guide must have seen all its tokens."""
        self._threads.start([row.guide for row in sampled if row.guide and row.guide.is_slow])

    def before_sampling(self, work: Work, pending: PendingResult) -> None:
        """Decide for the rows on their first try. Every guide must have seen all its tokens."""
        tries = {row.guide: row for row in pending.sampled if row.guide and row.guide not in self._retries}
        if not tries:
            return
        quick = [guide for guide in tries if not guide.is_slow]
        self._threads.start(tries)
        patience = _PATIENCE_SECONDS + _PATIENCE_SECONDS_A_MASK * len(quick)
        self._threads.wait(quick, count=len(quick), seconds=patience)
        if len(tries) == len(work):
            self._threads.wait_idle(tries, count=1, seconds=_IDLE_SECONDS)
        self._decide(tries, pending)
        for row in tries.values():
            if row.is_waiting:  # it is sampled with the others, and its token is dropped
                row.take_back(1)

    def _decide(self, rows: dict[Guide, Row], pending: PendingResult) -> None:
        statuses = self._agreement.highest([_status_of(guide) for guide in rows])
        masks = {}
        for (guide, row), status in zip(rows.items(), statuses, strict=True):
            row.is_waiting = status != _Status.READY
            if status == _Status.READY:
                assert guide.mask is not None
                masks[row.index] = guide.mask
            elif status == _Status.FAILED:
                # Only time can fail one rank and not another.
                pending.failed[row.request_id] = guide.failure or OVER_BUDGET
            else:
                pending.postponed.append(row.request_id)
        self._sampler.set_masks(masks)


def _status_of(guide: Guide) -> _Status:
    if not guide.is_settled:
        return _Status.LATE
    return _Status.FAILED if guide.failure else _Status.READY
