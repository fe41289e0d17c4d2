"""What the worker remembers of each running request, and which of its tokens a step computes."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike

from octavo_proto.steps import Capacity, NewRequest
from octavo_worker.kernels.interface import PAGE
from octavo_worker.kernels.transfers import upload


@dataclass(eq=False, slots=True, kw_only=True)
class Progress:
    """How far a model is with a request, whose tokens and pages are only on the device."""

    index: int  # of its row in the device's tables
    computed: int = 0  # tokens whose KV is cached
    length: int = 0  # tokens in the history, counting any that the device is still sampling or checking
    num_tentative: int = 0  # tokens at the history's end that its latest step may take back

    def take_back(self, count: int) -> None:
        """Forget the last tokens. What they left in the history and the cache will be overwritten."""
        self.length -= count
        self.computed -= count


@dataclass(eq=False, slots=True, kw_only=True)
class Row(Progress):
    """A running request. Whatever else a part of the step needs of it, that part keeps."""

    request_id: int
    prompt_length: int
    max_length: int
    num_pages: list[int]  # in each cache group's table
    is_retry: bool = False  # its next token has been through the model once, and its mask was late


AnyRow = TypeVar("AnyRow", bound=Progress)


class StepPlan(NamedTuple, Generic[AnyRow]):
    """The tokens of one forward pass, in the batch's order: `counts[i]` of `rows[i]`, from position `starts[i]`."""

    rows: list[AnyRow]
    starts: list[int]
    counts: list[int]
    num_tokens: int
    # The row of each sample. A row that reaches its end has one, and one more for each tentative token.
    sampled: list[AnyRow]

    def chunks(self) -> Iterator[tuple[AnyRow, int, slice]]:
        """Each row, with its first position and the place of its tokens in the batch."""
        first = 0
        for row, start, count in zip(self.rows, self.starts, self.counts, strict=True):
            yield row, start, slice(first, first + count)
            first += count

    def advance(self) -> None:
        """Count the tokens as computed, and the next one of each row that samples as known."""
        for row, count in zip(self.rows, self.counts, strict=True):
            row.computed += count
        for row in set(self.sampled):
            row.length += 1


def plan_step(work: Mapping[AnyRow, int]) -> StepPlan[AnyRow]:
    """`work` has how many more tokens to compute of each row."""
    sampled = []
    for row, count in work.items():
        if row.computed + count == row.length:
            sampled += [row] * (1 + row.num_tentative)
    counts = list(work.values())
    starts = [row.computed for row in work]
    return StepPlan(rows=list(work), starts=starts, counts=counts, num_tokens=sum(counts), sampled=sampled)


def pages_of(blocks: ArrayLike, pages_per_block: int) -> np.ndarray:
    return np.add.outer(np.multiply(blocks, pages_per_block), np.arange(pages_per_block)).ravel()


class RequestRows:
    """Every running request keeps one row of the tables from arrival to release, so a step sends only changes."""

    def __init__(self, capacity: Capacity, device: torch.device) -> None:
        num_rows = capacity.max_num_seqs
        self._pages_per_block = capacity.block_size // PAGE
        max_pages = math.ceil(capacity.max_model_len / capacity.block_size) * self._pages_per_block
        self.history = torch.empty(num_rows, capacity.max_model_len, dtype=torch.int32, device=device)
        self.pages = [torch.empty(num_rows, max_pages, dtype=torch.int32, device=device) for _ in capacity.groups]
        if capacity.state_blocks:  # with rows for the snapshots that a step reads, and for those that it writes
            shape = (3 * num_rows, capacity.state_blocks * self._pages_per_block)
            self.pages.append(torch.zeros(shape, dtype=torch.int32, device=device))
        self.by_id: dict[int, Row] = {}
        self._free = list(reversed(range(num_rows)))

    def add(self, request: NewRequest) -> Row:
        row = Row(
            index=self._free.pop(),
            computed=request.computed,
            length=len(request.tokens),
            request_id=request.id,
            prompt_length=request.prompt_length,
            max_length=request.max_length,
            num_pages=[0] * len(self.pages),
        )
        self.by_id[request.id] = row
        upload(self.history[row.index, : row.length], request.tokens)
        self.extend(request.id, request.blocks)
        return row

    def extend(self, request_id: int, blocks_by_group: list[list[int]]) -> None:
        row = self.by_id[request_id]
        for cache_group, blocks in enumerate(blocks_by_group):
            if blocks:
                pages = pages_of(blocks, self._pages_per_block)
                start = row.num_pages[cache_group]
                upload(self.pages[cache_group][row.index, start : start + len(pages)], pages)
                row.num_pages[cache_group] += len(pages)

    def release(self, request_id: int) -> Row:
        row = self.by_id.pop(request_id)
        self._free.append(row.index)
        return row
