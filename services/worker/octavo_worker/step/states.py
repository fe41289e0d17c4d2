"""What a step tells the recurrent layers: where each request's state is read from, and where it is written.

A state cannot take a token back. So it is kept only up to a row's last sure token, and the guesses that prove right are
computed again in the row's next step. A token that is tried again, after a late mask, is in the state already.
"""

from collections import defaultdict

import numpy as np
import torch

from octavo_proto.steps import Capacity, Snapshot, Step
from octavo_worker.kernels.interface import PAGE
from octavo_worker.kernels.recurrence import Run, StateRuns
from octavo_worker.kernels.transfers import upload
from octavo_worker.step.rows import RequestRows, Work, pages_of


class StateInputs:
    def __init__(self, tables: RequestRows, capacity: Capacity, device: torch.device) -> None:
        self._pages_per_block = capacity.block_size // PAGE
        self._first_spare_row = capacity.max_num_seqs
        self._staged_runs = np.zeros((capacity.max_num_seqs, len(Run._fields)), np.int32)
        self.runs = StateRuns(
            pages=tables.pages[-1],
            runs=torch.tensor(self._staged_runs, device=device),
            # A run stops after its sure tokens and after its guesses. A step has as many snapshots as rows, at most.
            stops=torch.zeros(3 * capacity.max_num_seqs, 2, dtype=torch.int32, device=device),
        )

    def stage(self, work: Work, step: Step) -> None:
        """Before the rows advance."""
        sources = {snapshot.request_id: row for snapshot, row in self._in_spare_rows(step.restores, after=0)}
        snapshots = defaultdict(list)
        for snapshot, spare_row in self._in_spare_rows(step.snapshots, after=len(step.restores)):
            snapshots[snapshot.request_id].append((snapshot.position, spare_row))

        self._staged_runs[:] = 0
        stops: list[tuple[int, int]] = []
        first_token = 0
        for index, (row, count) in enumerate(work):
            end = row.computed + count
            sure = end - row.num_guesses
            own = sorted([*snapshots[row.request_id], (sure, row.index)]) + ([(end, -1)] if row.num_guesses else [])
            self._staged_runs[index] = Run(
                first_token=first_token,
                source=sources.get(row.request_id, row.index if row.absorbed else -1),
                repeats=row.absorbed > row.computed,
                first_stop=len(stops),
                end_stop=len(stops) + len(own),
            )
            stops += [(first_token + position - row.computed, target) for position, target in own]
            first_token += count
            row.absorbed = sure
        upload(self.runs.runs, self._staged_runs)
        if stops:
            upload(self.runs.stops[: len(stops)], np.array(stops))

    def _in_spare_rows(self, snapshots: list[Snapshot], after: int) -> list[tuple[Snapshot, int]]:
        first = self._first_spare_row + after
        if snapshots:
            pages = [pages_of(snapshot.blocks, self._pages_per_block) for snapshot in snapshots]
            upload(self.runs.pages[first : first + len(snapshots)], np.array(pages))
        return [(snapshot, row) for row, snapshot in enumerate(snapshots, start=first)]
