"""Sets of tokens as the sampler takes them: token t is bit t % 32 of word t // 32."""

import math
from collections.abc import Sequence

import numpy as np

_WORD_BITS = 32


def mask_words(vocab_size: int) -> int:
    return math.ceil(vocab_size / _WORD_BITS)


def mask_of(tokens: Sequence[int] | slice, vocab_size: int) -> np.ndarray:
    bits = np.zeros(mask_words(vocab_size) * _WORD_BITS, np.bool_)
    bits[tokens if isinstance(tokens, slice) else list(tokens)] = True
    return np.packbits(bits, bitorder="little").view(np.int32)


def has_token(mask: np.ndarray, token: int) -> bool:
    word, bit = divmod(token, _WORD_BITS)
    return bool(int(mask[word]) >> bit & 1)
