"""The causal convolution, which fills a step's chunks, and the writing of its inputs and of last chunks to states."""

import triton
import triton.language as tl

from octavo_worker.kernels.triton import launch
from octavo_worker.kernels.triton.delta_net import layout
from octavo_worker.kernels.triton.delta_net.layout import Pool, Scratch, locate, vector_pointers
from octavo_worker.kernels.triton.delta_net.runs import CHUNK, Runs, find_run, last_position, read_run, target_row
from octavo_worker.kernels.triton.rowwise import sigmoid

_L2_EPSILON = tl.constexpr(1e-6)


@triton.jit
def _head_columns(head: tl.tensor, LAYOUT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """For a convolved head, or a column of them: their columns of the input, and which of those exist."""
    within = tl.arange(0, LAYOUT.block)[None, :]
    if LAYOUT.key_size == LAYOUT.value_size:
        size = LAYOUT.key_size
    else:
        size = tl.where(head >= 2 * LAYOUT.key_heads, LAYOUT.value_size, LAYOUT.key_size)
    return 2 * LAYOUT.key_heads * (LAYOUT.key_size - size) + head * size + within, within < size


@launch.kernel("first_float", "num_runs")
def convolve(
    scratch: Scratch,
    qkv: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor | None,
    runs: Runs,
    num_runs: int,
    pool: Pool,
    first_float: int,
    LAYOUT: tl.constexpr,
    INPUT_WIDTH: tl.constexpr,
    RUN_BLOCK: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
) -> None:
    """Some heads of one token, into its row of its chunk. A delta net normalizes its queries and keys."""
    launch.begin_short()
    TYPE: tl.constexpr = qkv.dtype.element_ty
    TAPS: tl.constexpr = LAYOUT.taps
    BLOCK: tl.constexpr = LAYOUT.block
    WIDTH: tl.constexpr = 2 * LAYOUT.key_heads * LAYOUT.key_size + LAYOUT.value_heads * LAYOUT.value_size
    token = tl.program_id(0)
    run = read_run(runs, find_run(runs, token, num_runs, RUN_BLOCK, BY_CHUNK=False))
    position = token - run.to_token
    if (run.first_stop == run.end_stop) | (position >= run.end):  # padding
        return
    heads = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)
    head = heads[:, None]
    columns, inside = _head_columns(head, LAYOUT)
    inside &= head < LAYOUT.convolved_heads

    x = tl.zeros((HEAD_BLOCK, BLOCK), tl.float32) if bias is None else tl.load(bias + columns, inside, 0.0)
    for tap in tl.static_range(TAPS):
        earlier = position - (TAPS - 1 - tap)
        in_batch = qkv + (earlier + run.to_token).to(tl.int64) * INPUT_WIDTH + columns
        inputs = tl.load(in_batch, inside & (earlier >= run.start), 0.0)
        if tap < TAPS - 1:
            is_old = (earlier >= 0) & (earlier < run.start)
            floats = first_float + layout.input_floats(heads, (earlier + TAPS) % TAPS, LAYOUT)
            exists = (heads < LAYOUT.convolved_heads) & is_old
            in_state = vector_pointers(pool, run.source, floats, exists, TYPE, BLOCK)
            inputs = tl.where(is_old, tl.load(in_state, inside & is_old, 0.0), inputs)
        x = tl.fma(inputs.to(tl.float32), tl.load(weights + tap * WIDTH + columns, inside, 0.0), x)
    x *= sigmoid(x)

    if not LAYOUT.is_mamba:
        squared_length = tl.sum(x * x, 1, keep_dims=True) + _L2_EPSILON
        factor = tl.rsqrt(squared_length * tl.where(head < LAYOUT.key_heads, LAYOUT.key_size, 1))
        x = tl.where(head >= 2 * LAYOUT.key_heads, x, x * factor)
    chunk = (position // CHUNK + run.to_scratch).to(tl.int64)
    vector = (chunk * LAYOUT.vector_heads + head) * CHUNK + position % CHUNK
    places = scratch.vectors + (vector * BLOCK + tl.arange(0, BLOCK)[None, :])
    tl.store(places, x, head < LAYOUT.convolved_heads)


@launch.kernel("first_float")
def remember(
    scratch: Scratch,
    qkv: tl.tensor,
    runs: Runs,
    pool: Pool,
    first_float: int,
    LAYOUT: tl.constexpr,
    INPUT_WIDTH: tl.constexpr,
) -> None:
    """At each of a run's stops, write all that one vector head has in a state, except a matrix.

    The state that the run started from gets only what is new. Any other gets everything.
    """
    launch.begin_short()
    TYPE: tl.constexpr = qkv.dtype.element_ty
    TAPS: tl.constexpr = LAYOUT.taps
    BLOCK: tl.constexpr = LAYOUT.block
    head = tl.program_id(0)
    value_head = head - 2 * LAYOUT.key_heads
    is_convolved = head < LAYOUT.convolved_heads
    run = read_run(runs, tl.program_id(1))
    lanes = tl.arange(0, CHUNK)
    slots = tl.arange(0, triton.next_power_of_2(TAPS))
    within = tl.arange(0, BLOCK)[None, :]
    pair = tl.arange(0, 2)[None, :]
    columns, inside = _head_columns(head, LAYOUT)
    for stop in tl.range(run.first_stop, run.end_stop, num_stages=1):
        last = last_position(runs, run, stop, exists=True)
        target = target_row(runs, stop, exists=True)
        is_copy = target != run.source

        position = last - (last + TAPS - slots) % TAPS
        has_input = (
            is_convolved & (slots < TAPS) & (position >= 0) & (target >= 0) & ((position >= run.start) | is_copy)
        )
        is_old = has_input & (position < run.start)
        floats = first_float + layout.input_floats(head, slots, LAYOUT)
        in_state = vector_pointers(pool, run.source, floats, is_old, TYPE, BLOCK)
        in_batch = qkv + (position + run.to_token).to(tl.int64)[:, None] * INPUT_WIDTH + columns
        inputs = tl.load(tl.where(is_old[:, None], in_state, in_batch), has_input[:, None] & inside)
        input_places = vector_pointers(pool, target, floats, has_input, TYPE, BLOCK)

        rows = last // CHUNK * CHUNK + lanes
        has_tail = (rows <= last) & (head >= LAYOUT.key_heads) & (target >= 0) & ((rows >= run.start) | is_copy)
        chunk = (last // CHUNK + run.to_scratch).to(tl.int64)
        vectors = (chunk * LAYOUT.vector_heads + head) * CHUNK + lanes[:, None]
        tail = tl.load(scratch.vectors + vectors * BLOCK + within, has_tail[:, None])
        tail_firsts = first_float + layout.tail_floats(head, lanes, LAYOUT)
        tail_places = vector_pointers(pool, target, tail_firsts, has_tail, TYPE, BLOCK)

        has_gates = has_tail & is_convolved & (value_head >= 0)
        pairs = (chunk * LAYOUT.value_heads + value_head) * CHUNK + lanes[:, None]
        gates = tl.load(scratch.gates + 2 * pairs + pair, has_gates[:, None])
        gate_firsts = first_float + layout.gate_floats(value_head, lanes, LAYOUT)
        gate_places = pool.floats + locate(pool, target, gate_firsts, has_gates)

        # All loads come first, so that they wait for memory together.
        tl.store(input_places, inputs, has_input[:, None] & inside)
        tl.store(tail_places, tail, has_tail[:, None])
        tl.store(gate_places[:, None] + pair, gates, has_gates[:, None])
        tl.debug_barrier()  # the next stop may overwrite the inputs that this one has read
