from dataclasses import dataclass, field

import numpy as np
import torch

from octavo_proto.steps import Capacity, NewRequest
from octavo_worker.kernels.interface import PAGE
from octavo_worker.readouts.grammars import Guide
from octavo_worker.speculation.ngram import Drafter
from octavo_worker.step.transfers import upload


@dataclass(slots=True)
class Row:
    request_id: int
    index: int
    computed: int  # tokens whose KV is cached
    length: int  # tokens in the history, counting any that the device is still sampling
    request: NewRequest
    num_pages: int = 0
    guide: Guide | None = None
    drafter: Drafter | None = None
    draft: list[int] = field(default_factory=list)  # the guesses that end the history, until they are checked


class RequestRows:
    """Every running request keeps one row of the tables from arrival to release, so a step sends only changes."""

    def __init__(self, capacity: Capacity, device: torch.device) -> None:
        self._pages_per_block = capacity.block_size // PAGE
        max_pages = -(-capacity.max_model_len // capacity.block_size) * self._pages_per_block
        self.history = torch.empty(capacity.max_num_seqs, capacity.max_model_len, dtype=torch.int32, device=device)
        self.pages = torch.empty(capacity.max_num_seqs, max_pages, dtype=torch.int32, device=device)
        self.by_id: dict[int, Row] = {}
        self._free = list(reversed(range(capacity.max_num_seqs)))

    def add(self, request: NewRequest) -> Row:
        row = Row(request.id, self._free.pop(), request.computed, len(request.tokens), request)
        self.by_id[request.id] = row
        upload(self.history[row.index, : row.length], request.tokens)
        self.extend(request.id, request.blocks)
        return row

    def extend(self, request_id: int, blocks: list[int]) -> None:
        row = self.by_id[request_id]
        pages = np.add.outer(np.multiply(blocks, self._pages_per_block), np.arange(self._pages_per_block)).ravel()
        upload(self.pages[row.index, row.num_pages : row.num_pages + len(pages)], pages)
        row.num_pages += len(pages)

    def add_draft(self, row: Row, room: int) -> int:
        """Append guesses to the history of a row that is decoding, as far as its pages and its length allow."""
        if row.drafter is None or row.computed + 1 != row.length or row.length == len(row.request.tokens):
            return 0
        row.draft = row.drafter.draft(min(room, min(row.num_pages * PAGE, row.request.max_length - 1) - row.length))
        if row.draft:
            upload(self.history[row.index, row.length : row.length + len(row.draft)], row.draft)
            row.length += len(row.draft)
        return len(row.draft)

    def release(self, request_id: int) -> None:
        self._free.append(self.by_id.pop(request_id).index)
