"""Sets of tokens as the sampler takes them: token t is bit t % 32 of word t // 32."""

import math
from collections.abc import Sequence

import numpy as np

_WORD_BITS = 32


def mask_words(vocab_size: int) -> int:
    return math.ceil(vocab_size / _WORD_BITS)


def mask_of(tokens: Sequence[int], vocab_size: int) -> np.ndarray:
    bits = np.zeros(mask_words(vocab_size) * _WORD_BITS, np.bool_)
    bits[list(tokens)] = True
    return np.packbits(bits, bitorder="little").view(np.int32)
