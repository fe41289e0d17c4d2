"""What a step tells the model of its images: their embeddings, how far their tokens see, and their rotary angles.

With M-RoPE, an image's token has three positions, and its angles are put together in a spare row of the rotary table.
An image takes up fewer positions than tokens, so all text after it is shifted.
"""

import logging
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from octavo_proto.steps import ImageSource, NewRequest
from octavo_runtime.errors import first_line
from octavo_worker.kernels.interface import Batch, ImageRows, Kernels
from octavo_worker.kernels.transfers import upload
from octavo_worker.parallel import collectives
from octavo_worker.step.resources import Resources, ServerFaultError
from octavo_worker.step.rows import ImageRun, Row, Work
from octavo_worker.vision.description import Vision
from octavo_worker.vision.tower import Tower

log = logging.getLogger(__name__)

# The buffer's lines
_SLOTS, _LOOKAHEADS, _SHIFTS = range(3)
_NO_IMAGES = np.array([[-1], [0], [0]], np.int32)


def encode_image(tower: Tower, source: ImageSource) -> Tensor:
    try:
        return tower.load(source)
    except Exception as error:  # whose words are a library's, and not for a client
        log.warning("could not encode an image: %s", first_line(error))
        raise ServerFaultError("the worker could not encode an image, and its log says why") from None


class _Grid:
    """The spare rows at the end of a rotary table."""

    def __init__(self, table: Tensor, first_spare: int, axes: list[int]) -> None:
        self.first_spare = first_spare
        self._table = table
        self._axes = torch.tensor(axes * 2, device=table.device)  # for the cosines, then the sines

    def fill(self, positions: np.ndarray) -> None:
        """`positions` is [tokens, 3]."""
        arrived = upload(torch.empty(positions.shape, dtype=torch.int64, device=self._table.device), positions)
        angles = self._table.gather(0, arrived.index_select(1, self._axes))
        self._table[self.first_spare : self.first_spare + len(angles)] = angles


class ImageInputs:
    def __init__(
        self,
        vision: Vision,
        kernels: Kernels,
        loads: Resources,
        max_tokens: int,
        hidden_size: int,
        rotary_table: Tensor,
        num_positions: int,
    ) -> None:
        self._vision = vision
        self._loads = loads
        self._grid = None
        if vision.wiring.sections:
            self._grid = _Grid(rotary_table, first_spare=num_positions, axes=vision.axes(rotary_table.shape[1] // 2))
        self._staged = np.repeat(_NO_IMAGES, max_tokens, axis=1)
        self._buffer = torch.tensor(self._staged, device=kernels.device)
        self._planes = torch.zeros(
            vision.num_planes, max_tokens, hidden_size, dtype=kernels.dtype, device=kernels.device
        )
        # What the last step left behind
        self._had_images = False
        self._written = slice(0)

    def add(self, row: Row, request: NewRequest, history: Tensor) -> None:
        shift = 0
        for image in request.images:
            planes = self._loads[image.id].result() if ImageSource in self._loads.loaders else None
            for index, start in enumerate(image.starts):
                length = image.run_length
                positions_taken = max(image.columns, length // image.columns) if image.columns else length
                run = ImageRun(
                    start=start,
                    end=start + length,
                    planes=None if planes is None else planes[:, index * length : (index + 1) * length],
                    columns=image.columns,
                    shift_before=shift,
                    shift_after=shift + positions_taken - length,
                )
                shift = run.shift_after
                row.image_runs.append(run)
                if (token := self._vision.token_in_history) is not None:
                    history[row.index, run.start : run.end].fill_(token)

    def stage(self, work: Work) -> None:
        """Before the rows advance."""
        has_images = any(row.image_runs for row, _ in work)
        if not (has_images or self._had_images):
            return
        self._had_images = has_images
        self._staged[:] = _NO_IMAGES
        self._planes[:, self._written].zero_()
        grid_positions: list[np.ndarray] = []
        first_token = 0
        for row, count in work:
            if row.image_runs:
                self._stage_row(row, tokens=slice(first_token, first_token + count), grid_positions=grid_positions)
            first_token += count
        upload(self._buffer, self._staged)
        if self._grid and grid_positions:
            self._grid.fill(np.concatenate(grid_positions))

        self._written = slice(int(self._staged[_SLOTS].max()) + 1)
        for plane in self._planes if self._written.stop else ():
            collectives.from_first_rank(plane[self._written])

    def extend(self, batch: Batch) -> Batch:
        count = len(batch.rows)
        lines = self._buffer[:, :count]
        return replace(
            batch,
            images=ImageRows(slots=lines[_SLOTS], planes=self._planes[:, :count]),
            lookaheads=lines[_LOOKAHEADS] if self._vision.sees_ahead else None,
            rotary_shifts=lines[_SHIFTS] if self._grid else None,
        )

    def _stage_row(self, row: Row, tokens: slice, grid_positions: list[np.ndarray]) -> None:
        offset = tokens.start - row.computed  # from a position to its token in the step
        runs = row.image_runs[-1:] if row.computed >= row.image_runs[-1].end else row.image_runs
        for run in runs:
            self._staged[_SHIFTS, max(run.end + offset, tokens.start) : tokens.stop] = run.shift_after
            positions = np.arange(max(run.start, row.computed), min(run.end, tokens.stop - offset))
            if not len(positions):
                continue
            within = positions - run.start
            places = slice(positions[0] + offset, positions[-1] + offset + 1)
            self._staged[_SLOTS, places] = positions + offset
            self._staged[_LOOKAHEADS, places] = run.end - 1 - positions
            if self._grid and run.columns:
                first_row = self._grid.first_spare + sum(map(len, grid_positions))
                self._staged[_SHIFTS, places] = first_row - positions[0]
                on_grid = np.stack([0 * within, *np.divmod(within, run.columns)], axis=1)
                grid_positions.append(run.start + run.shift_before + on_grid)
            for target, source in zip(self._planes, run.planes, strict=True) if run.planes is not None else ():
                upload(target[places], source[within[0] : within[-1] + 1])
