"""The special tokens that a tokenizer puts around one text or a pair, so that texts can be cut to fit between them."""

import itertools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

Side = Literal["left", "right"]


class _Piece(NamedTuple):
    text: int | None  # which text stands here; None for a special token
    token: int
    token_type: int


class Frame:
    def __init__(self, encoding: Any) -> None:
        """`encoding` is the tokenizer's for a sample. None is a frame of one text and nothing else."""
        self._pieces = [_Piece(text=0, token=0, token_type=0)]
        if encoding is not None:
            pieces = map(_Piece, encoding.sequence_ids, encoding.ids, encoding.type_ids)
            runs = itertools.groupby(pieces, key=lambda piece: piece.text)
            self._pieces = [piece for text, run in runs for piece in itertools.islice(run, None if text is None else 1)]
        self.size = sum(piece.text is None for piece in self._pieces)

    def around(self, texts: Sequence[list[int]]) -> tuple[list[int], list[int]]:
        """The tokens and their types."""
        tokens: list[int] = []
        types: list[int] = []
        for piece in self._pieces:
            added = [piece.token] if piece.text is None else texts[piece.text]
            tokens += added
            types += [piece.token_type] * len(added)
        return tokens, types


def cut_to_fit(texts: Sequence[list[int]], room: int, side: Side) -> list[list[int]]:
    """One text or a pair, from which the longer loses its tokens first."""
    lengths = [room]
    if len(texts) == 2:
        shorter = min(*map(len, texts), room // 2)
        lengths = [room - shorter, shorter] if len(texts[0]) > len(texts[1]) else [shorter, room - shorter]
    return [
        text[:length] if side == "right" else text[max(len(text) - length, 0) :]
        for text, length in zip(texts, lengths, strict=True)
    ]
