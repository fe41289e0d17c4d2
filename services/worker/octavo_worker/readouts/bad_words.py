"""Runs of tokens that the output may not contain."""

from collections.abc import Sequence

import numpy as np

from octavo_worker.readouts.masks import mask_of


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
