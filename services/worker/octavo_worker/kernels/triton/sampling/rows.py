"""A row of logits as the sampler sees it: bounded, masked, biased and penalized.

Biases, stop tokens and penalties touch few tokens. So only those tokens' new values are written, with a bit that marks
each, and the vocabulary is never copied.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from octavo_worker.kernels.sampling_tables import FLOAT_COLUMNS, INTEGER_COLUMNS

_NUM_FLOATS = tl.constexpr(len(FLOAT_COLUMNS))
_TEMPERATURE = tl.constexpr(FLOAT_COLUMNS.index("temperature"))
_TOP_P = tl.constexpr(FLOAT_COLUMNS.index("top_p"))
_MIN_P = tl.constexpr(FLOAT_COLUMNS.index("min_p"))
_REPETITION_PENALTY = tl.constexpr(FLOAT_COLUMNS.index("repetition_penalty"))
_FREQUENCY_PENALTY = tl.constexpr(FLOAT_COLUMNS.index("frequency_penalty"))
_PRESENCE_PENALTY = tl.constexpr(FLOAT_COLUMNS.index("presence_penalty"))

_NUM_INTEGERS = tl.constexpr(len(INTEGER_COLUMNS))
_TOP_K = tl.constexpr(INTEGER_COLUMNS.index("top_k"))
SEED = tl.constexpr(INTEGER_COLUMNS.index("seed"))
_PROMPT_LENGTH = tl.constexpr(INTEGER_COLUMNS.index("prompt_length"))
_MIN_LENGTH = tl.constexpr(INTEGER_COLUMNS.index("min_length"))
_NUM_BIASES = tl.constexpr(INTEGER_COLUMNS.index("num_biases"))
_NUM_STOPS = tl.constexpr(INTEGER_COLUMNS.index("num_stops"))
_VOCAB_LIMIT = tl.constexpr(INTEGER_COLUMNS.index("vocab_limit"))
_IS_MASKED = tl.constexpr(INTEGER_COLUMNS.index("is_masked"))

SLICE = tl.constexpr(4096)  # the tokens that one program takes
BANNED = tl.constexpr(float("-inf"))
INFINITE = tl.constexpr(float("inf"))
PEAK_WEIGHT = tl.constexpr(2**40)  # the weights of 2**22 tokens add up within 63 bits
_LARGEST = tl.constexpr(1e37)  # so that no penalty overflows, and differences stay finite
_LIST_BLOCK = tl.constexpr(1024)  # entries of a history or of a bitmap that are handled at once


class Inputs(NamedTuple):
    """What every kernel of the sampler reads a row from."""

    logits: Tensor
    logits_stride: int
    rows: Tensor
    positions: Tensor
    history: Tensor
    history_stride: int
    floats: Tensor
    integers: Tensor
    masks: Tensor
    guide_rows: Tensor
    has_edits: Tensor  # [rows] int32
    edited_bits: Tensor  # [rows, mask words] int32; valid where the row has edits
    edited_values: Tensor  # [rows, vocabulary] float32; valid where the token's bit is set


class Edits(NamedTuple):
    """Each request's biases and stop tokens."""

    bias_tokens: Tensor
    bias_values: Tensor
    stop_tokens: Tensor
    MAX_BIASES: tl.constexpr
    MAX_STOPS: tl.constexpr


class Row(NamedTuple):
    """Two numbers, and pointers to one row's part of the inputs."""

    table_row: tl.tensor
    length: tl.tensor  # the request's tokens so far; 0 for padding
    logits: tl.tensor
    history: tl.tensor
    floats: tl.tensor
    integers: tl.tensor
    is_guided: tl.tensor
    mask: tl.tensor
    has_edits: tl.tensor
    edited_bits: tl.tensor
    edited_values: tl.tensor


class Curve(NamedTuple):
    """From a logit to its weight."""

    peak: tl.tensor
    inverse_temperature: tl.tensor
    min_p: tl.tensor


@triton.jit
def row_of(inputs: Inputs, index: tl.tensor, VOCAB: tl.constexpr) -> Row:
    table_row = tl.load(inputs.rows + index).to(tl.int64)
    guide_row = tl.load(inputs.guide_rows + index).to(tl.int64)
    return Row(
        table_row=table_row,
        length=tl.load(inputs.positions + index) + 1,
        logits=inputs.logits + index * inputs.logits_stride,
        history=inputs.history + table_row * inputs.history_stride,
        floats=inputs.floats + table_row * _NUM_FLOATS,
        integers=inputs.integers + table_row * _NUM_INTEGERS,
        is_guided=guide_row != 0,
        mask=inputs.masks + tl.where(guide_row != 0, guide_row, table_row) * ((VOCAB + 31) // 32),
        has_edits=inputs.has_edits + index,
        edited_bits=inputs.edited_bits + index * ((VOCAB + 31) // 32),
        edited_values=inputs.edited_values + index * VOCAB,
    )


@triton.jit
def slices_of(index: tl.tensor, VOCAB: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A row's places in a table of [rows, slices], and which of those exist."""
    SLICES: tl.constexpr = (VOCAB + SLICE - 1) // SLICE
    BLOCK: tl.constexpr = triton.next_power_of_2(SLICES)
    return index * SLICES + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < SLICES


@triton.jit
def settings_of(row: Row) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its temperature, top-k and top-p."""
    return tl.load(row.floats + _TEMPERATURE), tl.load(row.integers + _TOP_K), tl.load(row.floats + _TOP_P)


@triton.jit
def give_token(out: tl.tensor, index: tl.tensor, row: Row, token: tl.tensor) -> None:
    tl.store(out + 2 * index, token)
    tl.store(row.history + row.length, token)


@triton.jit
def vocab_limit(row: Row, VOCAB: tl.constexpr) -> tl.tensor:
    limit = tl.load(row.integers + _VOCAB_LIMIT).to(tl.int32)
    return tl.where(limit == 0, VOCAB, tl.minimum(limit, VOCAB))


@triton.jit
def _bounded(value: tl.tensor) -> tl.tensor:
    """Finite, so that every search ends. NaN is banned."""
    return tl.where(value > BANNED, tl.minimum(tl.maximum(value, -_LARGEST), _LARGEST), BANNED)


@triton.jit
def read_unedited(row: Row, tokens: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    return _bounded(tl.load(row.logits + tokens, wanted, BANNED).to(tl.float32))


@triton.jit
def _has_bit(words: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    return ((words >> (tokens & 31)) & 1) != 0


@triton.jit
def tokens_of(part: tl.tensor) -> tl.tensor:
    """A slice is a tile, with a row for each word of a bitmap."""
    return part * SLICE + 32 * tl.arange(0, SLICE // 32)[:, None] + tl.arange(0, 32)[None, :]


@triton.jit
def _read_bits(bitmap: tl.tensor, part: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    words = part * (SLICE // 32) + tl.arange(0, SLICE // 32)[:, None]
    return _has_bit(tl.load(bitmap + words, words < (VOCAB + 31) // 32, 0), tl.arange(0, 32)[None, :])


@triton.jit
def read_slice(row: Row, part: tl.tensor, VOCAB: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The values to sample from, and which of the logits were NaN or +inf."""
    tokens = tokens_of(part)
    logits = tl.load(row.logits + tokens, tokens < VOCAB, BANNED).to(tl.float32)
    exists = tokens < vocab_limit(row, VOCAB)
    is_masked = row.is_guided | (tl.load(row.integers + _IS_MASKED) != 0)
    values = _bounded(logits)
    if tl.load(row.has_edits) != 0:
        is_edited = _read_bits(row.edited_bits, part, VOCAB)
        values = tl.where(is_edited, tl.load(row.edited_values + tokens, is_edited, 0.0), values)
    if is_masked:
        values = tl.where(_read_bits(row.mask, part, VOCAB), values, BANNED)
    return tl.where(exists, values, BANNED), exists & ~(logits < INFINITE)


@triton.jit
def curve_of(row: Row, peak: tl.tensor) -> Curve:
    return Curve(peak, 1 / tl.load(row.floats + _TEMPERATURE), tl.load(row.floats + _MIN_P))


@triton.jit
def weigh(values: tl.tensor, curve: Curve) -> tl.tensor:
    """Unnormalized probabilities. They are integers, so that their sums are the same in any order."""
    is_allowed = values > BANNED
    weights = tl.exp((tl.where(is_allowed, values, curve.peak) - curve.peak) * curve.inverse_temperature)
    return (tl.where(is_allowed & (weights >= curve.min_p), weights, 0.0) * PEAK_WEIGHT).to(tl.int64)


@triton.jit
def tempered(values: tl.tensor, curve: Curve) -> tl.tensor:
    """Divided by the temperature, or banned by min-p."""
    passes = (curve.min_p == 0) | (weigh(values, curve) > 0)
    scaled = tl.minimum(tl.maximum(values * curve.inverse_temperature, -_LARGEST), _LARGEST)
    return tl.where(passes & (values > BANNED), scaled, BANNED)


@triton.jit
def _mark_edited(row: Row, tokens: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Returns which of them were marked already."""
    words = tl.atomic_or(row.edited_bits + (tokens >> 5), 1 << (tokens & 31), wanted, sem="relaxed")
    return wanted & _has_bit(words, tokens)


@triton.jit
def _read_tokens(
    listed: tl.tensor, entries: tl.tensor, size: tl.tensor, VOCAB: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The tokens at some entries of a list, and which of them exist. A draft model may lack some of its target's."""
    tokens = tl.load(listed + entries, entries < size, VOCAB)
    return tokens, tokens < VOCAB


@triton.jit
def _penalize(
    row: Row, counts: tl.tensor, repetition: tl.tensor, frequency: tl.tensor, presence: tl.tensor, VOCAB: tl.constexpr
) -> None:
    """The repetition penalty covers the prompt too, and the other two only the output."""
    prompt_length = tl.load(row.integers + _PROMPT_LENGTH).to(tl.int32)
    lanes = tl.arange(0, _LIST_BLOCK)
    for start in range(0, row.length, _LIST_BLOCK):
        tokens, inside = _read_tokens(row.history, start + lanes, row.length, VOCAB)
        tl.store(counts + tokens, 0, inside)
    tl.debug_barrier()
    for start in range(prompt_length, row.length, _LIST_BLOCK):
        tokens, inside = _read_tokens(row.history, start + lanes, row.length, VOCAB)
        tl.atomic_add(counts + tokens, 1, inside, sem="relaxed")
    tl.debug_barrier()
    for start in range(0, row.length, _LIST_BLOCK):
        tokens, inside = _read_tokens(row.history, start + lanes, row.length, VOCAB)
        count = tl.atomic_xchg(counts + tokens, -1, inside, sem="relaxed")  # of a token's occurrences, one gets it
        ours = inside & (count >= 0)
        value = read_unedited(row, tokens, ours)
        was_edited = _mark_edited(row, tokens, ours)
        value = tl.where(was_edited, tl.load(row.edited_values + tokens, was_edited, 0.0), value)
        scaled = tl.maximum(tl.where(value > 0, value / repetition, value * repetition), -_LARGEST)
        penalized = _bounded(scaled) - frequency * count - tl.where(count > 0, presence, 0.0)
        tl.store(row.edited_values + tokens, tl.where(value > BANNED, penalized, BANNED), ours)


@triton.jit
def write_edits(row: Row, counts: tl.tensor, edits: Edits, VOCAB: tl.constexpr) -> None:
    """Biases, then stop tokens, then penalties. `counts` is scratch, with an integer for each token."""
    num_biases = tl.load(row.integers + _NUM_BIASES)
    is_too_short = row.length < tl.load(row.integers + _MIN_LENGTH)
    num_stops = tl.where(is_too_short, tl.load(row.integers + _NUM_STOPS), 0)
    repetition = tl.load(row.floats + _REPETITION_PENALTY)
    frequency = tl.load(row.floats + _FREQUENCY_PENALTY)
    presence = tl.load(row.floats + _PRESENCE_PENALTY)
    has_penalties = (repetition != 1) | (frequency != 0) | (presence != 0)
    has_edits = (num_biases > 0) | (num_stops > 0) | has_penalties
    tl.store(row.has_edits, has_edits.to(tl.int32))
    if has_edits:
        for start in range(0, (VOCAB + 31) // 32, _LIST_BLOCK):
            words = start + tl.arange(0, _LIST_BLOCK)
            tl.store(row.edited_bits + words, 0, words < (VOCAB + 31) // 32)
        tl.debug_barrier()

        entries = tl.arange(0, edits.MAX_BIASES)
        first = row.table_row * edits.MAX_BIASES
        biased, is_biased = _read_tokens(edits.bias_tokens + first, entries, num_biases, VOCAB)
        biases = tl.load(edits.bias_values + first + entries, is_biased, 0.0)
        tl.store(row.edited_values + biased, read_unedited(row, biased, is_biased) + biases, is_biased)
        _mark_edited(row, biased, is_biased)
        tl.debug_barrier()

        listed = edits.stop_tokens + row.table_row * edits.MAX_STOPS
        stops, is_stop = _read_tokens(listed, tl.arange(0, edits.MAX_STOPS), num_stops, VOCAB)
        tl.store(row.edited_values + stops, BANNED, is_stop)
        _mark_edited(row, stops, is_stop)
        tl.debug_barrier()

        if has_penalties:
            _penalize(row, counts, repetition, frequency, presence, VOCAB)
