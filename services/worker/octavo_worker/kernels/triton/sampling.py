"""Sampling and logprobs, a row to a program, with no sort of the vocabulary. The noise is the CPU kernels'."""

import triton
import triton.language as tl

from octavo_worker.kernels import sampling_tables as columns

_NUM_FLOATS, _NUM_INTEGERS = tl.constexpr(columns.NUM_FLOATS), tl.constexpr(columns.NUM_INTEGERS)
_TEMPERATURE, _TOP_P = tl.constexpr(columns.TEMPERATURE), tl.constexpr(columns.TOP_P)
_MIN_P, _REPETITION = tl.constexpr(columns.MIN_P), tl.constexpr(columns.REPETITION_PENALTY)
_FREQUENCY, _PRESENCE = tl.constexpr(columns.FREQUENCY_PENALTY), tl.constexpr(columns.PRESENCE_PENALTY)
_SEED, _TOP_K = tl.constexpr(columns.SEED), tl.constexpr(columns.TOP_K)
_PROMPT_LENGTH, _MIN_LENGTH = tl.constexpr(columns.PROMPT_LENGTH), tl.constexpr(columns.MIN_LENGTH)
_NUM_BIASES, _NUM_STOPS = tl.constexpr(columns.NUM_BIASES), tl.constexpr(columns.NUM_STOPS)
_VOCAB_LIMIT, _IS_MASKED = tl.constexpr(columns.VOCAB_LIMIT), tl.constexpr(columns.IS_MASKED)

_BANNED, _LARGEST = tl.constexpr(float("-inf")), tl.constexpr(1e37)
_LIST_BLOCK = tl.constexpr(1024)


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
    values: tl.tensor, counts: tl.tensor, tokens: tl.tensor, length: tl.tensor, prompt: tl.tensor, floats: tl.tensor
) -> None:
    repetition, frequency = tl.load(floats + _REPETITION), tl.load(floats + _FREQUENCY)
    presence, lanes = tl.load(floats + _PRESENCE), tl.arange(0, _LIST_BLOCK)
    if (repetition != 1) | (frequency != 0) | (presence != 0):
        for start in range(0, length, _LIST_BLOCK):
            inside = start + lanes < length
            tl.store(counts + tl.load(tokens + start + lanes, inside, 0), 0, inside)
        tl.debug_barrier()
        for start in range(prompt, length, _LIST_BLOCK):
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
    lows, peaks, best = tl.full((BLOCK,), _LARGEST, tl.float32), tl.full((BLOCK,), _BANNED, tl.float32), lanes
    for start in range(0, PADDED, BLOCK):
        value = tl.load(values + start + lanes)
        lows = tl.minimum(lows, tl.where(value > _BANNED, value, _LARGEST))
        best, peaks = tl.where(value > peaks, start + lanes, best), tl.maximum(peaks, value)
    peak = tl.max(peaks)
    return tl.min(lows), peak, tl.min(tl.where(peaks == peak, best, PADDED))


@triton.jit
def _weights(value: tl.tensor, floor: tl.tensor, curve: tl.tuple) -> tl.tensor:
    peak, coolness, min_p = curve
    weights = tl.exp((tl.maximum(value, floor) - peak) * coolness)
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
        above, below = sums + high, sums + low
        for start in range(0, PADDED, BLOCK):
            value = tl.load(values + start + tl.arange(0, BLOCK))
            sums += _weights(value, middle, curve)
            above = tl.minimum(above, tl.where(value >= middle, value, high))
            below = tl.maximum(below, tl.where(value < middle, value, low))
        enough = tl.sum(sums) >= wanted
        low, high = tl.where(enough, tl.min(above), low), tl.where(enough, high, tl.max(below))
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
    chosen, into_chosen = tl.zeros((), tl.int32), remaining
    for start in range(0, PADDED, BLOCK):
        mass = tl.sum(_weights(tl.load(values + start + lanes), floor, curve)).to(tl.float64)
        reached = (mass > 0) & (remaining >= 0)
        chosen, into_chosen = tl.where(reached, start, chosen), tl.where(reached, remaining, into_chosen)
        remaining -= mass
    weights = _weights(tl.load(values + chosen + lanes), floor, curve)
    last = tl.max(tl.where(weights > 0, lanes, 0))
    return chosen + tl.min(tl.where((weights > 0) & (tl.cumsum(weights) > into_chosen.to(tl.float32)), lanes, last))


@triton.jit
def sample(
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
    index = tl.program_id(0).to(tl.int64)
    row, length = tl.load(rows + index).to(tl.int64), tl.load(positions + index) + 1
    if length <= 0:
        return
    floats, integers = all_floats + row * _NUM_FLOATS, all_integers + row * _NUM_INTEGERS
    values, tokens = all_values + index * PADDED, history + row * history_stride
    limit, is_masked = tl.load(integers + _VOCAB_LIMIT), tl.load(integers + _IS_MASKED) != 0
    for start in range(0, PADDED, BLOCK):
        token = start + tl.arange(0, BLOCK)
        value = tl.load(logits + index * logits_stride + token, token < VOCAB, _BANNED).to(tl.float32)
        word = tl.load(masks + row * ((VOCAB + 31) // 32) + token // 32, (token < VOCAB) & is_masked, -1)
        allowed = ((limit == 0) | (token < limit)) & (((word >> (token % 32)) & 1) != 0)
        tl.store(values + token, tl.where(allowed, _bounded(value), _BANNED))
    tl.debug_barrier()

    entries = row * MAX_BIASES + tl.arange(0, MAX_BIASES)
    listed = tl.arange(0, MAX_BIASES) < tl.load(integers + _NUM_BIASES)
    biased = values + tl.load(bias_tokens + entries, listed, 0)
    tl.store(biased, tl.load(biased, listed, 0.0) + tl.load(bias_values + entries, listed, 0.0), listed)
    tl.debug_barrier()
    early = (tl.arange(0, MAX_STOPS) < tl.load(integers + _NUM_STOPS)) & (length < tl.load(integers + _MIN_LENGTH))
    tl.store(values + tl.load(stop_tokens + row * MAX_STOPS + tl.arange(0, MAX_STOPS), early, 0), _BANNED, early)
    tl.debug_barrier()
    _penalize(
        values, all_counts + index * PADDED, tokens, length, tl.load(integers + _PROMPT_LENGTH).to(tl.int32), floats
    )

    floor, peak, chosen = _extremes(values, PADDED, BLOCK)
    temperature, top_k, top_p = tl.load(floats + _TEMPERATURE), tl.load(integers + _TOP_K), tl.load(floats + _TOP_P)
    if (temperature > 0) & (peak > _BANNED):
        if top_k > 0:  # at infinite temperature every token weighs 1, and so mass is a count
            flat = (peak, 0 * temperature, 0 * temperature)
            floor = _highest_floor(values, floor, top_k.to(tl.float32), flat, PADDED, BLOCK)
        curve = (peak, 1 / temperature, tl.load(floats + _MIN_P))
        if top_p < 1:
            floor = _highest_floor(
                values, floor, top_p * _mass(values, floor, curve, PADDED, BLOCK), curve, PADDED, BLOCK
            )
        chosen = _draw(values, floor, curve, _uniform(tl.load(integers + _SEED), length), PADDED, BLOCK)
    tl.store(out + index, chosen)
    tl.store(tokens + length, chosen)


@triton.jit
def logprobs(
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
    row, lanes = logits + index * VOCAB, tl.arange(0, BLOCK)
    chosen = tl.load(row + tl.load(tokens + index)).to(tl.float32)
    peaks, at_least_chosen = tl.full((BLOCK,), _BANNED, tl.float32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, VOCAB, BLOCK):
        token = start + lanes
        value = tl.load(row + token, token < VOCAB, _BANNED).to(tl.float32)
        peaks, at_least_chosen = tl.maximum(peaks, value), at_least_chosen + (value >= chosen).to(tl.int32)
        bits = value.to(tl.int32, bitcast=True)
        ordered = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(tl.int64)
        tl.store(order_keys + index * VOCAB + token, (ordered << 32) + (VOCAB - token), token < VOCAB)
    peak, sums = tl.max(peaks), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        sums += tl.exp(tl.load(row + start + lanes, start + lanes < VOCAB, _BANNED).to(tl.float32) - peak)
    tl.store(normalizers + index, peak + tl.log(tl.sum(sums)))
    tl.store(ranks + index, tl.sum(at_least_chosen))
