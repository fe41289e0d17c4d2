"""What a step tells the recurrent layers: where each request's state is read from, and where it is written.

A state cannot take a token back, so it is kept only up to a row's last sure token. A token that is tried again, after
a late mask, is in the state already.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import torch

from octavo_proto.steps import NewRequest, Snapshot, Step
from octavo_worker.kernels.interface import PAGE, Batch, Run, StateRuns
from octavo_worker.kernels.transfers import upload
from octavo_worker.step.parts import StepPart
from octavo_worker.step.rows import Row, StepPlan, pages_of
from octavo_worker.step.runner import StepContext


class StateInputs(StepPart):
    def __init__(self, context: StepContext) -> None:
        capacity = context.capacity
        device = context.kernels.device
        self._absorbed = [0] * capacity.max_num_seqs  # by row: the tokens in its state
        self._pages_per_block = capacity.block_size // PAGE
        self._first_spare_row = capacity.max_num_seqs
        self._staged_runs = np.zeros((capacity.max_num_seqs, len(Run._fields)), np.int32)
        self._runs = StateRuns(
            pages=context.rows.pages[-1],
            runs=torch.tensor(self._staged_runs, device=device),
            # A run stops after its sure tokens and after its tentative ones. A step has at most a snapshot a row.
            stops=torch.zeros(3 * capacity.max_num_seqs, 2, dtype=torch.int32, device=device),
        )

    def add(self, row: Row, request: NewRequest) -> None:
        self._absorbed[row.index] = request.computed

    def extend(self, batch: Batch) -> Batch:
        return replace(batch, states=self._runs)

    def stage(self, step: Step, plan: StepPlan[Row]) -> None:
        sources = {snapshot.request_id: row for snapshot, row in self._in_spare_rows(step.restores, after=0)}
        snapshots = defaultdict(list)
        for snapshot, spare_row in self._in_spare_rows(step.snapshots, after=len(step.restores)):
            snapshots[snapshot.request_id].append((snapshot.position, spare_row))

        self._staged_runs[:] = 0
        stops: list[tuple[int, int]] = []
        for index, (row, start, tokens) in enumerate(plan.chunks()):
            offset = tokens.start - start  # from a position to its token in the step
            sure = tokens.stop - offset - row.num_tentative
            first_stop = len(stops)
            for position, target in sorted([*snapshots[row.request_id], (sure, row.index)]):
                stops.append((position + offset, target))
            if row.num_tentative:
                stops.append((tokens.stop, -1))
            self._staged_runs[index] = Run(
                first_token=tokens.start,
                source=sources.get(row.request_id, row.index if self._absorbed[row.index] else -1),
                repeats=self._absorbed[row.index] > start,
                first_stop=first_stop,
                end_stop=len(stops),
            )
            self._absorbed[row.index] = sure
        upload(self._runs.runs, self._staged_runs)
        if stops:
            upload(self._runs.stops[: len(stops)], np.array(stops))

    def _in_spare_rows(self, snapshots: list[Snapshot], after: int) -> list[tuple[Snapshot, int]]:
        first = self._first_spare_row + after
        if snapshots:
            pages = [pages_of(snapshot.blocks, self._pages_per_block) for snapshot in snapshots]
            upload(self._runs.pages[first : first + len(snapshots)], np.array(pages))
        return [(snapshot, row) for row, snapshot in enumerate(snapshots, start=first)]
