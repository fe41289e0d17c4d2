"""A limit on how long a model thinks."""

from octavo_proto.steps import ThinkingBudget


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
