"""Sampling and logprobs, a row to a task, with no sort of the vocabulary."""

import numpy as np

from octavo_worker.kernels.cpu.jit import Pointer, native
from octavo_worker.kernels.cpu.simd import (
    LANES,
    as_integers,
    at,
    exp,
    first_lanes,
    float_from_bits,
    largest,
    load,
    load_within,
    maximum,
    splat,
    store,
    total,
    vectors_for,
    where_at_least,
)
from octavo_worker.kernels.sampling_tables import FLOAT_COLUMNS, INTEGER_COLUMNS

_NUM_FLOATS = len(FLOAT_COLUMNS)
_TEMPERATURE = FLOAT_COLUMNS.index("temperature")
_TOP_P = FLOAT_COLUMNS.index("top_p")
_MIN_P = FLOAT_COLUMNS.index("min_p")
_REPETITION_PENALTY = FLOAT_COLUMNS.index("repetition_penalty")
_FREQUENCY_PENALTY = FLOAT_COLUMNS.index("frequency_penalty")
_PRESENCE_PENALTY = FLOAT_COLUMNS.index("presence_penalty")

_NUM_INTEGERS = len(INTEGER_COLUMNS)
_TOP_K = INTEGER_COLUMNS.index("top_k")
_SEED = INTEGER_COLUMNS.index("seed")
_PROMPT_LENGTH = INTEGER_COLUMNS.index("prompt_length")
_MIN_LENGTH = INTEGER_COLUMNS.index("min_length")
_NUM_BIASES = INTEGER_COLUMNS.index("num_biases")
_NUM_STOPS = INTEGER_COLUMNS.index("num_stops")
_VOCAB_LIMIT = INTEGER_COLUMNS.index("vocab_limit")
_IS_MASKED = INTEGER_COLUMNS.index("is_masked")

_LARGEST_LOGIT = 1e37  # so that no penalty overflows, and differences stay finite
_LARGEST_FLOAT = float(np.finfo(np.float32).max)
_BITS_OF_ONE = 0x3F800000
_GROUP = 16 * LANES  # values summed in float32 before the sum moves to float64


def scratch_floats(vocab: int) -> int:
    """Two padded rows: a copy of the logits to edit, and one for counts, token ids or weights."""
    return 2 * vectors_for(vocab) * LANES


@native
def _mixed(state: np.uint64) -> np.uint64:
    """SplitMix64's finalizer."""
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


@native
def _uniform(seed: int, position: int) -> float:
    """A number in [0, 1) that depends on nothing else, so that a resumed request draws the same."""
    bits = _mixed(_mixed(np.uint64(seed)) + np.uint64(position) * np.uint64(0x9E3779B97F4A7C15))
    return float(bits >> np.uint64(11)) * 2.0**-53


@native
def _copy_padded(target: Pointer, source: Pointer, count: int) -> None:
    """The last vector is filled with -inf, so that later loops need no ragged tail."""
    for column in range(0, count, LANES):
        store(target, column, first_lanes(count - column, load_within(source, column, count), splat(-np.inf)))


@native
def _is_broken(values: Pointer, count: int) -> bool:
    """Whether any value is NaN or +inf, neither of which the largest float reaches."""
    sound = splat(0)
    for column in range(0, count, LANES):
        sound = sound + where_at_least(splat(_LARGEST_FLOAT), load(values, column), splat(1))
    is_broken: bool = total(sound) < vectors_for(count) * LANES
    return is_broken


@native
def _peak(values: Pointer, count: int) -> float:
    peaks = splat(-np.inf)
    for column in range(0, count, LANES):
        peaks = maximum(load(values, column), peaks)
    peak: float = largest(peaks)
    return peak


@native
def _first_equal(values: Pointer, count: int, peak: float) -> int:
    for column in range(0, count, LANES):
        if largest(load(values, column)) == peak:
            for index in range(column, min(column + LANES, count)):
                if values[index] == peak:
                    return index
    return 0


@native
def _mass(weights: Pointer, start: int, end: int, floor: float) -> float:
    """The sum of the weights that reach `floor`."""
    mass = 0.0
    for group in range(start, end, _GROUP):
        sums = splat(0)
        for column in range(group, min(group + _GROUP, end), LANES):
            value = load(weights, column)
            sums = sums + where_at_least(value, splat(floor), value)
        mass += total(sums)
    return mass


@native
def _is_worse(values: Pointer, a: int, b: int) -> bool:
    """Of two tokens with one value, the higher id is the worse."""
    worse: bool = values[a] < values[b] or (values[a] == values[b] and a > b)
    return worse


@native
def _sift_down(values: Pointer, heap: Pointer, size: int, node: int) -> None:
    while 2 * node + 1 < size:
        child = 2 * node + 1
        if child + 1 < size and _is_worse(values, heap[child + 1], heap[child]):
            child += 1
        if not _is_worse(values, heap[child], heap[node]):
            return
        heap[node], heap[child] = heap[child], heap[node]
        node = child


@native
def _best(values: Pointer, count: int, heap: Pointer, size: int) -> None:
    """Fill `heap` with the indices of the `size` largest values, the worst of them first."""
    for index in range(size):
        heap[index] = index
    for node in range(size // 2 - 1, -1, -1):
        _sift_down(values, heap, size, node)
    for column in range(size // LANES * LANES, count, LANES):
        if largest(load(values, column)) > values[heap[0]]:
            for index in range(max(column, size), min(column + LANES, count)):
                if values[index] > values[heap[0]]:
                    heap[0] = index
                    _sift_down(values, heap, size, 0)


@native
def _keep_top_k(values: Pointer, count: int, tokens: Pointer, top_k: int) -> int:
    """Move the values that reach the k-th largest to the front, in order, with their ids in `tokens`."""
    _best(values, count, tokens, top_k)
    floor = values[tokens[0]]
    kept = 0
    for column in range(0, count, LANES):
        if largest(load(values, column)) >= floor:
            for index in range(column, min(column + LANES, count)):
                if values[index] >= floor:
                    values[kept] = values[index]
                    tokens[kept] = index
                    kept += 1
    for index in range(kept, vectors_for(kept) * LANES):
        values[index] = -np.inf
    return kept


@native
def _nucleus_floor(weights: Pointer, count: int, top_p: float) -> float:
    """The highest floor that keeps `top_p` of the mass. Positive floats order as their bits do, so bisect those."""
    wanted = top_p * _mass(weights, 0, count, 0.0)
    low = 0
    high = _BITS_OF_ONE
    while low < high:
        middle = (low + high + 1) // 2
        if _mass(weights, 0, count, float_from_bits(middle)) >= wanted:
            low = middle
        else:
            high = middle - 1
    return float(float_from_bits(low))


@native
def _draw(weights: Pointer, count: int, floor: float, uniform: float) -> int:
    """Invert the cumulative distribution of the weights that reach `floor`: find the group, then the token in it.

    If rounding leaves some mass over, the last token that has any is taken.
    """
    remaining = uniform * _mass(weights, 0, count, floor)
    chosen_group = 0
    for group in range(0, count, _GROUP):
        mass = _mass(weights, group, min(group + _GROUP, count), floor)
        if mass > 0:
            chosen_group = group
            if remaining < mass:
                break
            remaining -= mass
    chosen = chosen_group
    for index in range(chosen_group, min(chosen_group + _GROUP, count)):
        if weights[index] >= floor and weights[index] > 0:
            chosen = index
            remaining -= weights[index]
            if remaining < 0:
                break
    return chosen


@native
def _penalize(
    values: Pointer, vocab: int, counts: Pointer, tokens: Pointer, length: int, prompt_length: int, floats: Pointer
) -> None:
    """The repetition penalty covers the prompt too, and the other two only the output. `counts` is scratch."""
    repetition = floats[_REPETITION_PENALTY]
    frequency = floats[_FREQUENCY_PENALTY]
    presence = floats[_PRESENCE_PENALTY]
    if repetition == 1 and frequency == 0 and presence == 0:
        return
    for index in range(length):
        counts[tokens[index]] = 0
    for index in range(prompt_length, length):
        counts[tokens[index]] += 1
    for index in range(length):
        token = tokens[index]
        if token < vocab and counts[token] >= 0 and values[token] > -np.inf:
            value = values[token] / repetition if values[token] > 0 else values[token] * repetition
            value = min(max(value, -_LARGEST_LOGIT), _LARGEST_LOGIT)
            values[token] = value - frequency * counts[token] - (presence if counts[token] else 0)
            counts[token] = -1  # so that its later occurrences are passed over


@native
def _apply_mask(values: Pointer, vocab: int, words: Pointer) -> None:
    for start in range(0, vocab, 32):
        word = words[start // 32]
        if word == 0 and start + 32 <= vocab:
            for column in range(start, start + 32, LANES):
                store(values, column, splat(-np.inf))
        elif word != -1:
            for bit in range(min(32, vocab - start)):
                if not (word >> bit) & 1:
                    values[start + bit] = -np.inf


@native
def _keep_processed(
    logits: Pointer, vocab: int, weights: Pointer, count: int, tokens: Pointer, floor: float, temperature: float
) -> None:
    """Scale the logits whose weights reach `floor`, and ban the rest. If not all have a weight, `tokens` says which."""
    index = 0
    for token in range(vocab):
        has_weight = count == vocab or (index < count and tokens[index] == token)
        is_kept = has_weight and weights[index] >= floor and logits[token] > -np.inf
        scaled = min(max(logits[token] / temperature, -_LARGEST_LOGIT), _LARGEST_LOGIT)
        logits[token] = scaled if is_kept else -np.inf
        index += has_weight


@native
def _choose(
    values: Pointer,
    vocab: int,
    tokens: Pointer,
    floats: Pointer,
    top_k: int,
    uniform: float,
    processed: Pointer,
    has_processed: int,
) -> int:
    """Turn the logits in `values` into weights, of which the largest is 1, and draw a token.

    `tokens` is scratch, and `processed` holds a copy of the logits.
    """
    peak = _peak(values, vocab)
    if floats[_TEMPERATURE] == 0:
        return _first_equal(values, vocab, peak)
    has_top_k = 0 < top_k < vocab
    count = _keep_top_k(values, vocab, tokens, top_k) if has_top_k else vocab
    inverse_temperature = splat(1 / floats[_TEMPERATURE])
    min_p = splat(floats[_MIN_P])
    for column in range(0, count, LANES):
        weights = exp((load(values, column) - splat(peak)) * inverse_temperature)
        store(values, column, where_at_least(weights, min_p, weights))
    floor = _nucleus_floor(values, count, floats[_TOP_P]) if floats[_TOP_P] < 1 else 0.0
    if has_processed:
        _keep_processed(processed, vocab, values, count, tokens, max(floor, floats[_MIN_P]), floats[_TEMPERATURE])
    index = _draw(values, count, floor, uniform)
    return int(tokens[index]) if has_top_k and count else index


def sample(
    first: int,
    last: int,
    part: int,
    scratch: Pointer,
    out: Pointer,
    logits: Pointer,
    logits_stride: int,
    model_vocab: int,
    rows: Pointer,
    positions: Pointer,
    history: Pointer,
    history_stride: int,
    all_floats: Pointer,
    all_integers: Pointer,
    bias_tokens: Pointer,
    bias_values: Pointer,
    bias_values_stride: int,
    stop_tokens: Pointer,
    stop_tokens_stride: int,
    masks: Pointer,
    masks_stride: int,
    guide_rows: Pointer,
    processed: Pointer,
    has_processed: int,
) -> None:
    """Draw the token for row `first` of `logits`, and append it to its request's history."""
    row = rows[first]
    length = positions[first] + 1
    floats = at(all_floats, row * _NUM_FLOATS)
    integers = at(all_integers, row * _NUM_INTEGERS)
    tokens = at(history, row * history_stride)
    vocab = integers[_VOCAB_LIMIT] or model_vocab
    values = scratch
    spare = as_integers(at(scratch, vectors_for(model_vocab) * LANES))

    _copy_padded(values, at(logits, first * logits_stride), vocab)
    out[2 * first + 1] = _is_broken(values, vocab)
    if guide_rows[first] or integers[_IS_MASKED]:
        _apply_mask(values, vocab, at(masks, (guide_rows[first] or row) * masks_stride))
    for index in range(row * bias_values_stride, row * bias_values_stride + integers[_NUM_BIASES]):
        values[bias_tokens[index]] += bias_values[index]
    if length < integers[_MIN_LENGTH]:
        for index in range(row * stop_tokens_stride, row * stop_tokens_stride + integers[_NUM_STOPS]):
            values[stop_tokens[index]] = -np.inf
    _penalize(values, vocab, spare, tokens, length, integers[_PROMPT_LENGTH], floats)
    uniform = _uniform(integers[_SEED], length)
    own_processed = at(processed, first * model_vocab)
    for index in range(model_vocab if has_processed else 0):
        own_processed[index] = values[index] if index < vocab else -np.inf
    token = _choose(values, vocab, spare, floats, integers[_TOP_K], uniform, own_processed, has_processed)
    out[2 * first] = token
    tokens[length] = token


def logprobs(
    first: int,
    last: int,
    part: int,
    scratch: Pointer,
    out: Pointer,
    ranks: Pointer,
    top_tokens: Pointer,
    top_logprobs: Pointer,
    count: int,
    logits: Pointer,
    logits_stride: int,
    vocab: int,
    tokens: Pointer,
) -> None:
    """For row `first` of `logits`: its token's logprob and rank, and the `count` likeliest tokens."""
    values = scratch
    weights = at(scratch, vectors_for(vocab) * LANES)
    _copy_padded(values, at(logits, first * logits_stride), vocab)
    peak = _peak(values, vocab)
    chosen = values[tokens[first]]
    at_least_chosen = splat(0)
    for column in range(0, vocab, LANES):
        store(weights, column, exp(load(values, column) - splat(peak)))
        at_least_chosen = at_least_chosen + where_at_least(load(values, column), splat(chosen), splat(1))
    normalizer = peak + np.log(_mass(weights, 0, vocab, 0.0))
    out[first] = chosen - normalizer
    ranks[first] = total(at_least_chosen)
    if count:
        heap = at(top_tokens, first * count)
        _best(values, vocab, heap, count)
        for size in range(count - 1, -1, -1):  # a heapsort, which leaves the likeliest first
            heap[0], heap[size] = heap[size], heap[0]
            _sift_down(values, heap, size, 0)
            top_logprobs[first * count + size] = values[heap[size]] - normalizer
