"""The gated delta rule by chunks (Yang et al., "Gated Delta Networks"), and the gated norm of its outputs.

For a chunk with queries Q, keys K and values V, the matrix S before it, and the log decays g since it began:

    D = tril(exp(g[i] - g[j]))
    T = inverse(I + tril(beta * D * K K', -1)) diag(beta)
    U = T (V - exp(g) * K S)
    outputs = exp(g) * Q S + (D * Q K') U
    next S = exp(g[-1]) * S + K' (exp(g[-1] - g) * U)

`prepare` computes T and D * Q K', for all chunks at once. `scan` does the rest, chunk after chunk.

Mamba2 has no solve: U = dt * V. KDA has a g for each dimension of a key, so its decays apply within the products.
"""

import triton
import triton.language as tl

from octavo_worker.kernels.triton import launch
from octavo_worker.kernels.triton.delta_net import layout
from octavo_worker.kernels.triton.delta_net.layout import Pool, Scratch, locate, vector_pointers
from octavo_worker.kernels.triton.delta_net.runs import CHUNK, Runs, find_run, last_position, read_run, target_row
from octavo_worker.kernels.triton.rowwise import sigmoid

_LOG2_CHUNK = tl.constexpr(CHUNK.value.bit_length() - 1)


@triton.jit
def _invert(lower: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """The inverse of I + `lower`, from the inverses of its diagonal blocks of 2, 4 and 8."""
    row = tl.arange(0, CHUNK)[:, None]
    column = tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(row == column, 1.0, 0.0) - tl.where(row // 2 == column // 2, lower, 0.0)
    for level in tl.static_range(1, _LOG2_CHUNK):
        joins_blocks = (row >> level != column >> level) & (row >> (level + 1) == column >> (level + 1))
        corners = tl.where(joins_blocks, lower, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners, input_precision=PRECISION), inverse, input_precision=PRECISION)
    return inverse


@triton.jit
def _decayed_products(queries: tl.tensor, keys: tl.tensor, log_decay: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """KDA's D * Q K', and its D * K K' below the diagonal.

    exp(g[i]) and exp(-g[j]) apart would overflow. So each corner below two diagonal blocks takes its decays from the
    row between its rows and its columns, and neither factor passes 1.
    """
    row = tl.arange(0, CHUNK)[:, None]
    column = tl.arange(0, CHUNK)[None, :]
    scores = tl.where(row == column, tl.dot(queries, tl.trans(keys), input_precision="ieee"), 0.0)
    overlaps = tl.zeros_like(scores)
    for level in tl.static_range(_LOG2_CHUNK):
        between = tl.broadcast_to((row >> (level + 1) << (level + 1)) + (1 << level) - 1, log_decay.shape)
        factors = tl.exp(-tl.abs(log_decay - tl.gather(log_decay, between, 0)))
        decayed_queries = (queries * factors).to(queries.dtype)
        decayed_keys = (keys * factors).to(keys.dtype)
        is_corner = (row > column) & ((row ^ column) >> level == 1)
        scores = tl.where(is_corner, tl.dot(decayed_queries, tl.trans(decayed_keys), input_precision="ieee"), scores)
        overlaps = tl.where(is_corner, tl.dot(decayed_keys, tl.trans(decayed_keys), input_precision="ieee"), overlaps)
    return scores, overlaps


@launch.kernel("first_float", "num_runs")
def prepare(
    scratch: Scratch,
    ba: tl.tensor,
    decay_terms: tl.tensor,
    least_dt: float,
    most_dt: float,
    runs: Runs,
    num_runs: int,
    pool: Pool,
    first_float: int,
    LAYOUT: tl.constexpr,
    RUN_BLOCK: tl.constexpr,
    LOG_DECAY_BOUND: tl.constexpr,
) -> None:
    """For one value head of one chunk: fill in the rows from before this step, and do all that needs no matrix."""
    launch.begin_long()
    TYPE: tl.constexpr = scratch.vectors.dtype.element_ty
    HEADS: tl.constexpr = LAYOUT.value_heads
    GROUP: tl.constexpr = HEADS // LAYOUT.key_heads
    BLOCK: tl.constexpr = LAYOUT.block
    DECAYS: tl.constexpr = LAYOUT.decays
    BETAS: tl.constexpr = 0 if LAYOUT.is_mamba else HEADS
    head = tl.program_id(0)
    chunk = tl.program_id(1)
    run = read_run(runs, find_run(runs, chunk, num_runs, RUN_BLOCK, BY_CHUNK=True))
    first_position = (chunk - run.to_scratch) * CHUNK
    if (run.first_stop == run.end_stop) | (first_position >= run.end):
        return
    lanes = tl.arange(0, CHUNK)
    position = first_position + lanes
    is_old = position < run.start
    is_new = (position >= run.start) & (position < run.end)

    # These three count through the vector heads.
    query_head = head // GROUP
    key_head = LAYOUT.key_heads + query_head
    value_head = 2 * LAYOUT.key_heads + head
    vectors = scratch.vectors + chunk.to(tl.int64) * (LAYOUT.vector_heads * CHUNK * BLOCK)
    places = vectors + lanes[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    key_places = places + key_head * CHUNK * BLOCK
    key_firsts = first_float + layout.tail_floats(key_head, lanes, LAYOUT)
    value_firsts = first_float + layout.tail_floats(value_head, lanes, LAYOUT)
    old_keys = vector_pointers(pool, run.source, key_firsts, is_old, TYPE, BLOCK)
    old_values = vector_pointers(pool, run.source, value_firsts, is_old, TYPE, BLOCK)
    old_gates = pool.floats + locate(pool, run.source, first_float + layout.gate_floats(head, lanes, LAYOUT), is_old)
    new_gates = ba + (position + run.to_token).to(tl.int64) * (BETAS + HEADS * DECAYS)

    queries = tl.load(places + query_head * CHUNK * BLOCK, is_new[:, None], 0.0)
    # One program of a group copies the old keys to the scratch, so the others must read them from the state too.
    keys = tl.load(tl.where(is_old[:, None], old_keys, key_places), (position < run.end)[:, None], 0.0)
    values = tl.load(old_values, is_old[:, None])
    b = tl.where(is_old, tl.load(old_gates, is_old, 0.0), tl.load(new_gates + head, is_new, 0.0).to(tl.float32))
    chunk_head = chunk.to(tl.int64) * HEADS + head
    gates = scratch.gates + 2 * (chunk_head * CHUNK + lanes)
    row = lanes[:, None]
    column = lanes[None, :]
    if DECAYS == 1:
        terms = head
        a = tl.load(new_gates + BETAS + head, is_new, 0.0).to(tl.float32)
        a = tl.where(is_old, tl.load(old_gates + 1, is_old, 0.0), a)
        tl.store(gates + 1, a)
    else:
        decay_head = LAYOUT.convolved_heads + head
        decay_firsts = first_float + layout.tail_floats(decay_head, lanes, LAYOUT)
        old_a = tl.load(vector_pointers(pool, run.source, decay_firsts, is_old, TYPE, BLOCK), is_old[:, None], 0.0)
        terms = head * DECAYS + tl.arange(0, BLOCK)[None, :] % DECAYS  # a key is 0 where these repeat
        a = tl.where(is_old[:, None], old_a, tl.load(new_gates[:, None] + BETAS + terms, is_new[:, None], 0.0))
        tl.store(places + decay_head * CHUNK * BLOCK, a)
    tl.store(key_places, keys, (is_old & (head % GROUP == 0))[:, None])
    tl.store(places + value_head * CHUNK * BLOCK, values, is_old[:, None])
    tl.store(gates, b)

    rate = tl.load(decay_terms + terms)
    a = a.to(tl.float32) + tl.load(decay_terms + HEADS * DECAYS + terms)
    dt = tl.clamp(tl.maximum(a, 0.0) + tl.log(1 + tl.exp(-tl.abs(a))), least_dt, most_dt)
    log_decay = tl.cumsum(LOG_DECAY_BOUND * sigmoid(rate * a) if LOG_DECAY_BOUND != 0 else -rate * dt, 0)
    if DECAYS == 1:
        decays = tl.where(row >= column, tl.exp(tl.minimum(log_decay[:, None] - log_decay[None, :], 0.0)), 0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * decays
        overlaps = tl.dot(keys, tl.trans(keys), input_precision="ieee") * decays
        tl.store(scratch.log_decays + chunk_head * CHUNK + lanes, log_decay)
    else:
        scores, overlaps = _decayed_products(queries, keys, log_decay)
        tl.store(scratch.log_decays + (chunk_head * CHUNK + row) * BLOCK + tl.arange(0, BLOCK)[None, :], log_decay)
    square = scratch.squares + (2 * chunk_head * CHUNK + row) * CHUNK + column
    tl.store(square + CHUNK * CHUNK, scores)
    if LAYOUT.is_mamba:
        tl.store(scratch.dt + chunk_head * CHUNK + lanes, dt)
    else:
        beta = sigmoid(b)
        lower = tl.where(row > column, overlaps * beta[:, None], 0.0)
        tl.store(square, _invert(lower, PRECISION="ieee" if tl.float32 == TYPE else "tf32") * beta[None, :])


@launch.kernel("first_float")
def scan(
    out: tl.tensor,
    skips: tl.tensor | None,
    scratch: Scratch,
    runs: Runs,
    pool: Pool,
    first_float: int,
    LAYOUT: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Some columns of one value head's matrix, through all of a run's chunks."""
    launch.begin_long()
    TYPE: tl.constexpr = scratch.vectors.dtype.element_ty
    HEADS: tl.constexpr = LAYOUT.value_heads
    BLOCK: tl.constexpr = LAYOUT.block
    head = tl.program_id(1)
    run = read_run(runs, tl.program_id(2))
    if run.first_stop == run.end_stop:
        return
    lanes = tl.arange(0, CHUNK)
    dimensions = tl.arange(0, BLOCK)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    in_value = columns < LAYOUT.value_size
    floats = first_float + layout.matrix_floats(head, columns, LAYOUT)
    exists = in_value & (run.source >= 0)
    matrix = tl.load(vector_pointers(pool, run.source, floats, exists, tl.float32, BLOCK, AXIS=0), exists[None, :], 0.0)
    # These three count through the vector heads.
    query_head = head // (HEADS // LAYOUT.key_heads)
    key_head = LAYOUT.key_heads + query_head
    value_head = 2 * LAYOUT.key_heads + head

    # A stop keeps the matrix from before its last token's chunk. A round after the last stop does that chunk.
    for stop in tl.range(run.first_stop, run.end_stop + 1, num_stages=1):
        # `begin` is read anew: Triton 3.6 and 3.7 drop a variable that a loop carries only as an inner loop's bound.
        follows_stop = stop > run.first_stop
        begin = tl.where(follows_stop, last_position(runs, run, stop - 1, follows_stop) // CHUNK, run.first_chunk)
        is_stop = stop < run.end_stop
        end = tl.where(is_stop, last_position(runs, run, stop, is_stop) // CHUNK, begin + 1)
        for chunk in tl.range(begin, end, num_stages=STAGES):
            position = (lanes + chunk * CHUNK)[:, None]
            is_token = position < run.end
            is_new = (position >= run.start) & is_token
            in_scratch = tl.cast(chunk + run.to_scratch, tl.int64)
            rows = scratch.vectors + in_scratch * (LAYOUT.vector_heads * CHUNK * BLOCK) + lanes[:, None] * BLOCK
            queries = tl.load(rows + query_head * CHUNK * BLOCK + dimensions[None, :], is_new, 0.0)
            keys = tl.load(rows + key_head * CHUNK * BLOCK + dimensions[None, :], is_token, 0.0)
            values = tl.load(rows + value_head * CHUNK * BLOCK + columns[None, :], is_token, 0.0)
            chunk_head = in_scratch * HEADS + head
            square = scratch.squares + (2 * chunk_head * CHUNK + lanes[:, None]) * CHUNK + lanes[None, :]
            if LAYOUT.decays == 1:
                log_decay = tl.load(scratch.log_decays + chunk_head * CHUNK + lanes)[:, None]
                last_log_decay = tl.load(scratch.log_decays + chunk_head * CHUNK + CHUNK - 1)
                from_start = tl.exp(log_decay)
                to_end = tl.exp(last_log_decay - log_decay)
                adding_keys = keys
            else:
                log_decays = scratch.log_decays + chunk_head * CHUNK * BLOCK + dimensions[None, :]
                log_decay = tl.load(log_decays + lanes[:, None] * BLOCK)
                last_log_decay = tl.load(log_decays + (CHUNK - 1) * BLOCK)
                from_start, to_end = 1.0, 1.0  # the decays go on queries and keys instead
                adding_keys = (keys * tl.exp(last_log_decay - log_decay)).to(TYPE)
                queries = (queries * tl.exp(log_decay)).to(TYPE)
                keys = (keys * tl.exp(log_decay)).to(TYPE)
                last_log_decay = tl.trans(last_log_decay)

            rounded = matrix.to(TYPE)
            if LAYOUT.is_mamba:
                updates = values * tl.load(scratch.dt + chunk_head * CHUNK + lanes)[:, None]
            else:
                errors = values.to(tl.float32) - from_start * tl.dot(keys, rounded, input_precision="ieee")
                updates = tl.dot(tl.load(square), errors.to(TYPE), input_precision="ieee")
            from_matrix = from_start * tl.dot(queries, rounded, input_precision="ieee")
            result = tl.dot(tl.load(square + CHUNK * CHUNK), updates.to(TYPE), from_matrix, input_precision="ieee")
            if LAYOUT.is_mamba:
                result = tl.fma(values.to(tl.float32), tl.load(skips + head), result)
            outputs = ((position + run.to_token).to(tl.int64) * HEADS + head) * LAYOUT.value_size
            tl.store(out + outputs + columns[None, :], result, is_new & in_value[None, :])
            decayed = (updates * to_end).to(TYPE)
            matrix = tl.dot(tl.trans(adding_keys), decayed, matrix * tl.exp(last_log_decay), input_precision="ieee")
        target = target_row(runs, stop, is_stop)
        if (target >= 0) & ((target != run.source) | (end != run.first_chunk)):  # or else it has this matrix already
            places = vector_pointers(pool, target, floats, in_value, tl.float32, BLOCK, AXIS=0)
            tl.store(places, matrix, in_value[None, :])


@launch.kernel()
def gated_norm(
    out: tl.tensor,
    x: tl.tensor,
    gates: tl.tensor,
    gates_stride: int,
    scale: tl.tensor,
    epsilon: float,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    SIGMOID_GATE: tl.constexpr,
    GATES_FIRST: tl.constexpr,
) -> None:
    """RMSNorm of some groups of `SIZE` columns of one token."""
    launch.begin_short()
    row = tl.program_id(0).to(tl.int64)
    within = tl.arange(0, BLOCK)[None, :]
    columns = (tl.program_id(1) * GROUP_BLOCK + tl.arange(0, GROUP_BLOCK)[:, None]) * SIZE + within
    inside = (columns < WIDTH) & (within < SIZE)
    value = tl.load(x + row * WIDTH + columns, inside, 0.0).to(tl.float32)
    gate = tl.load(gates + row * gates_stride + columns, inside, 0.0).to(tl.float32)
    gated = value * (sigmoid(gate) if SIGMOID_GATE else gate * sigmoid(gate))
    factor = tl.rsqrt(tl.sum(gated * gated if GATES_FIRST else value * value, 1, keep_dims=True) / SIZE + epsilon)
    tl.store(out + row * WIDTH + columns, gated * factor * tl.load(scale + columns, inside, 0.0), inside)
