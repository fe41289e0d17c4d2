"""Images in a step: their embeddings, how far their tokens see, and their rotary angles.

With M-RoPE, an image's token has three positions, and its angles are put together in a spare row of the rotary table.
An image takes up fewer positions than tokens, so all text after it is shifted.
"""

import dataclasses
import logging
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from octavo_proto.steps import ImageSource, NewRequest, Step, WorkerInfo
from octavo_runtime.errors import first_line
from octavo_runtime.images import largest_image
from octavo_worker.kernels.interface import Batch, ImageRows
from octavo_worker.kernels.transfers import upload
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.parallel import collectives
from octavo_worker.settings import WorkerSettings
from octavo_worker.step.parts import StepPart
from octavo_worker.step.resources import Loader, ServerFaultError
from octavo_worker.step.rows import Row, StepPlan
from octavo_worker.step.runner import MakePart, StepContext
from octavo_worker.vision.description import Vision
from octavo_worker.vision.tower import Tower

log = logging.getLogger(__name__)

# The buffer's lines
_IMAGE_TOKENS, _LOOKAHEADS, _SHIFTS = range(3)
_NO_IMAGES = np.array([[-1], [0], [0]], np.int32)


class _ImageRun(NamedTuple):
    """Adjacent tokens of one image."""

    start: int
    end: int
    features: Tensor | None  # their embeddings and then any DeepStack features, which only rank 0 has
    columns: int  # of the grid that they fill; 0 if the model has no positions on a grid
    shift_before: int  # of the text's rotary positions
    shift_after: int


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


def load_tower(vision: Vision, builder: LayerBuilder, threads: int) -> Tower | None:
    """Only rank 0 has one."""
    if builder.shard.rank:
        return None
    kernels = builder.kernels
    own_threads = max(threads // 2, 1)  # the other cores keep the streams going
    return Tower(vision, builder.weights, device=kernels.device, dtype=kernels.dtype, threads=own_threads)


def load_vision(settings: WorkerSettings, vision: Vision, builder: LayerBuilder, tower: Tower | None) -> MakePart:
    """Once the text model is built."""
    grid = None
    if vision.wiring.sections:
        table = next(iter(builder.rotary_tables.values()))
        grid = _Grid(table, first_spare=builder.max_length, axes=vision.axes(table.shape[1] // 2))
    return partial(ImageInputs, vision, tower, grid, int(settings.mm_processor_cache_gb * 2**30))


class ImageInputs(StepPart):
    def __init__(
        self, vision: Vision, tower: Tower | None, grid: _Grid | None, cache_bytes: int, context: StepContext
    ) -> None:
        context.resources.loaders[ImageSource] = Loader.on_thread("images", self._encode)
        self._vision = vision
        self._tower = tower
        self._grid = grid
        self._cache_bytes = cache_bytes
        self._context = context
        self._runs: dict[Row, list[_ImageRun]] = {}  # of the rows that have images
        max_tokens = context.inputs.max_tokens
        self._staged = np.repeat(_NO_IMAGES, max_tokens, axis=1)
        self._buffer = torch.tensor(self._staged, device=context.kernels.device)
        self._features = context.new_hidden(vision.num_features * max_tokens).unflatten(0, (-1, max_tokens))
        # What the last step left behind
        self._had_images = False
        self._written = slice(0)

    def add(self, row: Row, request: NewRequest) -> None:
        shift = 0
        for image in request.images:
            features = self._context.resources[image.id].result()
            for index, start in enumerate(image.starts):
                length = image.run_length
                positions_taken = max(image.columns, length // image.columns) if image.columns else length
                run = _ImageRun(
                    start=start,
                    end=start + length,
                    features=None if features is None else features[:, index * length : (index + 1) * length],
                    columns=image.columns,
                    shift_before=shift,
                    shift_after=shift + positions_taken - length,
                )
                shift = run.shift_after
                self._runs.setdefault(row, []).append(run)
                if (token := self._vision.token_in_history) is not None:
                    self._context.rows.history[row.index, run.start : run.end].fill_(token)

    def release(self, row: Row) -> None:
        self._runs.pop(row, None)

    def stage(self, step: Step, plan: StepPlan[Row]) -> None:
        has_images = not self._runs.keys().isdisjoint(plan.rows)
        if not (has_images or self._had_images):
            return
        self._had_images = has_images
        self._staged[:] = _NO_IMAGES
        self._features[:, self._written].zero_()
        grid_positions: list[np.ndarray] = []
        for row, start, tokens in plan.chunks():
            if runs := self._runs.get(row):
                self._stage_row(runs, start, tokens, grid_positions)
        upload(self._buffer, self._staged)
        if self._grid and grid_positions:
            self._grid.fill(np.concatenate(grid_positions))

        self._written = slice(int(self._staged[_IMAGE_TOKENS].max()) + 1)
        for feature in self._features if self._written.stop else ():
            collectives.from_first_rank(feature[self._written])

    def extend(self, batch: Batch) -> Batch:
        count = len(batch.rows)
        lines = self._buffer[:, :count]
        return dataclasses.replace(
            batch,
            images=ImageRows(lines[_IMAGE_TOKENS], self._features[:, :count]),
            lookaheads=lines[_LOOKAHEADS] if self._vision.sees_ahead else None,
            rotary_shifts=lines[_SHIFTS] if self._grid else None,
        )

    def rehearse(self) -> None:
        if self._tower and self._buffer.is_cuda:
            self._tower.encode(largest_image())

    def describe(self, info: WorkerInfo) -> WorkerInfo:
        image_tokens = self._cache_bytes // self._features[:, 0].nbytes
        capacity = replace(info.capacity, image_tokens=image_tokens, longest_run=self._vision.longest_run)
        if not self._tower:
            return replace(info, capacity=capacity)
        settings_hash = self._vision.processor.settings_hash
        return replace(info, capacity=capacity, image_settings=settings_hash, image_arithmetic=self._tower.arithmetic)

    def _encode(self, source: ImageSource) -> Tensor | None:
        try:
            return self._tower.load(source) if self._tower else None
        except Exception as error:  # whose words are a library's, and not for a client
            log.warning("could not encode an image: %s", first_line(error))
            raise ServerFaultError("the worker could not encode an image, and its log says why") from None

    def _stage_row(self, runs: list[_ImageRun], start: int, tokens: slice, grid_positions: list[np.ndarray]) -> None:
        offset = tokens.start - start  # from a position to its token in the step
        for run in runs[-1:] if start >= runs[-1].end else runs:
            self._staged[_SHIFTS, max(run.end + offset, tokens.start) : tokens.stop] = run.shift_after
            positions = np.arange(max(run.start, start), min(run.end, tokens.stop - offset))
            if not len(positions):
                continue
            within = positions - run.start
            places = slice(positions[0] + offset, positions[-1] + offset + 1)
            self._staged[_IMAGE_TOKENS, places] = positions + offset
            self._staged[_LOOKAHEADS, places] = run.end - 1 - positions
            if self._grid and run.columns:
                first_row = self._grid.first_spare + sum(map(len, grid_positions))
                self._staged[_SHIFTS, places] = first_row - positions[0]
                on_grid = np.stack([0 * within, *np.divmod(within, run.columns)], axis=1)
                grid_positions.append(run.start + run.shift_before + on_grid)
            for target, source in zip(self._features, run.features, strict=True) if run.features is not None else ():
                upload(target[places], source[within[0] : within[-1] + 1])
