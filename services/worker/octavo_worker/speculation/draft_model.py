"""Guessing with a small model. It reads the requests' own histories, and samples with their own parameters and noise.

Its KV pool is its own, and it computes a request's tokens only once it is asked for guesses. So under load, when
nothing is guessed, it costs nothing.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from octavo_proto.steps import NewRequest
from octavo_worker.kernels.interface import PAGE, Kernels, Results
from octavo_worker.kernels.transfers import upload
from octavo_worker.layers.decoder import Model
from octavo_worker.readouts.sampler import Sampler
from octavo_worker.speculation.interface import Opening
from octavo_worker.speculation.on_device import DeviceDrafter, guess_cost, share_guesses
from octavo_worker.step.inputs import StepInputs, Tables

POOL_PAGES = 32768 // PAGE  # of each cache group. A request that finds no room goes without guesses.
# The most tokens in one pass. A long prompt is read over several steps, so that no stream pauses for it.
_PASS_TOKENS = {"cpu": 64, "cuda": 1024}


class Draft(NamedTuple):
    """A loaded draft model, whose pool is allocated."""

    model: Model
    hidden_size: int
    num_groups: int
    max_length: int
    relative_size: float  # of its weights on a rank, to the large model's


@dataclass(eq=False, kw_only=True)
class ModelDrafter(DeviceDrafter):
    max_length: int
    free_pages: list[int]  # the speculator's
    pages: list[int] = field(default_factory=list)

    def release(self) -> None:
        self.free_pages += self.pages


class DraftModelSpeculator:
    reads_tokens = False

    def __init__(self, draft: Draft, kernels: Kernels, tables: Tables, sampler: Sampler, longest: int) -> None:
        device = kernels.device
        history = tables.history
        self._draft = draft
        self._kernels = kernels
        self._sampler = sampler
        self._longest = longest
        self._pass_tokens = _PASS_TOKENS[device.type]
        self._free_pages = list(reversed(range(POOL_PAGES)))
        shape = (len(history), math.ceil(history.shape[1] / PAGE))
        pages = [torch.zeros(shape, dtype=torch.int32, device=device) for _ in range(draft.num_groups)]
        self._tables = tables._replace(pages=pages)
        self._inputs = StepInputs(
            tables=self._tables,
            max_tokens=self._pass_tokens,
            tile_sizes=draft.model.tile_sizes,
            states=None,
            device=device,
        )
        max_sampled = min(len(history), self._pass_tokens)
        self._last_hidden = torch.zeros(max_sampled, draft.hidden_size, dtype=kernels.dtype, device=device)
        self._forward = kernels.record(self._run_model, max_rows=self._pass_tokens)
        self._sample = kernels.record(self._run_head, max_rows=max_sampled)
        # So that its kernels are compiled now. A CPU's attention takes no padding, so it gets a token, in a free page.
        self._inputs.stage([(DeviceDrafter(index=0, length=2), 1)])
        self._forward(1)
        self._sample(1)

    def begin(self, row_index: int, request: NewRequest) -> ModelDrafter:
        return ModelDrafter(index=row_index, max_length=request.max_length, free_pages=self._free_pages)

    def observe(self, hidden: object, sampled: object) -> None:
        pass

    def propose(self, openings: dict[ModelDrafter, Opening], room: int) -> list[int]:
        cost = guess_cost(self._draft.relative_size, num_requests=len(openings), device=self._kernels.device)
        counts = {}
        for drafter, (length, limit) in openings.items():
            drafter.known = length
            drafter.length = length
            longest = min(self._longest, limit, room, self._draft.max_length - drafter.known)
            count = drafter.acceptance.best_length(longest, cost)
            if count and self._can_catch_up(drafter) and self._reserve(drafter, num_tokens=drafter.known + count):
                counts[drafter] = count
                room -= count
        guessing = self._run_pass(sorted(counts, key=lambda drafter: drafter.known - drafter.computed))
        while guessing := [drafter for drafter in guessing if drafter.length < drafter.known + counts[drafter]]:
            self._run_pass(guessing)
        made = {drafter: drafter.length - drafter.known for drafter in openings}
        share_guesses(self._tables, made)
        return list(made.values())

    def _can_catch_up(self, drafter: ModelDrafter) -> bool:
        """With most of the answer still to come."""
        steps = (drafter.known - drafter.computed) // self._pass_tokens
        return 4 * steps <= drafter.max_length - drafter.known

    def _reserve(self, drafter: ModelDrafter, num_tokens: int) -> bool:
        first = len(drafter.pages)
        end = math.ceil(num_tokens / PAGE)
        if end - first > len(self._free_pages):
            return False
        if end > first:
            drafter.pages += [self._free_pages.pop() for _ in range(end - first)]
            for group, table in enumerate(self._tables.pages):
                upload(table[drafter.index, first:end], np.add(drafter.pages[first:], group * POOL_PAGES))
        return True

    def _run_pass(self, drafters: list[ModelDrafter]) -> list[ModelDrafter]:
        """Returns those that got to their last token, and so have one more in their history."""
        budget = self._pass_tokens
        work = []
        for drafter in drafters:
            if count := min(drafter.length - drafter.computed, budget):
                work.append((drafter, count))
                budget -= count
        if not work:
            return []
        num_tokens, sampled = self._inputs.stage(work)
        self._forward(num_tokens)
        if sampled:
            self._sample(len(sampled))
        return sampled

    def _run_model(self, count: int) -> Results:
        hidden = self._draft.model(self._inputs.tokens(count))
        self._kernels.scatter(hidden, slots=self._inputs.slots(count), out=self._last_hidden)
        return (hidden,)

    def _run_head(self, count: int) -> Results:
        logits = self._draft.model.head(self._last_hidden[:count])
        return (self._sampler.sample(logits, self._inputs.sampled_tokens(count)),)
