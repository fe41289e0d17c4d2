"""Drafting with a small model. It reads the requests' own histories, and samples with their own parameters and noise.

Every rank holds all of it, since it is small and its heads seldom divide. It computes a request's tokens only once it
is asked for a draft, so under load it costs no time. Its KV pool is its own for the same reason: in the target's, it
would take a share of every request's blocks, although only a few requests ever draft at once.
"""

import logging
import math
from collections.abc import Sized
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from octavo_proto.steps import NewRequest
from octavo_runtime.errors import StartupError
from octavo_runtime.model_files import ModelFiles
from octavo_worker.checkpoint.loader import Checkpoint
from octavo_worker.kernels.interface import PAGE, Results
from octavo_worker.kernels.transfers import upload
from octavo_worker.layers.decoder import Model
from octavo_worker.models.base import ModelConfig
from octavo_worker.models.completeness import check_has_head
from octavo_worker.models.registry import read_config
from octavo_worker.settings import WorkerSettings
from octavo_worker.speculation.checkpoints import drafter_builder, open_drafter, relative_size
from octavo_worker.speculation.interface import DraftContext, LoadedSpeculator, Method, Opening, Target, longest_draft
from octavo_worker.speculation.on_device import Acceptance, DeviceRow, DeviceSpeculator
from octavo_worker.step.inputs import StepInputs
from octavo_worker.step.kv_pool import PoolLayout

log = logging.getLogger(__name__)

_POOL_PAGES = 32768 // PAGE  # of each cache group. A request that finds no room goes without drafts.
# The most tokens in one pass. A long prompt is read over several steps, so that no stream pauses for it.
_PASS_TOKENS = {"cpu": 64, "cuda": 1024}
_LARGEST_THAT_PAYS = 0.6  # of the target's weights, at the usual rate of acceptance


class _DraftModel(NamedTuple):
    """Its pool is allocated."""

    model: Model
    hidden_size: int
    num_cache_groups: int
    max_length: int
    relative_size: float  # of its weights on a rank, to the target's


def _open(settings: WorkerSettings) -> tuple[ModelFiles, ModelConfig]:
    files = open_drafter(settings)
    try:
        return files, read_config(files)
    except StartupError as error:
        raise StartupError(f"--speculative-config: {error}") from None


def _vocabulary(files: ModelFiles) -> Sized:
    """Without the added tokens, in which a base model and its tunings differ."""
    return ((files.read_json("tokenizer.json") or {}).get("model") or {}).get("vocab") or ()


def _check(settings: WorkerSettings, target: ModelFiles, target_config: ModelConfig) -> None:
    files, config = _open(settings)
    subject = f"the draft model {files.name}"
    if config.is_encoder:
        raise StartupError(f"{subject} is an encoder, and generates nothing")
    if PAGE % config.block_multiple:
        raise StartupError(f"{subject} needs KV blocks of {config.block_multiple} tokens, and a draft's hold {PAGE}")
    ours, theirs = _vocabulary(files), _vocabulary(target)
    only_padding_may_differ = ours and theirs and config.vocab_size >= len(theirs)
    if config.vocab_size != target_config.vocab_size and not only_padding_may_differ:
        sizes = f"{config.vocab_size} tokens, and {target.name} has {target_config.vocab_size}"
        raise StartupError(f"{subject} has another vocabulary: it has {sizes}")
    if ours and theirs and ours != theirs:
        raise StartupError(f"{subject} has another vocabulary: its tokenizer.json is not that of {target.name}")


def _load(settings: WorkerSettings, target: Target) -> LoadedSpeculator:
    files, config = _open(settings)
    kernels = target.builder.kernels
    max_length = min(target.builder.max_length, config.context_length)
    with drafter_builder(settings, files, config, target, is_whole=True) as builder:
        if isinstance(builder.weights, Checkpoint):
            check_has_head(builder.weights, files, config)
        # Its tables are cut or padded to the target's vocabulary.
        model = config.build(replace(builder, max_length=max_length, vocab_size=target.config.vocab_size))

    layout = PoolLayout(model.caches, dtype=builder.matrices.dtype)
    if layout.state_pages:
        raise StartupError(f"the draft model {files.name} has a recurrent state, which cannot go back")
    layout.allocate(kernels, blocks_for_each_group=_POOL_PAGES, pages_per_block=1)
    size = relative_size(builder, target)
    if target.builder.shard.rank == 0:
        log.info("speculating with %s, whose weights add %.0f%% on each rank", files.name, 100 * size)
        if size > _LARGEST_THAT_PAYS:
            log.warning('so large a draft model will seldom draft: choose a smaller one, or give it a "quantization"')
    draft = _DraftModel(model, config.hidden_size, len(layout.specs), max_length, size)
    return LoadedSpeculator(partial(DraftModelSpeculator, draft), longest_draft(settings))


DRAFT_MODEL = Method(_load, _check)


@dataclass(eq=False, kw_only=True)
class ModelRow(DeviceRow):
    max_length: int
    pages: list[int] = field(default_factory=list)


class DraftModelSpeculator(DeviceSpeculator[ModelRow]):
    def __init__(self, draft: _DraftModel, context: DraftContext) -> None:
        kernels = context.step.kernels
        history = context.step.rows.history
        shape = (len(history), math.ceil(history.shape[1] / PAGE))
        self._page_tables = [history.new_zeros(shape) for _ in range(draft.num_cache_groups)]
        inputs = StepInputs(history, self._page_tables, _PASS_TOKENS[kernels.device.type], draft.model.tile_sizes)
        super().__init__(context, inputs, draft.relative_size)
        self._draft = draft
        self._free_pages = list(reversed(range(_POOL_PAGES)))
        max_sampled = min(len(history), inputs.max_tokens)
        self._last_hidden = torch.zeros(max_sampled, draft.hidden_size, dtype=kernels.dtype, device=kernels.device)
        self._forward = kernels.record(self._run_model, max_rows=inputs.max_tokens)
        self._sample = kernels.record(self._run_head, max_rows=max_sampled)
        # So that its kernels are compiled now. A CPU's attention takes no padding, so it gets a token, in a free page.
        self._stage({ModelRow(index=0, length=2, max_length=2, acceptance=Acceptance()): 1})
        self._forward(1)
        self._sample(1)

    def begin(self, row_index: int, request: NewRequest) -> ModelRow:
        return ModelRow(index=row_index, max_length=request.max_length, acceptance=Acceptance(self._acceptance))

    def release(self, row: ModelRow) -> None:
        self._free_pages += row.pages

    def chances(self, row: ModelRow, opening: Opening) -> list[float]:
        limit = min(opening.limit, self._draft.max_length - opening.length)
        passes_behind = (opening.length - row.computed) // self._inputs.max_tokens
        can_catch_up = 4 * passes_behind <= row.max_length - opening.length  # with most of the answer to come
        return super().chances(row, opening._replace(limit=limit)) if can_catch_up else []

    def propose(self, openings: dict[ModelRow, Opening]) -> list[int]:
        wanted = {}
        for row, (length, count) in openings.items():
            row.known = length
            row.length = length
            if self._reserve(row, num_tokens=length + count):
                wanted[row] = count
        drafting = self._run_pass(sorted(wanted, key=lambda row: row.known - row.computed))
        while drafting := [row for row in drafting if row.length < row.known + wanted[row]]:
            self._run_pass(drafting)
        return self._share({row: row.length - row.known for row in openings})

    def _reserve(self, row: ModelRow, num_tokens: int) -> bool:
        first = len(row.pages)
        end = math.ceil(num_tokens / PAGE)
        if end - first > len(self._free_pages):
            return False
        if end > first:
            row.pages += [self._free_pages.pop() for _ in range(end - first)]
            for cache_group, table in enumerate(self._page_tables):
                upload(table[row.index, first:end], np.add(row.pages[first:], cache_group * _POOL_PAGES))
        return True

    def _run_pass(self, rows: list[ModelRow]) -> list[ModelRow]:
        """Returns those that got to their last token, and so have one more in their history."""
        budget = self._inputs.max_tokens
        work = {}
        for row in rows:
            if count := min(row.length - row.computed, budget):
                work[row] = count
                budget -= count
        if not work:
            return []
        plan = self._stage(work)
        self._forward(plan.num_tokens)
        if plan.sampled:
            self._sample(len(plan.sampled))
        plan.advance()
        return plan.sampled

    def _run_model(self, count: int) -> Results:
        hidden = self._draft.model(self._inputs.tokens(count))
        self._kernels.scatter(hidden, self._inputs.sample_indices(count), out=self._last_hidden)
        return (hidden,)

    def _run_head(self, count: int) -> Results:
        logits = self._draft.model.head(self._last_hidden[:count])
        return (self._sampler.sample_draft(logits, self._inputs.sampled_tokens(count)),)
