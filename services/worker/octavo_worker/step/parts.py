"""How a feature takes part in the runner's steps."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from octavo_proto.steps import NewRequest, Step, StepResult, WorkerInfo
from octavo_worker.kernels.interface import Batch, Recordable
from octavo_worker.kernels.transfers import Event
from octavo_worker.step.rows import Row, StepPlan

Work = dict[Row, int]  # a step's rows, and how many tokens of each it computes


@dataclass
class PendingResult:
    """A step that the device may still be running."""

    result: StepResult = field(default_factory=StepResult)  # what is known of it so far
    # Each waits for some tensors from the device, and adds them to the result.
    readers: list[Callable[[StepResult], None]] = field(default_factory=list)
    end: Event | None = None  # also of a step that samples nothing, or the engine would run far ahead of the device

    def is_ready(self) -> bool:
        return self.end is not None and self.end.is_done()

    def wait(self) -> StepResult:
        while self.readers:
            self.readers.pop(0)(self.result)
        return self.result


class StepPart:
    """A part overrides the hooks that it needs. The first five run in each step, in this order."""

    def release(self, row: Row) -> None:
        """The request has ended or been preempted."""

    def add(self, row: Row, request: NewRequest) -> None:
        """The request starts or resumes."""

    def prepare(self, step: Step, work: Work, pending: PendingResult) -> None:
        """Before the plan is made, so it may still take rows out of `work` or give them more tokens."""

    def stage(self, step: Step, plan: StepPlan[Row]) -> None:
        """Upload what the forward pass needs, into buffers that never move."""

    def read(self, plan: StepPlan[Row], hidden: Tensor, pending: PendingResult) -> None:
        """The forward pass has been launched, and `hidden` will hold its result. A step with no tokens skips this."""

    def extend(self, batch: Batch) -> Batch:
        """Show the model the staged buffers. This is recorded, so it must do the same for every step."""
        return batch

    def wrap(self, forward: Recordable, unrecorded: Recordable) -> Recordable:
        """For a part that makes another recording of the forward pass, and chooses between the two."""
        return forward

    def rehearse(self) -> None:
        """Take the most memory that it ever will, so that this counts before the KV pool is sized."""

    def describe(self, info: WorkerInfo) -> WorkerInfo:
        """Add what an engine must know of it."""
        return info

    def reset(self) -> None:
        """Another engine has attached, or a command has emptied the KV cache, and all rows have been released."""

    def note_weights(self, weights_hash: str) -> None:
        """Right after a `reset`: the model has these weights, which may be new."""


class Readout(StepPart):
    """The last part, which turns hidden states into answers: tokens or vectors."""

    def keep(self, hidden: Tensor) -> None:
        """At the end of the forward pass, within its recording."""


def fail_as_not_finite(result: StepResult, request_id: int, what: str) -> None:
    if request_id not in result.model_faults:
        causes = "its weights are damaged, or its activations overflow its --dtype"
        result.failed[request_id] = f"the model computed {what} NaN or infinite: {causes}"
        result.model_faults.append(request_id)
