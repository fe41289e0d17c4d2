"""Launches attention's plan and its jobs, and checks that its two tiles agree."""

import logging
import math
from collections.abc import Hashable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from octavo_worker.kernels.interface import PAGE, AttentionSpec, Batch, Heads, KVCache, Tiles
from octavo_worker.kernels.triton import agreement
from octavo_worker.kernels.triton.attention.kernel import Layer, attend
from octavo_worker.kernels.triton.attention.plan import COLUMNS, SHORTEST_SPAN, Plan, plan_attention
from octavo_worker.kernels.triton.attention.softmax import new_output
from octavo_worker.kernels.triton.attention.tiles import Tile, for_cache, shape_of, tiles_for
from octavo_worker.kernels.triton.chips import Chip
from octavo_worker.kernels.triton.graphs import SMALL_STEP_ROWS
from octavo_worker.kernels.triton.launch import cdiv

log = logging.getLogger(__name__)

_BUSY_PROGRAMS = 2  # on each multiprocessor
# Room for the parts of split tiles, as a multiple of the busy programs. A tile that finds none is not split.
_SLOTS = 16  # on an H100, for contexts of 4 million tokens in all, over the number of KV heads
_PROBED_TOKENS = 1024  # of the prompt on which the tiles are compared


class Attention:
    def __init__(self, dtype: torch.dtype, chip: Chip) -> None:
        self._dtype = dtype
        self._chip = chip
        self._large_tiles: dict[Hashable, Tile] = {}  # as they were checked, by the kind of layer

    def tile_tokens(self, heads: Heads) -> int:
        return tiles_for(heads, self._dtype.itemsize, self._chip).large.tokens(heads)

    def attend(self, qkv: Tensor, batch: Batch, spec: AttentionSpec, cache: KVCache) -> Tensor:
        tiles = tiles_for(spec.heads, self._dtype.itemsize, self._chip)
        tile = tiles.small
        if len(qkv) > SMALL_STEP_ROWS:
            large = for_cache(tiles.large, spec.heads, cache, self._chip)
            kind = spec.heads, spec.window, spec.is_causal, cache.keys.dtype, large
            if kind not in self._large_tiles:
                self._large_tiles[kind] = large if self._agree(tile, large, batch, spec, cache) else tile
            tile = self._large_tiles[kind]
        return self._launch(qkv, batch, spec, cache, tile)

    def _launch(self, qkv: Tensor, batch: Batch, spec: AttentionSpec, cache: KVCache, tile: Tile) -> Tensor:
        heads = spec.heads
        kind = heads, spec.window, spec.is_causal, tile
        if kind not in batch.plans:
            batch.plans[kind] = self._plan(batch, spec, tile)
        plan: Plan = batch.plans[kind]
        out = new_output(qkv, spec, plan.arrivals.numel() * tile.queries, plan.arrivals, scale=cache.value_scale)
        tiles = tiles_for(heads, self._dtype.itemsize, self._chip)
        has_two_heights = tiles.small.queries != tiles.large.queries
        attend[(len(plan.jobs) * heads.key_value,)](
            out=out,
            qkv=qkv,
            jobs=plan.jobs,
            is_reversed=int(len(qkv) > SMALL_STEP_ROWS),  # a prompt's longest jobs then start first
            lookaheads=None if spec.is_causal else batch.lookaheads,
            pages=batch.pages[cache.group],
            pages_stride=batch.pages[cache.group].stride(0),
            keys=cache.keys,
            values=cache.values,
            key_tiles=_in_tiles(cache.keys, heads, tile),
            value_tiles=_in_tiles(cache.values, heads, tile),
            log2_scale=math.log2(math.e) * spec.scale * cache.key_scale,  # its softmax is in powers of 2
            SHAPE=shape_of(tile, heads, groups=heads.key_value),
            LAYER=Layer(spec.qkv_heads, cache.keys.stride(0), spec.window, sums_by_product=has_two_heights),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        return out.data

    def _plan(self, batch: Batch, spec: AttentionSpec, tile: Tile) -> Plan:
        """Its tables have room for the worst case."""
        heads = spec.heads
        tokens = len(batch.rows)
        num_requests, max_pages = batch.pages[0].shape
        batch_tile_tokens = self.tile_tokens(heads)
        max_batch_tiles = min(tokens, tokens // batch_tile_tokens + num_requests)  # a request may end in a short one
        max_tiles = min(tokens, tokens // tile.tokens(heads) + max_batch_tiles)  # and so may each of those
        num_programs = cdiv(_BUSY_PROGRAMS * self._chip.multiprocessors, heads.key_value)
        max_spans = cdiv(max_pages * PAGE, SHORTEST_SPAN)
        num_slots = min(min(max_tiles, num_programs) * max_spans, _SLOTS * num_programs) if max_spans > 1 else 0
        cuts = cdiv(batch_tile_tokens, tile.tokens(heads))
        max_jobs = min(max_tiles, max_batch_tiles * cuts) + num_slots
        # One table, so that one launch zeroes it. The jobs' part is whole 16 bytes, to keep the rest aligned.
        jobs_size = cdiv(max_jobs, 4) * 4 * COLUMNS.value
        table = batch.rows.new_zeros(jobs_size + max(num_slots, 1) * heads.key_value)
        plan = Plan(
            jobs=table[:jobs_size].view(-1, COLUMNS.value)[:max_jobs],
            arrivals=table[jobs_size:].view(-1, heads.key_value),
        )
        plan_attention[(1,)](
            jobs=plan.jobs,
            starts=batch.tiles[batch_tile_tokens].starts,
            sizes=batch.tiles[batch_tile_tokens].sizes,
            rows=batch.rows,
            positions=batch.positions,
            lookaheads=None if spec.is_causal else batch.lookaheads,
            num_tiles=max_batch_tiles,
            num_programs=num_programs,
            num_slots=num_slots,
            TILE_TOKENS=tile.tokens(heads),
            CUTS=cuts,
            WINDOW=spec.window,
            KEYS=tile.keys,
        )
        return plan

    def _agree(self, small: Tile, large: Tile, batch: Batch, spec: AttentionSpec, cache: KVCache) -> bool:
        """On a random prompt, in a cache of its own with the same strides, so that the very same kernels run."""
        if large == small or self._chip.is_interpreted:
            return True
        device = cache.keys.device
        num_pages = _PROBED_TOKENS // PAGE
        random_rows = partial(agreement.random_rows, dtype=self._dtype, device=device)
        pool = random_rows(2 * num_pages, cache.keys.stride(0))
        if cache.keys.itemsize == 1:
            pool = pool.to(torch.float8_e4m3fn).view(cache.keys.dtype)
        pages = pool[:, : cache.keys.shape[1]]
        cache = cache._replace(keys=pages[:num_pages], values=pages[num_pages:], group=0)
        qkv = random_rows(_PROBED_TOKENS, spec.qkv_heads * spec.heads.size)
        spec = replace(spec, scale=spec.heads.size**-0.5)  # so that no one key takes all the weight
        prompt = _one_prompt(batch, self.tile_tokens(spec.heads))
        expected = self._launch(qkv, prompt, spec, cache, small)
        fault = agreement.find_fault(lambda: self._launch(qkv, prompt, spec, cache, large), expected)
        if fault:
            log.info(
                "a slower kernel serves attention with heads of %d in prompts: %s %s", spec.heads.size, large, fault
            )
        return not fault


def _in_tiles(pages: Tensor, heads: Heads, tile: Tile) -> TensorDescriptor | None:
    if not tile.uses_tma:
        return None
    return TensorDescriptor.from_tensor(pages.unflatten(1, (-1, heads.size)), [tile.keys // PAGE, PAGE, heads.size])


def _one_prompt(like: Batch, tile_tokens: int) -> Batch:
    """Its pages are in order."""
    counting = torch.arange(_PROBED_TOKENS, dtype=torch.int32, device=like.rows.device)
    starts = counting * tile_tokens
    return Batch(
        rows=torch.zeros_like(counting),
        positions=counting,
        history=like.history,
        pages=[counting[None, : _PROBED_TOKENS // PAGE]],
        tiles={tile_tokens: Tiles(starts=starts, sizes=(_PROBED_TOKENS - starts).clamp(0, tile_tokens))},
        lookaheads=torch.zeros_like(counting),
    )
