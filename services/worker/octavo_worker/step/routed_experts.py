"""Reporting the experts that each token took, which a trainer replays.

They are kept in the KV pool, as one more layer's cache. So whatever brings back a token's keys, from the prefix cache
or from a lower tier, brings back its experts too.
"""

import dataclasses
import math
from functools import partial

import torch
from msgspec.structs import replace
from torch import Tensor

from octavo_proto.steps import NewRequest, RoutedExperts, StepResult, WorkerInfo
from octavo_worker.kernels.interface import PAGE, Batch
from octavo_worker.kernels.transfers import Download
from octavo_worker.layers.decoder import PagedCache
from octavo_worker.models.base import ModelConfig
from octavo_worker.step.parts import PendingResult, StepPart
from octavo_worker.step.rows import Row, StepPlan
from octavo_worker.step.runner import MakePart, StepContext

_ALIGNMENT = 64  # bytes of a token, so that a page leaves the caches beside it aligned
_MAX_READ_TOKENS = 2048  # of a cached prefix at once, so that a long one needs no more of the device's memory


def load_routed_experts(config: ModelConfig, top_k: int) -> tuple[MakePart, PagedCache]:
    """The cache must join the KV pool."""
    shape = config.num_hidden_layers, top_k, 1 if config.expert_count <= 256 else 2
    page_bytes = PAGE * _ALIGNMENT * math.ceil(math.prod(shape) / _ALIGNMENT)
    cache = PagedCache(page_size=page_bytes // torch.int32.itemsize, window=0, has_values=False, dtype=torch.int32)
    return partial(ExpertReports, cache, shape), cache


class ExpertReports(StepPart):
    """It reports every position that it computes, a draft token's too. If that is rejected, it is computed again."""

    def __init__(self, cache: PagedCache, shape: tuple[int, int, int], context: StepContext) -> None:
        """`shape` is the layers, a token's experts in each, and the bytes of an id."""
        layers, top_k, id_bytes = self._shape = shape
        self._cache = cache
        self._context = context
        self._id_type = torch.uint8 if id_bytes == 1 else torch.int16
        # A layer with no experts leaves its zeros.
        self._routed = context.rows.history.new_zeros(layers, context.inputs.max_tokens, top_k)
        self._first_wanted: dict[Row, int] = {}  # a position, for the rows that want any
        self._uncomputed: set[Row] = set()  # those of them that have not yet been in a step

    def add(self, row: Row, request: NewRequest) -> None:
        if (start := request.sampling.routed_experts_start) is not None:
            is_resumed = row.length > row.prompt_length  # so its caller has all but the last token's
            self._first_wanted[row] = row.length - 1 if is_resumed else start
            self._uncomputed.add(row)

    def release(self, row: Row) -> None:
        self._first_wanted.pop(row, None)
        self._uncomputed.discard(row)

    def extend(self, batch: Batch) -> Batch:
        return dataclasses.replace(batch, routed_experts=self._routed)

    def read(self, plan: StepPlan[Row], hidden: Tensor, pending: PendingResult) -> None:
        """The cache is written first, since a row's prefix may be what another row computes in this very step."""
        batch = self._context.inputs.tokens(plan.num_tokens)
        by_token = self._routed[:, : plan.num_tokens].transpose(0, 1)
        data = by_token.to(self._id_type).contiguous().flatten(1).view(torch.uint8)
        pool, places = self._locate(batch.rows, batch.positions)
        pool[places] = data
        computed = []
        for row, start, tokens in plan.chunks():
            if row in self._uncomputed:
                self._uncomputed.remove(row)
                self._report_cached(row, end=start, pending=pending)
            if row in self._first_wanted:
                computed.append((row.request_id, self._first_wanted[row], tokens))
        if computed:  # only the device knows the true positions, after a step with rejected draft tokens
            pending.readers.append(partial(_read, Download([batch.positions, data]), computed))

    def describe(self, info: WorkerInfo) -> WorkerInfo:
        return replace(info, experts_shape=self._shape)

    def _report_cached(self, row: Row, end: int, pending: PendingResult) -> None:
        for first in range(self._first_wanted[row], end, _MAX_READ_TOKENS):
            positions = torch.arange(first, min(first + _MAX_READ_TOKENS, end), device=self._routed.device)
            pool, places = self._locate(row.index, positions)
            runs = [(row.request_id, first, slice(0, len(positions)))]
            pending.readers.append(partial(_read, Download([positions, pool[places]]), runs))

    def _locate(self, rows: Tensor | int, positions: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """The cache as [pages, tokens, bytes], and where the positions lie in it."""
        cache = self._cache.pages
        pool = cache.keys.view(torch.uint8).unflatten(1, (PAGE, -1))[..., : math.prod(self._shape)]
        pages = self._context.rows.pages[cache.group][rows, positions // PAGE]
        return pool, (pages.long(), (positions % PAGE).long())


def _read(download: Download, runs: list[tuple[int, int, slice]], result: StepResult) -> None:
    """Each run is a request's id, the first position that it wants, and the place of its tokens in the download."""
    positions, data = (each.numpy() for each in download.wait())
    for request_id, first_wanted, tokens in runs:
        first = tokens.start + max(first_wanted - int(positions[tokens.start]), 0)
        if first < tokens.stop:
            result.routed_experts.append(
                RoutedExperts(request_id, start=int(positions[first]), data=data[first : tokens.stop].tobytes())
            )
