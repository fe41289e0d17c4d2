"""Sampling and logprobs, a row to a program, with no sort of the vocabulary. The noise is the CPU kernels'."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from octavo_worker.kernels.interface import Batch, TokenLogprobs
from octavo_worker.kernels.sampling_tables import FLOAT_COLUMNS, INTEGER_COLUMNS, SamplingTables

_NUM_FLOATS = tl.constexpr(len(FLOAT_COLUMNS))
_TEMPERATURE = tl.constexpr(FLOAT_COLUMNS.index("temperature"))
_TOP_P = tl.constexpr(FLOAT_COLUMNS.index("top_p"))
_MIN_P = tl.constexpr(FLOAT_COLUMNS.index("min_p"))
_REPETITION_PENALTY = tl.constexpr(FLOAT_COLUMNS.index("repetition_penalty"))
_FREQUENCY_PENALTY = tl.constexpr(FLOAT_COLUMNS.index("frequency_penalty"))
_PRESENCE_PENALTY = tl.constexpr(FLOAT_COLUMNS.index("presence_penalty"))

_NUM_INTEGERS = tl.constexpr(len(INTEGER_COLUMNS))
_TOP_K = tl.constexpr(INTEGER_COLUMNS.index("top_k"))
_SEED = tl.constexpr(INTEGER_COLUMNS.index("seed"))
_PROMPT_LENGTH = tl.constexpr(INTEGER_COLUMNS.index("prompt_length"))
_MIN_LENGTH = tl.constexpr(INTEGER_COLUMNS.index("min_length"))
_NUM_BIASES = tl.constexpr(INTEGER_COLUMNS.index("num_biases"))
_NUM_STOPS = tl.constexpr(INTEGER_COLUMNS.index("num_stops"))
_VOCAB_LIMIT = tl.constexpr(INTEGER_COLUMNS.index("vocab_limit"))
_IS_MASKED = tl.constexpr(INTEGER_COLUMNS.index("is_masked"))

_BANNED = tl.constexpr(float("-inf"))
_INFINITE = tl.constexpr(float("inf"))
_LARGEST = tl.constexpr(1e37)  # so that no penalty overflows, and differences stay finite
_LIST_BLOCK = tl.constexpr(1024)  # tokens of a request's history that are handled at once
_VOCAB_BLOCK = 8192  # logits


def _vocab_warps(block: int) -> int:
    return max(block // 512, 4)


def sample(logits: Tensor, batch: Batch, tables: SamplingTables) -> Tensor:
    rows, vocab = logits.shape
    block = min(next_power_of_2(vocab), _VOCAB_BLOCK)
    padded = cdiv(vocab, block) * block
    out = logits.new_empty(rows, 2, dtype=torch.int32)
    sample_rows[(rows,)](
        out=out,
        all_values=logits.new_empty(rows, padded, dtype=torch.float32),  # scratch
        all_counts=logits.new_empty(rows, padded, dtype=torch.int32),  # scratch
        logits=logits,
        logits_stride=logits.stride(0),
        rows=batch.rows,
        positions=batch.positions,
        history=batch.history,
        history_stride=batch.history.stride(0),
        all_floats=tables.floats,
        all_integers=tables.integers,
        bias_tokens=tables.bias_tokens,
        bias_values=tables.bias_values,
        stop_tokens=tables.stop_tokens,
        masks=tables.masks,
        MAX_BIASES=tables.bias_tokens.shape[1],
        MAX_STOPS=tables.stop_tokens.shape[1],
        VOCAB=vocab,
        PADDED=padded,
        BLOCK=block,
        num_warps=_vocab_warps(block),
    )
    return out


def logprobs(logits: Tensor, tokens: Tensor, count: int) -> TokenLogprobs:
    rows, vocab = logits.shape
    block = min(next_power_of_2(vocab), _VOCAB_BLOCK)
    normalizers = logits.new_empty(rows, 1, dtype=torch.float32)
    ranks = logits.new_empty(rows, dtype=torch.int32)
    order_keys = logits.new_empty(rows, vocab, dtype=torch.int64)
    normalize_and_rank[(rows,)](
        normalizers=normalizers,
        ranks=ranks,
        order_keys=order_keys,
        logits=logits,
        tokens=tokens,
        VOCAB=vocab,
        BLOCK=block,
        num_warps=_vocab_warps(block),
    )
    top_tokens = order_keys.topk(count).indices
    wanted = torch.cat([tokens[:, None].long(), top_tokens], dim=1)
    found = logits.gather(1, wanted).float() - normalizers
    return TokenLogprobs(logprobs=found[:, 0], ranks=ranks, top_tokens=top_tokens, top_logprobs=found[:, 1:])


@triton.jit
def _mixed(state: tl.tensor) -> tl.tensor:
    """SplitMix64's finalizer."""
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
    state = (state ^ (state >> 27)) * 0x94D049BB133111EB
    return state ^ (state >> 31)


@triton.jit
def _uniform(seed: tl.tensor, position: tl.tensor) -> tl.tensor:
    bits = _mixed(_mixed(seed.to(tl.uint64, bitcast=True)) + position.to(tl.uint64) * 0x9E3779B97F4A7C15)
    return (bits >> 11).to(tl.float64) / 9007199254740992


@triton.jit
def _bounded(value: tl.tensor) -> tl.tensor:
    """Finite, so that every search below ends. NaN is banned."""
    return tl.where(value > _BANNED, tl.minimum(tl.maximum(value, -_LARGEST), _LARGEST), _BANNED)


@triton.jit
def _penalize(
    values: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    prompt_length: tl.tensor,
    floats: tl.tensor,
) -> None:
    """The repetition penalty covers the prompt too, and the other two only the output. `counts` is scratch."""
    repetition = tl.load(floats + _REPETITION_PENALTY)
    frequency = tl.load(floats + _FREQUENCY_PENALTY)
    presence = tl.load(floats + _PRESENCE_PENALTY)
    lanes = tl.arange(0, _LIST_BLOCK)
    if (repetition != 1) | (frequency != 0) | (presence != 0):
        for start in range(0, length, _LIST_BLOCK):
            inside = start + lanes < length
            tl.store(counts + tl.load(tokens + start + lanes, inside, 0), 0, inside)
        tl.debug_barrier()
        for start in range(prompt_length, length, _LIST_BLOCK):
            inside = start + lanes < length
            tl.atomic_add(counts + tl.load(tokens + start + lanes, inside, 0), 1, inside)
        tl.debug_barrier()
        for start in range(0, length, _LIST_BLOCK):
            inside = start + lanes < length
            token = tl.load(tokens + start + lanes, inside, 0)
            count = tl.atomic_xchg(counts + token, -1, inside)  # of a token's occurrences, one gets its count
            ours = inside & (count >= 0)
            value = tl.load(values + token, ours, 0.0)
            scaled = tl.maximum(tl.where(value > 0, value / repetition, value * repetition), -_LARGEST)
            penalized = _bounded(scaled) - frequency * count - tl.where(count > 0, presence, 0.0)
            tl.store(values + token, penalized, ours & (value > _BANNED))
        tl.debug_barrier()


@triton.jit
def _extremes(values: tl.tensor, PADDED: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The lowest value that is not banned, the highest, and the first token that has the highest."""
    lanes = tl.arange(0, BLOCK)
    lows = tl.full((BLOCK,), _LARGEST, tl.float32)
    peaks = tl.full((BLOCK,), _BANNED, tl.float32)
    best = lanes
    for start in range(0, PADDED, BLOCK):
        value = tl.load(values + start + lanes)
        lows = tl.minimum(lows, tl.where(value > _BANNED, value, _LARGEST))
        best = tl.where(value > peaks, start + lanes, best)
        peaks = tl.maximum(peaks, value)
    peak = tl.max(peaks)
    return tl.min(lows), peak, tl.min(tl.where(peaks == peak, best, PADDED))


@triton.jit
def _weights(value: tl.tensor, floor: tl.tensor, curve: tl.tuple) -> tl.tensor:
    """Unnormalized probabilities, of which the largest is 1. A logit below `floor` weighs nothing."""
    peak, inverse_temperature, min_p = curve
    weights = tl.exp((tl.maximum(value, floor) - peak) * inverse_temperature)
    return tl.where((value >= floor) & (weights >= min_p), weights, 0.0)


@triton.jit
def _mass(values: tl.tensor, floor: tl.tensor, curve: tl.tuple, PADDED: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, PADDED, BLOCK):
        sums += _weights(tl.load(values + start + tl.arange(0, BLOCK)), floor, curve)
    return tl.sum(sums)


@triton.jit
def _highest_floor(
    values: tl.tensor,
    low: tl.tensor,
    wanted: tl.tensor,
    curve: tl.tuple,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The highest value, from `low` up, that keeps `wanted` of the mass. Each bound moves to a value that occurs."""
    high = curve[0]
    while low < high:
        middle = low * 0.5 + high * 0.5
        middle = tl.where((middle > low) & (middle <= high), middle, high)
        sums = tl.zeros((BLOCK,), tl.float32)
        # The nearest values on each side of the middle.
        above = sums + high
        below = sums + low
        for start in range(0, PADDED, BLOCK):
            value = tl.load(values + start + tl.arange(0, BLOCK))
            sums += _weights(value, middle, curve)
            above = tl.minimum(above, tl.where(value >= middle, value, high))
            below = tl.maximum(below, tl.where(value < middle, value, low))
        enough = tl.sum(sums) >= wanted
        low = tl.where(enough, tl.min(above), low)
        high = tl.where(enough, high, tl.max(below))
    return low


@triton.jit
def _draw(
    values: tl.tensor,
    floor: tl.tensor,
    curve: tl.tuple,
    uniform: tl.tensor,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Invert the cumulative distribution: find the block, and then the token in it."""
    lanes = tl.arange(0, BLOCK)
    remaining = uniform * _mass(values, floor, curve, PADDED, BLOCK).to(tl.float64)
    chosen = tl.zeros((), tl.int32)
    into_chosen = remaining
    for start in range(0, PADDED, BLOCK):
        mass = tl.sum(_weights(tl.load(values + start + lanes), floor, curve)).to(tl.float64)
        reached = (mass > 0) & (remaining >= 0)
        chosen = tl.where(reached, start, chosen)
        into_chosen = tl.where(reached, remaining, into_chosen)
        remaining -= mass
    weights = _weights(tl.load(values + chosen + lanes), floor, curve)
    last = tl.max(tl.where(weights > 0, lanes, 0))  # taken if rounding leaves some mass over
    is_past = (weights > 0) & (tl.cumsum(weights) > into_chosen.to(tl.float32))
    return chosen + tl.min(tl.where(is_past, lanes, last))


@triton.jit
def sample_rows(
    out: tl.tensor,
    all_values: tl.tensor,
    all_counts: tl.tensor,
    logits: tl.tensor,
    logits_stride: int,
    rows: tl.tensor,
    positions: tl.tensor,
    history: tl.tensor,
    history_stride: int,
    all_floats: tl.tensor,
    all_integers: tl.tensor,
    bias_tokens: tl.tensor,
    bias_values: tl.tensor,
    stop_tokens: tl.tensor,
    masks: tl.tensor,
    MAX_BIASES: tl.constexpr,
    MAX_STOPS: tl.constexpr,
    VOCAB: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Draw the token for one row of `logits`, and append it to its request's history."""
    index = tl.program_id(0).to(tl.int64)
    row = tl.load(rows + index).to(tl.int64)
    length = tl.load(positions + index) + 1
    if length <= 0:  # a row of padding
        return
    floats = all_floats + row * _NUM_FLOATS
    integers = all_integers + row * _NUM_INTEGERS
    values = all_values + index * PADDED
    tokens = history + row * history_stride

    limit = tl.load(integers + _VOCAB_LIMIT)
    is_masked = tl.load(integers + _IS_MASKED) != 0
    broken = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, PADDED, BLOCK):
        token = start + tl.arange(0, BLOCK)
        value = tl.load(logits + index * logits_stride + token, token < VOCAB, _BANNED).to(tl.float32)
        word = tl.load(masks + row * ((VOCAB + 31) // 32) + token // 32, (token < VOCAB) & is_masked, -1)
        exists = (limit == 0) | (token < limit)
        broken = tl.where(exists & ~(value < _INFINITE), 1, broken)
        allowed = exists & (((word >> (token % 32)) & 1) != 0)
        tl.store(values + token, tl.where(allowed, _bounded(value), _BANNED))
    tl.store(out + 2 * index + 1, tl.max(broken))
    tl.debug_barrier()

    entries = row * MAX_BIASES + tl.arange(0, MAX_BIASES)
    listed = tl.arange(0, MAX_BIASES) < tl.load(integers + _NUM_BIASES)
    biased = values + tl.load(bias_tokens + entries, listed, 0)
    tl.store(biased, tl.load(biased, listed, 0.0) + tl.load(bias_values + entries, listed, 0.0), listed)
    tl.debug_barrier()

    is_too_short = length < tl.load(integers + _MIN_LENGTH)
    is_banned = (tl.arange(0, MAX_STOPS) < tl.load(integers + _NUM_STOPS)) & is_too_short
    stops = tl.load(stop_tokens + row * MAX_STOPS + tl.arange(0, MAX_STOPS), is_banned, 0)
    tl.store(values + stops, _BANNED, is_banned)
    tl.debug_barrier()

    prompt_length = tl.load(integers + _PROMPT_LENGTH).to(tl.int32)
    _penalize(values, all_counts + index * PADDED, tokens, length, prompt_length, floats)

    floor, peak, chosen = _extremes(values, PADDED, BLOCK)
    temperature = tl.load(floats + _TEMPERATURE)
    top_k = tl.load(integers + _TOP_K)
    top_p = tl.load(floats + _TOP_P)
    if (temperature > 0) & (peak > _BANNED):
        if top_k > 0:  # at infinite temperature every token weighs 1, and so mass is a count
            flat = (peak, 0 * temperature, 0 * temperature)
            floor = _highest_floor(values, floor, top_k.to(tl.float32), flat, PADDED, BLOCK)
        curve = (peak, 1 / temperature, tl.load(floats + _MIN_P))
        if top_p < 1:
            wanted = top_p * _mass(values, floor, curve, PADDED, BLOCK)
            floor = _highest_floor(values, floor, wanted, curve, PADDED, BLOCK)
        uniform = _uniform(tl.load(integers + _SEED), length)
        chosen = _draw(values, floor, curve, uniform, PADDED, BLOCK)
    tl.store(out + 2 * index, chosen)
    tl.store(tokens + length, chosen)


@triton.jit
def normalize_and_rank(
    normalizers: tl.tensor,
    ranks: tl.tensor,
    order_keys: tl.tensor,
    logits: tl.tensor,
    tokens: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Also gives each token a distinct key, by logit and then lower id, so that torch.topk meets no ties."""
    index = tl.program_id(0).to(tl.int64)
    row = logits + index * VOCAB
    lanes = tl.arange(0, BLOCK)
    chosen = tl.load(row + tl.load(tokens + index)).to(tl.float32)
    peaks = tl.full((BLOCK,), _BANNED, tl.float32)
    at_least_chosen = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, VOCAB, BLOCK):
        token = start + lanes
        value = tl.load(row + token, token < VOCAB, _BANNED).to(tl.float32)
        peaks = tl.maximum(peaks, value)
        at_least_chosen += (value >= chosen).to(tl.int32)
        # With a negative float's other bits flipped, floats order as their bits do as integers.
        bits = value.to(tl.int32, bitcast=True)
        ordered = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(tl.int64)
        tl.store(order_keys + index * VOCAB + token, (ordered << 32) + (VOCAB - token), token < VOCAB)
    peak = tl.max(peaks)
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        sums += tl.exp(tl.load(row + start + lanes, start + lanes < VOCAB, _BANNED).to(tl.float32) - peak)
    tl.store(normalizers + index, peak + tl.log(tl.sum(sums)))
    tl.store(ranks + index, tl.sum(at_least_chosen))
