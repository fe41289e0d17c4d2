"""Running the model for one step after another."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from octavo_proto.steps import Capacity, NewRequest, Sampling, Step, WorkerInfo
from octavo_worker.kernels.backend import Kernels
from octavo_worker.kernels.interface import Results
from octavo_worker.kernels.transfers import Event
from octavo_worker.layers.decoder import Model
from octavo_worker.models.base import ModelConfig
from octavo_worker.step.inputs import StepInputs
from octavo_worker.step.parts import PendingResult, Readout, StepPart
from octavo_worker.step.resources import Resources
from octavo_worker.step.rows import RequestRows, plan_step


@dataclass
class StepContext:
    """What a runner shares with its parts."""

    model: Model
    config: ModelConfig
    kernels: Kernels
    capacity: Capacity

    def __post_init__(self) -> None:
        self.resources = Resources()
        self.rows = RequestRows(self.capacity, self.kernels.device)
        max_tokens = self.capacity.max_num_batched_tokens
        self.inputs = StepInputs(self.rows.history, self.rows.pages, max_tokens, tile_sizes=self.model.tile_sizes)

    def new_hidden(self, num_tokens: int) -> Tensor:
        """A buffer for hidden states."""
        return torch.zeros(num_tokens, self.config.hidden_size, dtype=self.kernels.dtype, device=self.kernels.device)


MakePart = Callable[[StepContext], StepPart]  # on a GPU, a runner is made twice: first only to measure its memory


class Runner:
    """Runs steps: all scheduled tokens as one flat batch. Whatever else a step does, its parts do, in their order."""

    def __init__(self, context: StepContext, parts: Sequence[StepPart], readout: Readout) -> None:
        self.context = context
        self.resources = context.resources
        self.parts = [*parts, readout]
        self.readout = readout
        self._forward = context.kernels.record(self._run_model, max_rows=context.inputs.max_tokens)
        for part in self.parts:
            self._forward = part.wrap(self._forward, unrecorded=self._run_model)

    def add_first(self, part: StepPart) -> None:
        """For a part that needs the final KV pool. The forward pass is recorded by then, so it cannot change that."""
        assert type(part).extend is StepPart.extend and type(part).wrap is StepPart.wrap
        self.parts.insert(0, part)

    def launch(self, step: Step) -> PendingResult:
        """Give the device a step. On a GPU, this returns before the step has run."""
        self._update_rows(step)
        rows = self.context.rows.by_id
        work = {rows[request_id]: count for request_id, count in step.counts.items()}
        pending = PendingResult()
        for part in self.parts:
            part.prepare(step, work, pending)

        plan = plan_step(work)
        for part in self.parts[:-1]:
            part.stage(step, plan)
        self.context.inputs.stage(plan)
        self.readout.stage(step, plan)  # which may correct those inputs
        if plan.num_tokens:
            (hidden,) = self._forward(plan.num_tokens)
            for part in self.parts:
                part.read(plan, hidden, pending)
        pending.end = Event(self.context.kernels.device)
        plan.advance()
        return pending

    def reset(self) -> None:
        """Forget all requests and resources."""
        self._update_rows(Step(released=list(self.context.rows.by_id)))
        self.resources.reset()
        for part in self.parts:
            part.reset()

    def describe(self, info: WorkerInfo) -> WorkerInfo:
        for part in self.parts:
            info = part.describe(info)
        return info

    def warm_up(self, largest: bool) -> None:
        """Run every kernel, so that none is compiled while a request waits. The largest step shows the peak memory."""
        capacity = self.context.capacity
        request_ids = range(min(capacity.max_num_seqs, capacity.max_num_batched_tokens) if largest else 1)
        if largest:
            for part in self.parts:
                part.rehearse()
            self._forward(capacity.max_num_batched_tokens)  # all padding
        blocks = [[cache_group] for cache_group in range(len(capacity.groups))]
        sampling = Sampling(logprobs=1)
        requests = [
            NewRequest(id=each, tokens=[0], prompt_length=1, computed=0, blocks=blocks, sampling=sampling, max_length=2)
            for each in request_ids
        ]
        self.launch(Step(new=requests, counts=dict.fromkeys(request_ids, 1))).wait()
        self.reset()

    def _update_rows(self, step: Step) -> None:
        rows = self.context.rows
        for row in map(rows.release, step.released):
            for part in self.parts:
                part.release(row)
        new_rows = [rows.add(request) for request in step.new]
        for request_id, blocks in step.new_blocks.items():
            rows.extend(request_id, blocks)
        for row, request in zip(new_rows, step.new, strict=True):
            for part in self.parts:
                part.add(row, request)

    def _run_model(self, count: int) -> Results:
        batch = self.context.inputs.tokens(count)
        for part in self.parts:
            batch = part.extend(batch)
        hidden = self.context.model(batch)
        self.readout.keep(hidden)
        return (hidden,)
