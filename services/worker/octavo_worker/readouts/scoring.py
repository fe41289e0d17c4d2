"""Logprobs of prompt tokens. The logits are made a few rows at a time, so a long prompt needs no more memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from octavo_proto.steps import PromptLogprobs
from octavo_worker.kernels.interface import Kernels
from octavo_worker.kernels.transfers import Download
from octavo_worker.readouts.sampler import read_logprobs
from octavo_worker.step.rows import Row


@dataclass
class PendingScores:
    """The logprobs of a run of one prompt's tokens, on their way from the device."""

    request_id: int
    start: int  # the first token's position
    top: int  # how many of the likeliest tokens come with each
    download: Download

    def wait(self) -> PromptLogprobs:
        found = self.download.wait()
        num_tokens = len(found[0])
        logprobs = read_logprobs(found, dict.fromkeys(range(num_tokens), self.top))
        return PromptLogprobs(request_id=self.request_id, start=self.start, tokens=list(logprobs.values()))


@dataclass
class Scorer:
    kernels: Kernels
    head: Callable[[Tensor], Tensor]
    history: Tensor
    max_rows: int  # of logits at once

    def score(self, work: Sequence[tuple[Row, int]], starts: Sequence[int], hidden: Tensor) -> Iterator[PendingScores]:
        """For a step that has computed `count` tokens of each row, from its position in `starts`."""
        offset = 0
        for (row, count), start in zip(work, starts, strict=True):
            if (top := row.prompt_logprobs) is not None:
                yield from self._score_row(row, start=start, hidden=hidden[offset : offset + count], top=top)
            offset += count

    def _score_row(self, row: Row, start: int, hidden: Tensor, top: int) -> Iterator[PendingScores]:
        """`hidden` begins at position `start`. The state at one position scores the token at the next."""
        begin = max(start + 1, row.scored)
        end = min(start + 1 + len(hidden), row.prompt_length)
        for first in range(begin, end, self.max_rows):
            stop = min(first + self.max_rows, end)
            tokens = self.history[row.index, first:stop].clone()  # Triton would compile anew for an unaligned slice
            logits = self.head(hidden[first - 1 - start : stop - 1 - start])
            logprobs = self.kernels.logprobs(logits, tokens=tokens, count=top)
            yield PendingScores(request_id=row.request_id, start=first, top=top, download=Download(logprobs))
