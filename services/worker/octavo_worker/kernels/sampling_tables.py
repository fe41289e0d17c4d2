"""What the sampling kernels know of each request."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from octavo_proto.sampling import PARAMETERS

_WORD_BITS = 32  # in a mask, token t is bit t % 32 of word t // 32

# The columns of SamplingTables.floats and .integers. Each parameter has one, under its own name.
FLOAT_COLUMNS = tuple(name for name, parameter in PARAMETERS.items() if parameter.kind is float)
INTEGER_COLUMNS = (
    *(name for name, parameter in PARAMETERS.items() if parameter.kind is int),
    "seed",
    "prompt_length",
    "min_length",  # stop tokens are banned until the request has this many tokens
    "num_biases",  # how much of its row of `bias_tokens` and `bias_values` is in use
    "num_stops",  # how much of its row of `stop_tokens` is in use
    "vocab_limit",  # no token from here up is sampled; 0 for no limit
    "is_masked",  # whether its row of `masks` applies
)


@dataclass(frozen=True)
class SamplingTables:
    """A row for each request, written once when it arrives."""

    floats: Tensor  # float32
    integers: Tensor  # int64
    bias_tokens: Tensor  # int32
    bias_values: Tensor  # float32
    stop_tokens: Tensor  # int32
    # int32: a bit for each token, set if it is allowed. After the requests' rows come the guides', for one step.
    masks: Tensor
    guide_rows: Tensor  # int32, by sample: the row of `masks` that applies in place of its request's, or 0
    # [samples, vocabulary] float32. If there is one, it receives the logits that each token was drawn from: edited,
    # divided by the temperature, and -inf where a filter dropped them. A greedy row's are only edited.
    processed: Tensor | None = None


def mask_words(vocab_size: int) -> int:
    return math.ceil(vocab_size / _WORD_BITS)


def mask_of(tokens: Sequence[int] | slice, vocab_size: int) -> np.ndarray:
    bits = np.zeros(mask_words(vocab_size) * _WORD_BITS, np.bool_)
    bits[tokens if isinstance(tokens, slice) else list(tokens)] = True
    return np.packbits(bits, bitorder="little").view(np.int32)


def has_token(mask: np.ndarray, token: int) -> bool:
    word, bit = divmod(token, _WORD_BITS)
    return bool(int(mask[word]) >> bit & 1)
