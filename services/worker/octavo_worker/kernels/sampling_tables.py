"""What the sampling kernels know of each request."""

from dataclasses import dataclass

from torch import Tensor

# The columns of SamplingTables.floats and .integers.
TEMPERATURE, TOP_P, MIN_P, REPETITION_PENALTY, FREQUENCY_PENALTY, PRESENCE_PENALTY = range(NUM_FLOATS := 6)
SEED, TOP_K, PROMPT_LENGTH, MIN_LENGTH, NUM_BIASES, NUM_STOPS, VOCAB_LIMIT, IS_MASKED = range(NUM_INTEGERS := 8)


@dataclass(frozen=True)
class SamplingTables:
    """A row for each request, written once when it arrives."""

    floats: Tensor  # float32
    integers: Tensor  # int64
    bias_tokens: Tensor  # int32
    bias_values: Tensor  # float32
    stop_tokens: Tensor  # int32
    masks: Tensor  # int32: a bit for each token, set if it is allowed. A grammar rewrites its row for every step.
