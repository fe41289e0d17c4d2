"""What the sampling kernels know of each request."""

from dataclasses import dataclass

from torch import Tensor

from octavo_proto.sampling import PARAMETERS

# The columns of SamplingTables.floats and .integers. Each parameter has one, under its own name.
FLOAT_COLUMNS = tuple(name for name, parameter in PARAMETERS.items() if parameter.kind is float)
INTEGER_COLUMNS = (
    *(name for name, parameter in PARAMETERS.items() if parameter.kind is int),
    "seed",
    "prompt_length",
    "min_length",  # stop tokens are banned until the request has this many tokens
    "num_biases",  # how much of its row of `bias_tokens` and `bias_values` is in use
    "num_stops",  # and of `stop_tokens`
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
    masks: Tensor  # int32: a bit for each token, set if it is allowed. A guide rewrites its row for every step.
