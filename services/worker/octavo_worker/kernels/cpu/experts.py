"""Routing, and products on a stack of experts.

A step's slots are sorted by expert, so that an expert's rows are adjacent and its product is an ordinary one. A task is
a few panels of one expert with all of its rows, so each weight comes from memory once. So to the program, a product's
rows are the lines of the table of groups, one to a task.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from octavo_worker.kernels.cpu import quantized
from octavo_worker.kernels.cpu.jit import Pointer, native
from octavo_worker.kernels.cpu.matmul import multiply_panels
from octavo_worker.kernels.cpu.rowwise import sigmoid, softplus
from octavo_worker.kernels.cpu.simd import (
    LANES,
    as_integers,
    at,
    exp,
    first_lanes,
    fma,
    lane,
    load_within,
    splat,
    store_within,
    total,
    vectors_for,
)
from octavo_worker.kernels.cpu.tiles import TILE_VECTORS
from octavo_worker.kernels.interface import Code

# The columns of the table of groups, which has a line for each expert that has slots, and then lines with no rows.
EXPERT, FIRST_ROW, END_ROW = range(GROUP_COLUMNS := 3)

_LARGEST_LOGIT = 1e37  # so that differences stay finite


def route(
    first: int,
    last: int,
    part: int,
    scratch: Pointer,
    experts: Pointer,
    weights: Pointer,
    logits: Pointer,
    logits_stride: int,
    num_experts: int,
    top_k: int,
    renormalize: int,
    first_local: int,
    num_local: int,
    scales: Pointer,
    has_scales: int,
    is_softmax: int,
    is_sqrt_softplus: int,
    biases: Pointer,
    num_groups: int,
    top_groups: int,
    table: Pointer,
    table_rows: int,
    rows: Pointer,
    positions: Pointer,
    history: Pointer,
    history_stride: int,
    routed: Pointer,
    has_routed: int,
) -> None:
    """`scratch` holds what the experts are ranked by."""
    scores = at(scratch, num_experts)
    for token in range(first, last):
        for expert in range(num_experts):
            logit = logits[token * logits_stride + expert]
            scratch[expert] = min(logit, _LARGEST_LOGIT) if logit > -_LARGEST_LOGIT else -_LARGEST_LOGIT  # NaN too
        if not is_softmax:
            for expert in range(num_experts):
                x = splat(scratch[expert])
                scores[expert] = np.sqrt(lane(softplus(x), 0)) if is_sqrt_softplus else lane(sigmoid(x), 0)
                scratch[expert] = 0 if table_rows else scores[expert] + biases[expert]
            _keep_best_groups(scratch, num_experts // num_groups, num_groups, top_groups, at(scores, num_experts))
        if table_rows:
            token_id = history[rows[token] * history_stride + max(positions[token], 0)]
            for slot in range(top_k):
                named = int(table[min(max(token_id, 0), table_rows - 1) * top_k + slot])
                scratch[named] += 1
                if has_routed:  # the row itself, since it may repeat an expert
                    routed[token * top_k + slot] = named
            for expert in range(num_experts):
                scores[expert] *= scratch[expert]
        own_weights = at(weights, token * top_k)
        for slot in range(top_k):
            best = _best(scratch, num_experts)
            own_weights[slot] = scratch[best] if is_softmax else scores[best]
            scratch[best] = -np.inf
            if has_routed and not table_rows:
                routed[token * top_k + slot] = best
            local = best - first_local
            experts[token * top_k + slot] = local if 0 <= local < num_local else -1
        if is_softmax:
            peak = own_weights[0]
            mass = _exponentiate(own_weights, top_k, peak)
            if not renormalize:
                mass += _exponentiate(scratch, num_experts, peak)  # of the experts that were not chosen
        else:
            mass = _total_weight(own_weights, top_k if renormalize else 0)
        for slot in range(top_k):
            own_weights[slot] /= mass
            local = experts[token * top_k + slot]
            if has_scales and local >= 0:
                own_weights[slot] *= scales[first_local + local]


@native
def _keep_best_groups(scores: Pointer, size: int, count: int, kept: int, of_groups: Pointer) -> None:
    """A group counts by its two best scores. Those of the other groups become the lowest."""
    if kept == count:
        return
    for group in range(count):
        own = at(scores, group * size)
        best = _best(own, size)
        highest = own[best]
        own[best] = -np.inf
        of_groups[group] = highest + own[_best(own, size)]
        own[best] = highest
    for _ in range(kept):
        of_groups[_best(of_groups, count)] = -np.inf
    for expert in range(count * size):
        if of_groups[expert // size] != -np.inf:
            scores[expert] = -_LARGEST_LOGIT


@native
def _total_weight(weights: Pointer, count: int) -> float:
    """Never 0, and 1 for no weights. It stays in float32, as the softmax's does."""
    result: float = lane(splat(1e-20 if count else 1.0), 0)
    for index in range(count):
        result += weights[index]
    return result


@native
def _best(logits: Pointer, count: int) -> int:
    """Of equal ones, the first."""
    best = 0
    highest = logits[0]
    for index in range(1, count):
        if logits[index] > highest:
            best = index
            highest = logits[index]
    return best


@native
def _exponentiate(values: Pointer, count: int, peak: float) -> float:
    """In place. Returns their sum."""
    sums = splat(0)
    for column in range(0, count, LANES):
        powers = first_lanes(count - column, exp(load_within(values, column, count) - splat(peak)), splat(0))
        store_within(values, column, count, powers)
        sums = sums + powers
    mass: float = total(sums)
    return mass


def sort_slots(
    first: int,
    last: int,
    part: int,
    scratch: Pointer,
    groups: Pointer,
    places: Pointer,
    experts: Pointer,
    num_local: int,
) -> None:
    """A counting sort, in one task. A slot's place is its row among the sorted ones, or -1."""
    counts = as_integers(scratch)
    for expert in range(num_local):
        counts[expert] = 0
    for slot in range(first, last):
        if experts[slot] >= 0:
            counts[experts[slot]] += 1

    for index in range((num_local + 1) * GROUP_COLUMNS):
        groups[index] = 0
    next_rows = at(counts, num_local)
    group = groups
    row = 0
    for expert in range(num_local):
        next_rows[expert] = row
        if counts[expert]:
            group[EXPERT] = expert
            group[FIRST_ROW] = row
            row += counts[expert]
            group[END_ROW] = row
            group = at(group, GROUP_COLUMNS)

    for slot in range(first, last):
        expert = experts[slot]
        places[slot] = next_rows[expert] if expert >= 0 else -1
        if expert >= 0:
            next_rows[expert] += 1


def spread(
    first: int,
    last: int,
    part: int,
    scratch: Pointer,
    out: Pointer,
    out_stride: int,
    x: Pointer,
    x_stride: int,
    width: int,
    by_slot: int,
    top_k: int,
    experts: Pointer,
    places: Pointer,
    order: Pointer,
    has_order: int,
) -> None:
    """Copy each slot's input to its sorted row, with the columns in its expert's order."""
    for slot in range(first, last):
        place = places[slot]
        if place < 0:
            continue
        source = at(x, (place if by_slot else slot // top_k) * x_stride)
        target = at(out, place * out_stride)
        if has_order:
            inputs = at(as_integers(order), experts[slot] * width)
            for column in range(width):
                target[column] = source[inputs[column]] if inputs[column] >= 0 else 0.0
        else:
            for column in range(0, width, LANES):
                store_within(target, column, width, load_within(source, column, width))


def linear(
    first: int,
    last: int,
    part: int,
    scratch: Pointer,
    out: Pointer,
    out_stride: int,
    x: Pointer,
    x_stride: int,
    groups: Pointer,
    panels: Pointer,
    panels_stride: int,
    outputs: int,
    inputs: int,
) -> None:
    group = at(groups, first * GROUP_COLUMNS)
    panel = part * TILE_VECTORS
    count = min(TILE_VECTORS, vectors_for(outputs) - panel)
    panel_size = inputs * LANES
    weights = at(panels, group[EXPERT] * panels_stride + panel * panel_size)
    following = at(weights, count * panel_size)
    if panel + count == vectors_for(outputs):
        following = at(panels, group[GROUP_COLUMNS + EXPERT] * panels_stride)
    row = group[FIRST_ROW]
    if row < group[END_ROW]:
        multiply_panels(
            out=at(out, row * out_stride + panel * LANES),
            out_stride=out_stride,
            x=at(x, row * x_stride),
            x_stride=x_stride,
            rows=group[END_ROW] - row,
            panels=weights,
            count=count,
            inputs=inputs,
            accumulate=False,
            following=following,
            room=scratch,
        )


@cache
def quantized_linear_for(kind: Code) -> Callable[..., None]:
    code = int(kind)

    def quantized_linear(
        first: int,
        last: int,
        part: int,
        scratch: Pointer,
        out: Pointer,
        out_stride: int,
        x: Pointer,
        x_stride: int,
        groups: Pointer,
        words: Pointer,
        words_stride: int,
        scales: Pointer,
        scales_stride: int,
        outputs: int,
        columns: int,
        group_size: int,
    ) -> None:
        """`x` is what `quantized.prepare_for(kind)` made."""
        group = at(groups, first * GROUP_COLUMNS)
        if group[FIRST_ROW] == group[END_ROW]:
            return
        quantized.multiply_codes(
            code=code,
            out=at(out, group[FIRST_ROW] * out_stride),
            out_stride=out_stride,
            x=at(x, group[FIRST_ROW] * x_stride),
            x_stride=x_stride,
            rows=group[END_ROW] - group[FIRST_ROW],
            words=at(words, group[EXPERT] * words_stride),
            scales=at(scales, group[EXPERT] * scales_stride),
            part=part,
            outputs=outputs,
            columns=columns,
            group_size=group_size,
            bias=scratch,
            has_bias=False,
            scratch=scratch,
        )

    return quantized_linear


def add_biases(
    first: int,
    last: int,
    part: int,
    scratch: Pointer,
    slots: Pointer,
    slots_stride: int,
    width: int,
    biases: Pointer,
    experts: Pointer,
    places: Pointer,
) -> None:
    for slot in range(first, last):
        if places[slot] >= 0:
            row = at(slots, places[slot] * slots_stride)
            bias = at(biases, experts[slot] * width)
            for column in range(0, width, LANES):
                store_within(row, column, width, load_within(row, column, width) + load_within(bias, column, width))


def combine(
    first: int,
    last: int,
    part: int,
    scratch: Pointer,
    out: Pointer,
    out_stride: int,
    slots: Pointer,
    slots_stride: int,
    width: int,
    top_k: int,
    places: Pointer,
    weights: Pointer,
) -> None:
    for token in range(first, last):
        for column in range(0, width, LANES):
            sums = splat(0)
            for slot in range(token * top_k, (token + 1) * top_k):
                if places[slot] >= 0:
                    value = load_within(at(slots, places[slot] * slots_stride), column, width)
                    sums = fma(value, splat(weights[slot]), sums)
            store_within(at(out, token * out_stride), column, width, sums)
