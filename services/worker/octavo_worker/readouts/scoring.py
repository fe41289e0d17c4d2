"""Logprobs of prompt tokens. The logits are made a few rows at a time, so a long prompt needs no more memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from octavo_proto.steps import PromptLogprobs
from octavo_worker.kernels.interface import Kernels
from octavo_worker.readouts.sampler import read_logprobs
from octavo_worker.step.rows import Row
from octavo_worker.step.transfers import Download


@dataclass
class PendingScores:
    request_id: int
    start: int
    top: int
    download: Download

    def wait(self) -> PromptLogprobs:
        found = self.download.wait()
        tokens = read_logprobs(found, dict.fromkeys(range(len(found[0])), self.top))
        return PromptLogprobs(self.request_id, self.start, list(tokens.values()))


@dataclass
class Scorer:
    kernels: Kernels
    head: Callable[[Tensor], Tensor]
    history: Tensor
    max_rows: int

    def score(self, work: Sequence[tuple[Row, int]], starts: Sequence[int], hidden: Tensor) -> Iterator[PendingScores]:
        """For a step that has computed `count` tokens of each row, from its position in `starts`."""
        offset = 0
        for (row, count), start in zip(work, starts, strict=True):
            if (top := row.request.sampling.prompt_logprobs) is not None:
                end = min(start + count + 1, row.request.prompt_length)
                for first in range(max(start + 1, row.request.scored), end, self.max_rows):
                    tokens = self.history[row.index, first : min(first + self.max_rows, end)].clone()
                    logits = self.head(hidden[offset + first - 1 - start :][: len(tokens)])
                    yield PendingScores(
                        row.request_id, first, top, Download(self.kernels.logprobs(logits, tokens, top))
                    )
            offset += count
