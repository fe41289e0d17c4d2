"""`SparseKernels` on a CPU."""

from torch import Tensor

from octavo_worker.kernels.cpu import entries, selection
from octavo_worker.kernels.cpu.program import ALL_ROWS, Argument, Tasks
from octavo_worker.kernels.cpu.recorder import Recorder
from octavo_worker.kernels.cpu.selection import BINS, RUN
from octavo_worker.kernels.cpu.simd import LANES, vectors_for
from octavo_worker.kernels.interface import PAGE, AttentionSpec, Batch
from octavo_worker.kernels.sparse import Entries, PoolSpec, Rotation, Selection

_MOST_SHARES = 8  # of one token's entries, among the threads; each share's best take memory for every token


class CpuSparse:
    def __init__(self, recorder: Recorder) -> None:
        self._call = recorder.call
        self._compute = recorder.compute
        self._shares = min(recorder.threads, _MOST_SHARES)

    def angles(self, batch: Batch, rotary: Tensor, back: int = 0) -> Tensor:
        where = {"positions": batch.positions, "shifts": batch.rotary_shifts}
        return self._compute(
            entries.look_up_angles, len(batch.rows), rotary.shape[1], rotary=rotary, back=back, **where
        )

    def rotate(self, x: Tensor, angles: Tensor, spec: Rotation) -> None:
        self._call(
            entries.rotate,
            len(x),
            x=x,
            angles=angles,
            pairs=angles.shape[1] // 2,
            size=spec.size,
            first_turning=spec.first,
            interleaved=spec.interleaved,
            sign=-1.0 if spec.inverse else 1.0,
            scale=spec.norm.scale if spec.norm else None,
            epsilon=float(spec.norm.epsilon if spec.norm else 0),
        )

    def store(self, x: Tensor, batch: Batch, cache: Entries) -> None:
        self._call(entries.store_entries, len(x), x=x, **_paged(batch, cache))

    def pool(self, batch: Batch, cache: Entries, spec: PoolSpec) -> Tensor:
        taps, size = spec.weights.shape
        return self._compute(
            entries.pool,
            len(batch.rows),
            size,
            Tasks(rows_per_task=1, scratch_floats=taps * (cache.width + LANES)),
            weights=spec.weights,
            taps=taps,
            pooled_tokens=spec.ratio,
            dilation=spec.dilation,
            is_gated=spec.is_gated,
            series=spec.series,
            **_paged(batch, cache),
        )

    def select(self, queries: Tensor, weights: Tensor | None, batch: Batch, keys: Entries, top_k: int) -> Selection:
        heads = queries.shape[1] // keys.width
        most_entries = batch.pages[keys.group].shape[1] * PAGE // keys.ratio
        top_k = min(top_k, most_entries)
        operands = (heads + LANES + RUN) * (keys.width + LANES + RUN)
        tasks = Tasks(rows_per_task=1, scratch_floats=operands + 2 * max(most_entries, self._shares * top_k) + BINS)
        nominees = self._compute(
            selection.nominate,
            len(queries),
            2 * self._shares * top_k + 1,
            tasks._replace(parts=self._shares),
            queries=queries,
            weights=weights,
            heads=heads,
            size=keys.width,
            top_k=top_k,
            parts=self._shares,
            **_paged(batch, keys),
        )
        indices = self._compute(
            selection.select,
            len(queries),
            top_k + 1,
            tasks,
            nominees=nominees,
            top_k=top_k,
            parts=self._shares,
            positions=batch.positions,
            ratio=keys.ratio,
        )
        return Selection(indices, keys.ratio)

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
        group = heads.query // heads.cached_keys
        far = cache or recent  # the kernel needs pointers of the right types, also where it reads nothing
        near = recent or cache
        assert far and near
        scratch_floats = (RUN + 2 * LANES) * (far.width + 3 * LANES)
        return self._compute(
            selection.attend,
            len(queries),
            heads.query * heads.value_size,
            Tasks(rows_per_task=1, parts=heads.cached_keys * vectors_for(group), scratch_floats=scratch_floats),
            queries=queries,
            group=group,
            kv_heads=heads.cached_keys,
            size=heads.size,
            latent=heads.latent,
            scale=float(spec.scale),
            sinks=spec.sinks,
            selected=selected.indices if selected else None,
            top_k=selected.indices.shape[1] - 1 if selected else ALL_ROWS if cache else 0,
            selected_ratio=(selected or far).ratio,
            window=recent.window if recent else 0,
            recent=near.pages,
            recent_pages=batch.pages[near.group],
            **_paged(batch, far),
        )


def _paged(batch: Batch, cache: Entries) -> dict[str, Argument]:
    return {
        "rows": batch.rows,
        "positions": batch.positions,
        "cache": cache.pages,
        "pages": batch.pages[cache.group],
        "page_size": cache.pages.shape[1],
        "ratio": cache.ratio,
    }
