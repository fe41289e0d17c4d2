"""Where things lie in a request's state, in the pool, in the log and in a step's scratch.

One layer's state is, in this order:

    matrices  [value heads, value size, block] float32, as they were before the chunk of the request's last token
    tails     [vector heads - key heads, CHUNK, block], that chunk's keys, values and KDA's inputs to its decays so far
    inputs    [convolved heads, taps, block], the convolution's last inputs, each in slot `position % taps`
    gates     [value heads, CHUNK, 2] float32, that chunk's logits for beta and, but for KDA, inputs to the decay

Tails and inputs have the model's type. A matrix changes only once in a chunk. What belongs to no token yet is never
written, and may be NaN.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from octavo_worker.kernels.recurrence import LINE, DeltaSpec
from octavo_worker.kernels.triton.delta_net.runs import CHUNK, PlacedRun, Runs
from octavo_worker.kernels.triton.launch import cdiv, next_power_of_2

_LINE = tl.constexpr(LINE)
_FLOAT_BITS = tl.constexpr(32)


class Layout(NamedTuple):
    """One layer's sizes. Kernels take it as a constant."""

    key_heads: int
    value_heads: int
    convolved_heads: int  # of queries, keys and values
    vector_heads: int  # those, and then in KDA each value head's inputs to its decays
    key_size: int
    value_size: int
    taps: int
    decays: int  # of a value head
    is_mamba: bool
    convolved_width: int  # the convolution's columns, after which a token in the log has its `ba`
    ba_width: int
    log_width: int
    block: int  # the numbers in a vector: a head of either size, padded to a power of two
    # In floats:
    vector_floats: int  # of a vector in the model's type; whole lines
    tails: int  # where they begin
    inputs: int  # where they begin
    gates: int  # where they begin
    floats: int  # of the whole state; a multiple of `block`, so that the next layer's vectors are aligned too


class Pool(NamedTuple):
    floats: tl.tensor  # [slabs, pages, row]
    tables: tl.tensor  # [rows, pages] int32: each state's pages
    slab_stride: tl.tensor
    table_stride: tl.constexpr
    slabs: tl.constexpr
    row: tl.constexpr  # a page's floats in one slab
    has_whole_vectors: tl.constexpr  # no vector of a state straddles two rows


class Scratch(NamedTuple):
    """A step's chunks. Rows that belong to no token are never written in `vectors`, and may be NaN."""

    vectors: tl.tensor  # [chunks, vector heads, CHUNK, block], padded with zeros
    gates: tl.tensor  # [chunks, value heads, CHUNK, 2] float32: the logits for beta, and the inputs to the decay
    squares: tl.tensor  # [chunks, value heads, 2, CHUNK, CHUNK]: the solve's matrix, and the queries' scores
    log_decays: tl.tensor  # [chunks, value heads, CHUNK, 1 or block] float32, summed from the chunk's beginning
    dt: tl.tensor  # [chunks, value heads, CHUNK] float32, for Mamba2


def layout_of(spec: DeltaSpec, itemsize: int) -> Layout:
    taps = len(spec.convolution)
    numbers_in_a_float = 4 // itemsize
    block = next_power_of_2(max(spec.key_size, spec.value_size, LINE * numbers_in_a_float))
    vector_floats = block // numbers_in_a_float
    tails = spec.value_heads * spec.value_size * block
    vector_heads = spec.convolved_heads + (spec.value_heads if spec.decays > 1 else 0)
    inputs = tails + (vector_heads - spec.key_heads) * CHUNK.value * vector_floats
    gates = inputs + spec.convolved_heads * taps * vector_floats
    end = gates + spec.value_heads * CHUNK.value * 2
    return Layout(
        key_heads=spec.key_heads,
        value_heads=spec.value_heads,
        convolved_heads=spec.convolved_heads,
        vector_heads=vector_heads,
        key_size=spec.key_size,
        value_size=spec.value_size,
        taps=taps,
        decays=spec.decays,
        is_mamba=spec.is_mamba,
        convolved_width=spec.convolution.shape[1],
        ba_width=spec.ba_width,
        log_width=spec.log_width,
        block=block,
        vector_floats=vector_floats,
        tails=tails,
        inputs=inputs,
        gates=gates,
        floats=cdiv(end, block) * block,
    )


@triton.jit
def matrix_floats(head: tl.tensor, columns: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    return (head * LAYOUT.value_size + columns) * LAYOUT.block


@triton.jit
def tail_floats(head: tl.tensor, lanes: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """`head` counts through the vector heads. Those of queries have no tail."""
    return LAYOUT.tails + ((head - LAYOUT.key_heads) * CHUNK + lanes) * LAYOUT.vector_floats


@triton.jit
def input_floats(head: tl.tensor, slot: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    return LAYOUT.inputs + (head * LAYOUT.taps + slot) * LAYOUT.vector_floats


@triton.jit
def gate_floats(head: tl.tensor, lanes: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """Of pairs, which never straddle two rows of the pool: those have an even length."""
    return LAYOUT.gates + 2 * (head * CHUNK + lanes)


@triton.jit
def token_rows(
    runs: Runs,
    run: PlacedRun,
    position: tl.tensor,
    batch: tl.tensor,
    log: tl.tensor,
    BATCH_WIDTH: tl.constexpr,
    LOG_WIDTH: tl.constexpr,
) -> tl.tensor:
    """Pointers to the inputs of a run's tokens, in the log or in the batch."""
    is_logged = (position >= run.start) & (position < run.batch_start)
    slot = tl.load(runs.slots + (position + run.to_logged), is_logged, 0)
    in_batch = batch + (position + run.to_token).to(tl.int64) * BATCH_WIDTH
    return tl.where(is_logged, log + slot.to(tl.int64) * LOG_WIDTH, in_batch)


@triton.jit
def locate(pool: Pool, state: tl.tensor, floats: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """The offsets in the pool of some floats of a state. `state` is its row of the page tables."""
    piece = floats // pool.row
    page = tl.load(pool.tables + state * pool.table_stride + piece // pool.slabs, exists, 0).to(tl.int64)
    return (piece % pool.slabs).to(tl.int64) * pool.slab_stride + page * pool.row + floats % pool.row


@triton.jit
def vector_pointers(
    pool: Pool,
    state: tl.tensor,
    firsts: tl.tensor,
    exists: tl.tensor,
    TYPE: tl.constexpr,
    BLOCK: tl.constexpr,
    AXIS: tl.constexpr = 1,
) -> tl.tensor:
    """To the numbers of the vectors that begin at the floats `firsts` of a state. Each vector lies along `AXIS`."""
    within = tl.expand_dims(tl.arange(0, BLOCK), 1 - AXIS)
    if pool.has_whole_vectors:
        starts = pool.floats + tl.multiple_of(locate(pool, state, firsts, exists), _LINE)
        pointers = tl.expand_dims(starts.to(tl.pointer_type(TYPE)), AXIS) + within
    else:  # slow: each number's page is looked up
        IN_A_FLOAT: tl.constexpr = _FLOAT_BITS // TYPE.primitive_bitwidth
        floats = tl.expand_dims(firsts, AXIS) + within // IN_A_FLOAT
        offsets = locate(pool, state, floats, tl.expand_dims(exists, AXIS))
        pointers = pool.floats.to(tl.pointer_type(TYPE)) + (offsets * IN_A_FLOAT + within % IN_A_FLOAT)
    return pointers
