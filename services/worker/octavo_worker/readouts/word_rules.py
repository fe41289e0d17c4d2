"""Rules on runs of tokens in the output: words that it may not contain, and a limit on how long a model thinks."""

from collections.abc import Sequence

import numpy as np

from octavo_proto.steps import ThinkingBudget
from octavo_worker.kernels.sampling_tables import mask_of


class BadWords:
    """Bans a word's last token while the output ends with the ones before it. The prompt does not count."""

    def __init__(self, words: Sequence[Sequence[int]], vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._last_tokens: dict[tuple[int, ...], list[int]] = {}  # by what comes before them
        for *beginning, last in words:
            self._last_tokens.setdefault(tuple(beginning), []).append(last)
        self._always_banned = mask_of(self._last_tokens.pop((), []), vocab_size)
        self._lengths = {len(beginning) for beginning in self._last_tokens}
        self._longest = max(self._lengths, default=1)
        self._recent: tuple[int, ...] = ()

    def add(self, token: int) -> None:
        self._recent = (*self._recent, token)[-self._longest :]

    def banned(self) -> np.ndarray:
        tokens: list[int] = []
        for length in self._lengths:
            if length <= len(self._recent):
                tokens += self._last_tokens.get(self._recent[-length:], ())
        return self._always_banned | mask_of(tokens, self._vocab_size) if tokens else self._always_banned


class Thought:
    """Follows the first thought in a request's output."""

    def __init__(self, budget: ThinkingBudget) -> None:
        self._budget = budget
        self._is_open = budget.starts_open
        self._is_over = False
        self._length = 0  # of the thought so far
        self._recent: list[int] = []  # enough of the latest tokens to hold the next mark

    def add(self, token: int) -> None:
        if self._is_over:
            return
        mark = self._budget.close_tokens if self._is_open else self._budget.open_tokens
        self._recent = [*self._recent, token][-len(mark) :]
        if self._is_open:
            self._length += 1
        if self._recent == mark:
            self._is_over = self._is_open
            self._is_open = not self._is_open
            self._recent = []

    def forced_token(self) -> int | None:
        """Once the budget is spent, the next token of the closing mark."""
        if not self._is_open or self._length < self._budget.max_tokens:
            return None
        mark = self._budget.close_tokens
        for written in range(len(mark) - 1, 0, -1):
            if self._recent[-written:] == mark[:written]:
                return mark[written]
        return mark[0]
