"""What a step tells the recurrent layers: where each request's state is read from, and where it is written.

A state is kept up to a row's last sure token, and its draft tokens wait in the layers' logs until its next run. The
kernels see from that run's first position how many were accepted, so the host need not know.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import torch

from octavo_proto.steps import Snapshot, Step
from octavo_worker.kernels.interface import PAGE, Batch, Run, StateRuns
from octavo_worker.kernels.transfers import upload
from octavo_worker.layers.decoder import RecurrentState
from octavo_worker.step.parts import StepPart
from octavo_worker.step.rows import Row, StepPlan, pages_of
from octavo_worker.step.runner import StepContext


class StateInputs(StepPart):
    def __init__(self, context: StepContext, most_tentative: int) -> None:
        """`most_tentative` bounds the sum over all rows, with those that sit a step out."""
        capacity = context.capacity
        device = context.kernels.device
        num_slots = max(2 * most_tentative, 1)  # a step reads the last drafts while it writes its own
        for state in context.model.caches:
            if isinstance(state, RecurrentState):
                state.log = torch.empty(num_slots, state.log_width, dtype=context.kernels.dtype, device=device)
        self._free_slots = list(range(num_slots))  # the last used come first, so a CPU touches little of the logs
        self._logged: dict[Row, list[int]] = {}  # the slots of each row's last draft
        self._pages_per_block = capacity.block_size // PAGE
        self._first_spare_row = capacity.max_num_seqs
        self._staged_runs = np.zeros((capacity.max_num_seqs, len(Run._fields)), np.int32)
        self._runs = StateRuns(
            pages=context.rows.pages[-1],
            runs=torch.tensor(self._staged_runs, device=device),
            # A run stops after its sure tokens and after its tentative ones. A step has at most a snapshot a row.
            stops=torch.zeros(3 * capacity.max_num_seqs, 2, dtype=torch.int32, device=device),
            slots=torch.zeros(num_slots, dtype=torch.int32, device=device),
            slot_positions=torch.zeros(num_slots, dtype=torch.int32, device=device),
            longest_draft=capacity.max_draft_tokens,
        )

    def release(self, row: Row) -> None:
        self._free_slots += self._logged.pop(row, ())

    def extend(self, batch: Batch) -> Batch:
        return replace(batch, states=self._runs)

    def stage(self, step: Step, plan: StepPlan[Row]) -> None:
        sources = {snapshot.request_id: row for snapshot, row in self._in_spare_rows(step.restores, after=0)}
        snapshots = defaultdict(list)
        for snapshot, spare_row in self._in_spare_rows(step.snapshots, after=len(step.restores)):
            snapshots[snapshot.request_id].append((snapshot.position, spare_row))

        self._staged_runs[:] = 0
        stops: list[tuple[int, int]] = []
        read: list[int] = []  # slots
        written: list[int] = []
        num_read = sum(len(self._logged.get(row, ())) for row in plan.rows) if self._logged else 0
        for index, (row, start, tokens) in enumerate(plan.chunks()):
            offset = tokens.start - start  # from a position to its token in the step
            sure = tokens.stop - offset - row.num_tentative
            first_stop = len(stops)
            for position, target in sorted([*snapshots[row.request_id], (sure, row.index)]):
                stops.append((position + offset, target))
            logged = self._logged.pop(row, ())
            self._staged_runs[index] = Run(
                first_token=tokens.start,
                source=sources.get(row.request_id, row.index if start or row.is_retry else -1),
                repeats=row.is_retry,
                first_stop=first_stop,
                end_stop=len(stops) + bool(row.num_tentative),
                first_logged=len(read),
                num_logged=len(logged),
                first_drafted=num_read + len(written),
                num_drafted=row.num_tentative,
            )
            read += logged
            if row.num_tentative:
                stops.append((tokens.stop, -1))
                self._logged[row] = [self._free_slots.pop() for _ in range(row.num_tentative)]
                written += self._logged[row]
        self._free_slots += read
        if slots := read + written:
            upload(self._runs.slots[: len(slots)], np.array(slots))
        upload(self._runs.runs, self._staged_runs)
        if stops:
            upload(self._runs.stops[: len(stops)], np.array(stops))

    def _in_spare_rows(self, snapshots: list[Snapshot], after: int) -> list[tuple[Snapshot, int]]:
        first = self._first_spare_row + after
        if snapshots:
            pages = [pages_of(snapshot.blocks, self._pages_per_block) for snapshot in snapshots]
            upload(self._runs.pages[first : first + len(snapshots)], np.array(pages))
        return [(snapshot, row) for row, snapshot in enumerate(snapshots, start=first)]
