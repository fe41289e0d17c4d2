"""Allocates a step's scratch, chooses the scan's tile and launches the kernels."""

import logging
from dataclasses import replace
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from octavo_runtime.errors import StartupError
from octavo_worker.kernels.interface import Batch, Run
from octavo_worker.kernels.recurrence import LINE, DeltaSpec, StateCache
from octavo_worker.kernels.triton import agreement
from octavo_worker.kernels.triton.chips import Chip
from octavo_worker.kernels.triton.delta_net.convolution import convolve, remember
from octavo_worker.kernels.triton.delta_net.delta_rule import gated_norm, prepare, scan
from octavo_worker.kernels.triton.delta_net.layout import Layout, Pool, Scratch, layout_of
from octavo_worker.kernels.triton.delta_net.runs import CHUNK, Runs, scratch_chunks
from octavo_worker.kernels.triton.graphs import SMALL_STEP_ROWS
from octavo_worker.kernels.triton.launch import cdiv, next_power_of_2

log = logging.getLogger(__name__)

_PROBED_TOKENS = 256  # of the prompt on which the scan's tiles are compared

# What one program takes.
_CONVOLVED_HEADS = 16
_NORMED_COLUMNS = 1024

_MAX_CHUNKS = 65_535  # CUDA's limit on a grid's second and third dimensions; a step has fewer runs than chunks
_MAX_STATE_FLOATS = 2**31  # offsets within a state have 32 bits


class ScanTile(NamedTuple):
    columns: int  # of a matrix
    warps: int
    stages: int


_PROMPT_TILE = ScanTile(columns=32, warps=4, stages=3)
_DECODE_TILE = ScanTile(columns=16, warps=1, stages=1)
_LEAN_TILE = ScanTile(columns=16, warps=4, stages=1)  # for heads so large that fetching ahead overflows shared memory
_LARGE_HEAD_BYTES = 1024
_ONE_WARP_BLOCK = 128


def scan_tile(tokens: int, block: int, itemsize: int, chip: Chip, decays: int = 1) -> ScanTile:
    """The tile for decoding was measured only on Hopper, in 16 bits. Elsewhere one serves all of a model's steps."""
    if block * itemsize >= _LARGE_HEAD_BYTES:
        return _LEAN_TILE
    fits_one_warp = block <= _ONE_WARP_BLOCK and decays == 1  # or else its loop would spill registers
    if chip.is_hopper and itemsize == 2 and fits_one_warp and tokens <= SMALL_STEP_ROWS:
        return _DECODE_TILE
    return _PROMPT_TILE


class TritonRecurrent:
    """Runs such layers, with the tile for decoding only where it gives the bits of the one for prompts."""

    def __init__(self, dtype: torch.dtype, chip: Chip) -> None:
        self._dtype = dtype
        self._chip = chip
        self._may_decode: dict[Layout, bool] = {}

    def state_lines(self, spec: DeltaSpec) -> int:
        return layout_of(spec, self._dtype.itemsize).floats // LINE

    def delta_net(
        self, qkv: Tensor, gates: Tensor, ba: Tensor, batch: Batch, spec: DeltaSpec, state: StateCache
    ) -> Tensor:
        layout = layout_of(spec, qkv.itemsize)
        tile = scan_tile(len(qkv), block=layout.block, itemsize=qkv.itemsize, chip=self._chip, decays=layout.decays)
        if tile == _DECODE_TILE and not self._chip.is_interpreted:
            if layout not in self._may_decode:
                self._may_decode[layout] = _tiles_agree(qkv, ba, batch, spec, state)
            tile = tile if self._may_decode[layout] else _PROMPT_TILE
        return _gated_norm(_launch(qkv, ba, batch, spec, state, tile), gates, spec)


def _tiles_agree(qkv: Tensor, ba: Tensor, batch: Batch, spec: DeltaSpec, state: StateCache) -> bool:
    """On a random prompt of the given layer, which starts from zeros and writes no state."""
    assert batch.states
    qkv = agreement.random_rows(_PROBED_TOKENS, qkv.shape[1], qkv.dtype, qkv.device)
    ba = agreement.random_rows(_PROBED_TOKENS, ba.shape[1], ba.dtype, ba.device)
    runs = torch.zeros_like(batch.states.runs)
    runs[0] = runs.new_tensor(Run(first_token=0, source=-1, repeats=0, first_stop=0, end_stop=1))
    states = batch.states._replace(runs=runs, stops=runs.new_tensor([[_PROBED_TOKENS, -1]]))
    prompt = replace(batch, positions=torch.arange(_PROBED_TOKENS, dtype=torch.int32, device=qkv.device), states=states)
    expected = _launch(qkv, ba, prompt, spec, state, _PROMPT_TILE)
    fault = agreement.find_fault(lambda: _launch(qkv, ba, prompt, spec, state, _DECODE_TILE), expected)
    if fault:
        log.info("a slower kernel serves the recurrent layers in small steps: %s %s", _DECODE_TILE, fault)
    return not fault


def _launch(qkv: Tensor, ba: Tensor, batch: Batch, spec: DeltaSpec, state: StateCache, tile: ScanTile) -> Tensor:
    states = batch.states
    assert states
    tokens, input_width = qkv.shape
    num_runs = min(tokens, len(states.runs))
    run_block = next_power_of_2(len(states.runs))
    chunks = scratch_chunks(tokens, num_runs)
    layout = layout_of(spec, qkv.itemsize)
    first_float = state.first_line * LINE
    _check_limits(tokens=tokens, num_runs=num_runs, state_floats=first_float + layout.floats)
    shared = {
        "scratch": _new_scratch(qkv, chunks, layout),
        "runs": Runs(table=states.runs, stops=states.stops, positions=batch.positions),
        "pool": _pool(state, tables=states.pages, layout=layout),
        "first_float": first_float,
        "LAYOUT": layout,
    }
    convolve[tokens, cdiv(spec.convolved_heads, _CONVOLVED_HEADS)](
        qkv=qkv,
        weights=spec.convolution,
        bias=spec.convolution_bias,
        num_runs=num_runs,
        INPUT_WIDTH=input_width,
        RUN_BLOCK=run_block,
        HEAD_BLOCK=_CONVOLVED_HEADS,
        **shared,
    )
    prepare[spec.value_heads, chunks](
        ba=ba,
        decay_terms=spec.decay_terms,
        least_dt=float(spec.dt_limits[0]),
        most_dt=float(spec.dt_limits[1]),
        num_runs=num_runs,
        RUN_BLOCK=run_block,
        LOG_DECAY_BOUND=float(spec.log_decay_bound),
        num_warps=1 if layout.decays == 1 else 4,
        **shared,
    )
    remember[layout.vector_heads, num_runs](qkv=qkv, INPUT_WIDTH=input_width, num_warps=1, **shared)
    scanned = qkv.new_empty(tokens, spec.value_heads * spec.value_size)
    columns = min(tile.columns, layout.block)
    scan[cdiv(spec.value_size, columns), spec.value_heads, num_runs](
        out=scanned, skips=spec.skips, COLUMNS=columns, STAGES=tile.stages, num_warps=tile.warps, **shared
    )
    return scanned


def _gated_norm(x: Tensor, gates: Tensor, spec: DeltaSpec) -> Tensor:
    out = torch.empty_like(x)
    block = next_power_of_2(spec.norm_size)
    groups = cdiv(_NORMED_COLUMNS, block)
    gated_norm[len(x), cdiv(x.shape[1], groups * spec.norm_size)](
        out=out,
        x=x,
        gates=gates,
        gates_stride=gates.stride(0),
        scale=spec.norm_scale,
        epsilon=float(spec.epsilon),
        WIDTH=x.shape[1],
        SIZE=spec.norm_size,
        BLOCK=block,
        GROUP_BLOCK=groups,
        SIGMOID_GATE=spec.sigmoid_gate,
        GATES_FIRST=spec.is_mamba,
    )
    return out


def _check_limits(tokens: int, num_runs: int, state_floats: int) -> None:
    """The largest step first runs at start-up, so no request meets these."""
    if scratch_chunks(tokens, num_runs) > _MAX_CHUNKS:
        raise StartupError(
            f"a step of {tokens} tokens and {num_runs} requests is too large for recurrent layers on a GPU: "
            "lower --max-num-batched-tokens or --max-num-seqs"
        )
    if state_floats > _MAX_STATE_FLOATS:
        raise StartupError("a request's recurrent state takes over 8 GiB on one GPU: raise --tensor-parallel-size")


def _new_scratch(like: Tensor, chunks: int, layout: Layout) -> Scratch:
    rows = CHUNK.value
    decays = 1 if layout.decays == 1 else layout.block
    return Scratch(
        vectors=like.new_empty(chunks, layout.vector_heads, rows, layout.block),
        gates=like.new_empty(chunks, layout.value_heads, rows, 2, dtype=torch.float32),
        squares=like.new_empty(chunks, layout.value_heads, 2, rows, rows),
        log_decays=like.new_empty(chunks, layout.value_heads, rows, decays, dtype=torch.float32),
        dt=like.new_empty(chunks, layout.value_heads, rows, dtype=torch.float32),
    )


def _pool(state: StateCache, tables: Tensor, layout: Layout) -> Pool:
    slabs, _, row = state.pool.shape
    is_aligned = row % layout.block == 0 and state.first_line * LINE % layout.block == 0
    return Pool(
        floats=state.pool,
        tables=tables,
        slab_stride=state.pool.stride(0),
        table_stride=tl.constexpr(tables.stride(0)),
        slabs=tl.constexpr(slabs),
        row=tl.constexpr(row),
        has_whole_vectors=tl.constexpr(is_aligned),
    )
