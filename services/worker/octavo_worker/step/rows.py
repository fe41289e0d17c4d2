"""What the worker remembers of each running request."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from octavo_proto.steps import Capacity, NewRequest, Step
from octavo_worker.kernels.interface import PAGE
from octavo_worker.kernels.transfers import upload
from octavo_worker.readouts.guides import Guide
from octavo_worker.speculation.interface import Drafter
from octavo_worker.step.inputs import Tables
from octavo_worker.step.verifier import Verifier


class ImageRun(NamedTuple):
    """Adjacent tokens of one image."""

    start: int
    end: int
    planes: torch.Tensor | None  # their embeddings, which only rank 0 has
    columns: int  # as in engine.proto
    shift_before: int  # of the text's rotary positions
    shift_after: int


@dataclass(slots=True)
class Row:
    """The host's side of a request. Its tokens, pages and lists are only on the device, in row `index` of tables."""

    request_id: int
    index: int
    computed: int  # tokens whose KV is cached
    length: int  # tokens in the history, counting any that the device is still sampling or checking
    first_length: int  # of the history that it came with
    # As in NewRequest and its Sampling
    prompt_length: int
    max_length: int
    scored: int
    logprobs: int | None
    prompt_logprobs: int | None

    num_pages: list[int]  # in each group's table
    absorbed: int  # tokens in its recurrent state, if the model has one

    adapter: int = 0
    image_runs: list[ImageRun] = field(default_factory=list)
    guide: Guide | None = None
    is_waiting: bool = False  # its last token's KV is cached, and it lacks the mask for the next
    drafter: Drafter | None = None
    num_guesses: int = 0  # that end the history, in its latest step

    @property
    def is_decoding(self) -> bool:
        """Whether all that is left to compute is one token, and this worker sampled it."""
        return self.computed + 1 == self.length and self.length != self.first_length

    @property
    def is_full(self) -> bool:
        return self.length >= self.max_length

    def rewind_to_state(self) -> int:
        """Go back before the right guesses, which a recurrent state lacks. Returns how many tokens that is."""
        behind = max(self.computed - self.absorbed, 0)
        self.computed -= behind
        return behind

    def take_back(self, count: int) -> None:
        """Forget the last tokens. What they left in the history and the cache will be overwritten."""
        self.length -= count
        self.computed -= count


Work = list[tuple[Row, int]]  # a step's rows, and how many tokens of each it computes


def pages_of(blocks: ArrayLike, pages_per_block: int) -> np.ndarray:
    return np.add.outer(np.multiply(blocks, pages_per_block), np.arange(pages_per_block)).ravel()


class RequestRows:
    """Every running request keeps one row of the tables from arrival to release, so a step sends only changes."""

    def __init__(self, capacity: Capacity, device: torch.device) -> None:
        self._pages_per_block = capacity.block_size // PAGE
        max_blocks = math.ceil(capacity.max_model_len / capacity.block_size)
        max_pages = max_blocks * self._pages_per_block
        self.history = torch.empty(capacity.max_num_seqs, capacity.max_model_len, dtype=torch.int32, device=device)
        self._num_groups = num_groups = len(capacity.groups)
        self.pages = [
            torch.empty(capacity.max_num_seqs, max_pages, dtype=torch.int32, device=device) for _ in range(num_groups)
        ]
        if capacity.state_blocks:  # with rows for the snapshots that a step reads, and for those that it writes
            shape = (3 * capacity.max_num_seqs, capacity.state_blocks * self._pages_per_block)
            self.pages.append(torch.zeros(shape, dtype=torch.int32, device=device))
        self.tables = Tables(history=self.history, pages=self.pages, verifier=Verifier(self.history))
        self.by_id: dict[int, Row] = {}
        self._free = list(reversed(range(capacity.max_num_seqs)))

    def update(self, step: Step) -> list[tuple[Row, NewRequest]]:
        """Apply a step's changes, and return its new rows."""
        for request_id in step.released:
            self.release(request_id)
        new = [(self.add(request), request) for request in step.new]
        for request_id, blocks in step.new_blocks.items():
            self.extend(request_id, blocks)
        return new

    def clear(self) -> None:
        for request_id in list(self.by_id):
            self.release(request_id)

    def add(self, request: NewRequest) -> Row:
        row = Row(
            request_id=request.id,
            index=self._free.pop(),
            computed=request.computed,
            length=len(request.tokens),
            first_length=len(request.tokens),
            prompt_length=request.prompt_length,
            max_length=request.max_length,
            scored=request.scored,
            logprobs=request.sampling.logprobs,
            prompt_logprobs=request.sampling.prompt_logprobs,
            num_pages=[0] * len(self.pages),
            absorbed=request.computed,
            adapter=request.adapter,
        )
        self.by_id[request.id] = row
        upload(self.history[row.index, : row.length], request.tokens)
        self.extend(request.id, request.blocks)
        return row

    def extend(self, request_id: int, blocks_by_group: list[list[int]]) -> None:
        for group, blocks in enumerate(blocks_by_group):
            if blocks:
                self._append(self.by_id[request_id], group, blocks)

    def _append(self, row: Row, group: int, blocks: ArrayLike) -> None:
        pages = pages_of(blocks, self._pages_per_block)
        start = row.num_pages[group]
        upload(self.pages[group][row.index, start : start + len(pages)], pages)
        row.num_pages[group] += len(pages)

    def room_for_guesses(self, row: Row) -> int:
        """Each needs a place in the row's pages, and one more token is sampled after the last."""
        return min(min(row.num_pages[: self._num_groups]) * PAGE, row.max_length - 1) - row.length

    def release(self, request_id: int) -> None:
        row = self.by_id.pop(request_id)
        self._free.append(row.index)
        if row.guide:
            row.guide.abandon()
        if row.drafter:
            row.drafter.release()
