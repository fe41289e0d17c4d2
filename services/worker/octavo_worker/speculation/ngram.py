"""Drafting by prompt lookup: expecting that a text repeats itself.

The lookup runs on the host. On a GPU it has not seen the last step's tokens, and supposes that they went on as it said.
"""

from array import array
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from octavo_proto.steps import NewRequest
from octavo_worker.kernels.transfers import upload
from octavo_worker.settings import SpeculativeConfig, WorkerSettings
from octavo_worker.speculation.interface import (
    DraftContext,
    DraftRow,
    LoadedSpeculator,
    Method,
    Opening,
    Speculator,
    Target,
    longest_draft,
)

# The chance that a match goes on for one more token, by the bit length of its length. A request learns its own.
_USUAL_CHANCES = (0.0, 0.15, 0.4, 0.65, 0.8, 0.88, 0.92)
_USUAL_WEIGHT = 4  # as if that had been seen so many times
_MEMORY = 0.98  # the weight that the past keeps in a chance, with each token
_LEAST_CHANCE = 0.03
# A search may read a whole context. A step stops searching once it has read so many tokens.
_TOKENS_A_STEP = 1 << 18
_LEAST_TOKENS_A_SEARCH = 1 << 14  # for its fixed cost
_FIRST_CHARACTER = 0xE000  # past the surrogates, which Python is slow to decode


def _load(settings: WorkerSettings, target: Target) -> LoadedSpeculator:
    return LoadedSpeculator(NgramSpeculator, longest_draft(settings, usual=16))


NGRAM = Method(_load)


def _band(match_length: int) -> int:
    return min(match_length.bit_length(), len(_USUAL_CHANCES) - 1)


class NgramRow(DraftRow):
    """Follows an earlier place where the text's end also occurs. It learns from every token, drafted or not."""

    def __init__(self, config: SpeculativeConfig, tokens: Sequence[int], index: int = 0) -> None:
        self.index = index
        self._shortest_match = config.prompt_lookup_min
        self._longest_search = config.prompt_lookup_max
        self.tokens = array("I", tokens)
        self._text = ""  # a character for each token up to the last search, which is then str.rfind
        self._source = 0  # of the token that is expected next
        self._match_length = 0
        self._hits = [0.0] * len(_USUAL_CHANCES)
        self._tries = [0.0] * len(_USUAL_CHANCES)

    @property
    def wants_search(self) -> bool:
        """While its match is short, a longer one may begin elsewhere."""
        return self._match_length < self._longest_search and len(self._text) < len(self.tokens)

    def add(self, tokens: Sequence[int], drafted: int) -> None:
        for token in tokens:
            if self._match_length:
                is_hit = token == self.tokens[self._source]
                band = _band(self._match_length)
                self._hits[band] = _MEMORY * self._hits[band] + is_hit
                self._tries[band] = _MEMORY * self._tries[band] + 1
                self._match_length = self._match_length + 1 if is_hit else 0
                self._source += 1
            self.tokens.append(token)

    def search(self) -> None:
        """For the longest match, and of those the latest."""
        characters = np.array(self.tokens[len(self._text) :]) + _FIRST_CHARACTER
        self._text += characters.tobytes().decode("utf-32-le")
        text = self._text
        length = max(self._match_length + 1, self._shortest_match)
        end = len(text) - 1  # short of the end, where it would find itself
        while length <= self._longest_search and (start := text.rfind(text[-length:], 0, end)) >= 0:
            end = self._source = start + length
            self._match_length = length
            length += 1

    def chances(self, opening: Opening) -> list[float]:
        if not self._match_length:
            return []
        by_band = [
            (hits + _USUAL_WEIGHT * usual) / (tries + _USUAL_WEIGHT)
            for hits, tries, usual in zip(self._hits, self._tries, _USUAL_CHANCES, strict=True)
        ]
        unseen = opening.length - len(self.tokens)
        found = []
        chance = 1.0
        for length in range(self._match_length, self._match_length + unseen + opening.limit):
            chance *= by_band[_band(length)]
            if chance < _LEAST_CHANCE:
                break
            found.append(chance)
        return found[unseen:]

    def draft(self, opening: Opening) -> list[int]:
        """Too few tokens follow a match near the end, so it supposes that the text loops."""
        period = len(self.tokens) - self._source
        unseen = opening.length - len(self.tokens)
        return [self.tokens[self._source + ahead % period] for ahead in range(unseen, unseen + opening.limit)]


class NgramSpeculator(Speculator[NgramRow]):
    def __init__(self, context: DraftContext) -> None:
        self._config = context.config
        self._history = context.step.rows.history
        self._tokens_left = _TOKENS_A_STEP

    def begin(self, row_index: int, request: NewRequest) -> NgramRow:
        return NgramRow(self._config, request.tokens, index=row_index)

    def chances(self, row: NgramRow, opening: Opening) -> list[float]:
        if self._tokens_left > 0 and row.wants_search:
            self._tokens_left -= max(len(row.tokens), _LEAST_TOKENS_A_SEARCH)
            row.search()
        return row.chances(opening)

    def propose(self, openings: dict[NgramRow, Opening]) -> list[int]:
        """If the last step's draft is partly rejected, this one lies past the true end, where it harms nothing."""
        for row, opening in openings.items():
            upload(self._history[row.index, opening.length :][: opening.limit], row.draft(opening))
        return [opening.limit for opening in openings.values()]

    def observe(self, hidden: Tensor, sampled: Sequence[NgramRow]) -> None:
        self._tokens_left = _TOKENS_A_STEP
