"""Linear layers and embeddings, on weights in their stored type, packed into panels of 16 outputs."""

import numpy as np
import torch
from torch import Tensor

from octavo_worker.kernels.cpu.bfloat16 import is_paired
from octavo_worker.kernels.cpu.jit import Pointer, callable_from_python, native
from octavo_worker.kernels.cpu.simd import (
    LANES,
    as_integers,
    at,
    float_from_bits,
    lane,
    load,
    store,
    store_within,
    vectors_for,
)
from octavo_worker.kernels.cpu.tiles import TILE_ROWS, multiply
from octavo_worker.kernels.cpu.widening import multiply_widened

_INPUT_BYTES_PER_TASK = 256 * 1024  # a task's rows stay in the second-level cache while panels stream past
_NEAR_INPUTS = 32
_NEAR_PAIRS = 64  # a run that stays in the first-level cache
_FEW_ROWS_OF_PAIRS = 48  # up to so many, memory matters as much as arithmetic


def pack_into(panels: Tensor, first: int, rows: Tensor) -> None:
    """From [outputs, inputs] to [panel, input, lane], starting at output `first`. A pair counts as one input."""
    if panels.dtype == torch.uint32:
        even = torch.nn.functional.pad(rows.bfloat16(), (0, 1)) if rows.shape[1] % 2 else rows.bfloat16()
        pack_into(panels.view(torch.int32), first, even.flatten().view(torch.int32).view(len(rows), -1))
        return
    interleaved = panels.dtype == torch.bfloat16  # see simd.py
    while len(rows):
        panel, start = divmod(first, LANES)
        whole = 0 if start else len(rows) // LANES
        count = whole * LANES or min(LANES - start, len(rows))
        source = rows[:count]
        if whole:
            values = source.to(panels.dtype).contiguous().view(whole, LANES, -1)
            _transpose(_bits(panels[panel : panel + whole]), _bits(values), interleaved)
        else:
            lanes = torch.arange(start, start + count)
            panels[panel, :, lanes % 8 * 2 + lanes // 8 if interleaved else lanes] = source.T
        first += count
        rows = rows[count:]


def _bits(values: Tensor) -> np.ndarray:
    return values.view(torch.int16 if values.itemsize == 2 else torch.int32).numpy()


@callable_from_python
def _transpose(panels: np.ndarray, rows: np.ndarray, interleaved: bool) -> None:
    """From [panel, lane, input] to [panel, input, lane]. torch takes several times as long over such short runs."""
    low, high = (2, 1) if interleaved else (1, LANES // 2)
    for panel in range(len(panels)):
        for column in range(panels.shape[1]):
            for row in range(LANES // 2):
                panels[panel, column, row * low] = rows[panel, row, column]
                panels[panel, column, row * low + high] = rows[panel, row + LANES // 2, column]


def rows_per_task(inputs: int) -> int:
    return min(max(_INPUT_BYTES_PER_TASK // (4 * inputs * TILE_ROWS), 8), 32) * TILE_ROWS


def scratch_floats(inputs: int) -> int:
    """For a panel that is widened."""
    return inputs * LANES


@native
def multiply_panels(
    out: Pointer,
    out_stride: int,
    x: Pointer,
    x_stride: int,
    rows: int,
    panels: Pointer,
    count: int,
    inputs: int,
    accumulate: bool,
    following: Pointer,
    room: Pointer,
) -> None:
    """`count` panels that come from memory, and `following` after them.

    Many rows leave time to fetch all the following panels meanwhile. A few are bound by memory, which is fastest when
    it is read just ahead of its use, so they go through the inputs in short runs.
    """
    if multiply_widened(out, out_stride, x, x_stride, rows, panels, count, inputs, accumulate, following, room):
        return
    step = _NEAR_INPUTS if rows <= TILE_ROWS else inputs
    if is_paired(panels):
        step = _NEAR_PAIRS if TILE_ROWS < rows <= _FEW_ROWS_OF_PAIRS else inputs
        if rows <= TILE_ROWS:  # a single pass needs no runs to fetch just ahead of itself
            following = at(panels, _NEAR_INPUTS * LANES)
    for start in range(0, inputs, step):
        multiply(
            out=out,
            out_stride=out_stride,
            x=at(x, start),
            x_stride=x_stride,
            rows=rows,
            w=at(panels, start * LANES),
            w_step=LANES,
            w_stride=inputs * LANES,
            vectors=count,
            depth=min(step, inputs - start),
            accumulate=accumulate or start > 0,
            upcoming=at(panels, (start + step) * LANES) if start + step < inputs else following,
        )


def linear(
    first: int,
    last: int,
    part: int,
    scratch: Pointer,
    out: Pointer,
    out_stride: int,
    x: Pointer,
    x_stride: int,
    panels: Pointer,
    outputs: int,
    inputs: int,
    bias: Pointer,
    has_bias: int,
    parts: int,
) -> None:
    panel = vectors_for(outputs) * part // parts
    count = vectors_for(outputs) * (part + 1) // parts - panel
    panel_size = inputs * LANES
    target = at(out, first * out_stride + panel * LANES)
    if has_bias:
        for row in range(last - first):
            for column in range(0, count * LANES, LANES):
                store(target, row * out_stride + column, load(bias, panel * LANES + column))
    multiply_panels(
        out=target,
        out_stride=out_stride,
        x=at(x, first * x_stride),
        x_stride=x_stride,
        rows=last - first,
        panels=at(panels, panel * panel_size),
        count=count,
        inputs=inputs,
        accumulate=has_bias != 0,
        following=at(panels, (panel + count) * panel_size),
        room=scratch,
    )


@native
def element(panels: Pointer, width: int, row: int, column: int) -> float:
    if is_paired(panels):
        pair = as_integers(panels)[(row // LANES * ((width + 1) // 2) + column // 2) * LANES + row % LANES]
        value: float = float_from_bits(pair >> column % 2 * 16 << 16)
        return value
    widened: float = lane(load(panels, (row // LANES * width + column) * LANES), row % LANES)
    return widened


def embed(
    first: int,
    last: int,
    part: int,
    scratch: Pointer,
    out: Pointer,
    out_stride: int,
    width: int,
    rows: Pointer,
    positions: Pointer,
    history: Pointer,
    history_stride: int,
    token_panels: Pointer,
    first_token: int,
    num_tokens: int,
    position_panels: Pointer,
    has_position_panels: int,
) -> None:
    """Reads the packed layout, so that a tied embedding and head are one copy."""
    for index in range(first, last):
        position = positions[index]
        token = history[rows[index] * history_stride + position] - first_token
        for column in range(width):
            value = element(token_panels, width, token, column) if 0 <= token < num_tokens else 0.0
            if has_position_panels:
                value += element(position_panels, width, position, column)
            out[index * out_stride + column] = value


def linear_by_head(
    first: int,
    last: int,
    head: int,
    scratch: Pointer,
    out: Pointer,
    out_stride: int,
    x: Pointer,
    x_stride: int,
    panels: Pointer,
    panels_stride: int,
    outputs: int,
    inputs: int,
) -> None:
    """Through scratch, since a product writes whole vectors and the next head may begin within one."""
    padded = vectors_for(outputs) * LANES
    own = at(panels, head * panels_stride)
    multiply_panels(
        out=scratch,
        out_stride=padded,
        x=at(x, first * x_stride + head * inputs),
        x_stride=x_stride,
        rows=last - first,
        panels=own,
        count=vectors_for(outputs),
        inputs=inputs,
        accumulate=False,
        following=at(own, panels_stride),
        room=at(scratch, (last - first) * padded),
    )
    for row in range(first, last):
        target = at(out, row * out_stride + head * outputs)
        for column in range(0, outputs, LANES):
            store_within(target, column, outputs, load(scratch, (row - first) * padded + column))
