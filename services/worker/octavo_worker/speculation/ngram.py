"""Drafting by prompt lookup: expecting that a text repeats itself."""

from array import array
from collections.abc import Sequence

from octavo_proto.steps import NewRequest
from octavo_worker.kernels.transfers import upload
from octavo_worker.settings import SpeculativeConfig
from octavo_worker.speculation.interface import DraftContext, Drafter, Opening, Speculator

_LONGEST_REST = 32  # steps


def look_up(text: str, lengths: range, count: int) -> list[int]:
    """Find the text's last few tokens earlier in it, and propose the `count` that followed them there."""
    for length in lengths:
        start = text.rfind(text[-length:], 0, len(text) - 1)  # short of the end, where it would find itself
        if start >= 0:
            followers = text[start + length : start + length + count]
            repeated = followers * count  # too few follow a match near the end, so suppose that the text loops
            return [ord(token) for token in repeated[:count]]
    return []


class NgramDrafter(Drafter):
    """Paces one request's lookup: longer drafts while they are accepted, and longer rests while they are not."""

    def __init__(self, config: SpeculativeConfig, tokens: Sequence[int], index: int = 0) -> None:
        self.index = index
        self._match_lengths = range(config.prompt_lookup_max, config.prompt_lookup_min - 1, -1)  # longest first
        self._text = ""  # a character for each token, so that the search is str.rfind
        self._unseen = array("I", tokens)  # not yet in the text, which costs nothing while no draft is asked for
        self._longest = config.num_speculative_tokens
        self._length = min(2, self._longest)  # of the next draft
        self._rest = 0  # steps to go with no draft
        self._next_rest = 0  # the rest that follows the next draft, if all of it is rejected

    def draft(self, room: int) -> list[int]:
        """Up to `room` draft tokens for this step."""
        self._rest -= 1
        if self._rest >= 0 or room <= 0:
            return []
        self._text += self._unseen.tobytes().decode("utf-32-le", "surrogatepass")
        del self._unseen[:]
        return look_up(self._text, self._match_lengths, count=min(self._length, room))

    def add(self, tokens: Sequence[int], drafted: int) -> None:
        self._unseen.extend(tokens)
        if not drafted:
            return
        accepted = len(tokens) - 1
        if accepted:
            wanted = 2 * self._length if accepted == drafted else accepted + 1
            self._length = min(wanted, self._longest)
            self._next_rest = 0
        else:
            self._length = max(self._length // 2, 1)
            self._rest = self._next_rest
            self._next_rest = min(2 * self._next_rest + 1, _LONGEST_REST)


class NgramSpeculator(Speculator[NgramDrafter]):
    reads_tokens = True

    def __init__(self, context: DraftContext) -> None:
        self._config = context.config
        self._history = context.step.rows.history

    def begin(self, row_index: int, request: NewRequest) -> NgramDrafter:
        return NgramDrafter(self._config, request.tokens, index=row_index)

    def propose(self, openings: dict[NgramDrafter, Opening], room: int) -> list[int]:
        counts = []
        for drafter, (length, limit) in openings.items():
            draft = drafter.draft(room=min(limit, room))
            if draft:
                upload(self._history[drafter.index, length : length + len(draft)], draft)
            counts.append(len(draft))
            room -= len(draft)
        return counts
