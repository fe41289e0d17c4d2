"""Allocates each kernel's results, chooses its tile and launches it."""

import math

import torch
from torch import Tensor

from octavo_worker.kernels.interface import PAGE, AttentionSpec, Batch, Heads
from octavo_worker.kernels.sparse import Entries, PoolSpec, Rotation, Selection
from octavo_worker.kernels.triton import rowwise
from octavo_worker.kernels.triton.attention.softmax import new_output
from octavo_worker.kernels.triton.attention.tiles import padded_size, shape_of, tiles_for
from octavo_worker.kernels.triton.chips import Chip
from octavo_worker.kernels.triton.launch import cdiv, constant, next_power_of_2
from octavo_worker.kernels.triton.sparse import attention, entries, indexer

_BLOCK = 2048  # the numbers that one program rotates or pools
_INDEXED_BYTES = 16384  # of the keys that the indexer scores at once
_BUSY_PROGRAMS = 2  # of the indexer, on each multiprocessor
_MOST_PARTS = 2048  # of a step's attention. Each takes memory for its sums, so a step with more is not split.


class TritonSparse:
    def __init__(self, device: torch.device, chip: Chip) -> None:
        self._chip = chip
        self._arrivals = torch.zeros(_MOST_PARTS, dtype=torch.int32, device=device)

    def angles(self, batch: Batch, rotary: Tensor, back: int = 0) -> Tensor:
        out = rotary.new_empty(len(batch.rows), rotary.shape[1])
        launch = rowwise.over(entries.look_up_angles, out)
        launch(out=out, rotary=rotary, positions=batch.positions, shifts=batch.rotary_shifts, BACK=back)
        return out

    def rotate(self, x: Tensor, angles: Tensor, spec: Rotation) -> None:
        heads = x.shape[1] // spec.size
        padded = next_power_of_2(spec.size if spec.norm else spec.first + angles.shape[1])
        head_block = min(cdiv(_BLOCK, padded), next_power_of_2(heads))
        entries.rotate[len(x), cdiv(heads, head_block)](
            x=x,
            angles=angles,
            scale=spec.norm.scale if spec.norm else None,
            epsilon=float(spec.norm.epsilon) if spec.norm else 0.0,
            sign=-1.0 if spec.inverse else 1.0,
            STRIDE=x.stride(0),
            HEADS=heads,
            SIZE=spec.size,
            FIRST=spec.first,
            PAIRS=angles.shape[1] // 2,
            INTERLEAVED=spec.interleaved,
            HEAD_BLOCK=head_block,
            PADDED=padded,
        )

    def store(self, x: Tensor, batch: Batch, cache: Entries) -> None:
        launch = rowwise.over(entries.store_entries, x)
        launch(x=x, positions=batch.positions, cache=_paged(batch, cache), STRIDE=x.stride(0))

    def pool(self, batch: Batch, cache: Entries, spec: PoolSpec) -> Tensor:
        taps, size = spec.weights.shape
        out = cache.pages.new_empty(len(batch.rows), size)
        block = min(max(_BLOCK // next_power_of_2(taps), 16), next_power_of_2(size))
        entries.pool[len(out), cdiv(size, block)](
            out=out,
            weights=spec.weights,
            positions=batch.positions,
            cache=_paged(batch, cache),
            TAPS=taps,
            RATIO=spec.ratio,
            DILATION=spec.dilation,
            IS_GATED=spec.is_gated,
            SERIES=spec.series,
            WIDTH=size,
            BLOCK=block,
        )
        return out

    def select(self, queries: Tensor, weights: Tensor | None, batch: Batch, keys: Entries, top_k: int) -> Selection:
        heads = queries.shape[1] // keys.width
        busy = _BUSY_PROGRAMS * self._chip.multiprocessors
        at_once = min(len(queries), busy)  # tokens
        ranks = batch.rows.new_empty(at_once, _most_entries(batch, keys))
        out = batch.rows.new_empty(len(queries), top_k + 1)
        indexer.select[at_once, busy // at_once](
            out=out,
            all_ranks=ranks,
            arrivals=self._arrivals,
            queries=queries,
            weights=weights,
            positions=batch.positions,
            cache=_paged(batch, keys),
            tokens=len(queries),
            ranks_stride=ranks.shape[1],
            STRIDE=queries.stride(0),
            HEADS=heads,
            SIZE=keys.width,
            TOP_K=top_k,
            KEYS=min(max(_INDEXED_BYTES // padded_size(keys.width) // queries.itemsize, 16), 64),
            PADDED_HEADS=padded_size(heads),
            PADDED=padded_size(keys.width),
            num_stages=5,
        )
        return Selection(out, keys.ratio)

    def attend(
        self,
        queries: Tensor,
        batch: Batch,
        spec: AttentionSpec,
        cache: Entries | None,
        selected: Selection | None = None,
        recent: Entries | None = None,
    ) -> Tensor:
        heads = spec.heads
        sharing = heads.query // heads.cached_keys
        # The sums of a program's heads must fit its registers.
        most_together = 64 if self._chip.is_hopper and queries.itemsize == 2 else 16
        group = max(count for count in range(1, most_together + 1) if sharing % count == 0)
        tile = tiles_for(Heads(group, 1, heads.size, heads.latent), queries.itemsize, self._chip).small
        rows = tile.queries if group > 16 else 16
        programs = len(queries) * heads.query // group
        top_k = selected.indices.shape[1] - 1 if selected else 0
        each = selected.ratio // cache.ratio if selected and cache else 1
        most_entries = (top_k + 1) * each - 1 if selected else _most_entries(batch, cache) if cache else 0
        spans = bool(recent) + cdiv(most_entries, attention.SPAN.value)
        parts = spans if programs < self._chip.multiprocessors and programs * spans <= _MOST_PARTS else 1
        out = new_output(queries, spec, programs * parts * rows if parts > 1 else 1, self._arrivals)
        attention.attend_selected[programs, parts](
            out=out,
            all_queries=queries,
            positions=batch.positions,
            cache=_paged(batch, cache) if cache else None,
            selected=selected.indices if selected else None,
            recent=_paged(batch, recent) if recent else None,
            log2_scale=math.log2(math.e) * spec.scale,
            STRIDE=queries.stride(0),
            KV_HEADS=heads.cached_keys,
            TO_VALUES=spec.written_values * heads.size,
            TOP_K=top_k,
            EACH=each,
            SHAPE=shape_of(tile._replace(queries=rows), heads, groups=heads.query // group),
            num_warps=tile.warps,
            num_stages=tile.stages + tile.stages // 2 * bool(selected),  # an index is one more load before a key's
        )
        return out.data


def _most_entries(batch: Batch, cache: Entries) -> int:
    return cdiv(batch.pages[cache.group].shape[1] * PAGE, cache.ratio)


def _paged(batch: Batch, cache: Entries) -> entries.Paged:
    tables = batch.pages[cache.group]
    layout = map(constant, (cache.pages.stride(0), cache.pages.shape[1], cache.ratio, cache.window))
    return entries.Paged(cache.pages, tables, batch.rows, tables.stride(0), *layout)
