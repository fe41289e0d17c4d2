"""The numeric sampling parameters, declared once.

From this table come the gateway's validation and defaults, the copy into `engine.proto`'s Sampling, the engine's
checks, the fields of the step message and the columns of the worker's sampler. A new parameter is a row here, a
field in `engine.proto`, a line in `SamplingParams`, and its arithmetic in the two sampling kernels.
"""

import math
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Parameter:
    name: str
    kind: type[float] | type[int] = float  # an int is a number of candidate tokens, and so at most the vocabulary
    default: float  # for a caller that gives none
    when_absent: float  # what a message without the field means, on both links
    # The range that a caller may give.
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None

    def allows(self, value: float) -> bool:
        return (
            math.isfinite(value)
            and (self.at_least is None or value >= self.at_least)
            and (self.above is None or value > self.above)
            and (self.at_most is None or value <= self.at_most)
        )


_TABLE = (
    Parameter(name="temperature", default=1.0, when_absent=0.0, at_least=0),
    Parameter(name="top_k", kind=int, default=0, when_absent=0, at_least=-1),
    Parameter(name="top_p", default=1.0, when_absent=1.0, at_least=0, at_most=1),
    Parameter(name="min_p", default=0.0, when_absent=0.0, at_least=0, at_most=1),
    Parameter(name="repetition_penalty", default=1.0, when_absent=1.0, above=0),
    Parameter(name="frequency_penalty", default=0.0, when_absent=0.0, at_least=-2, at_most=2),
    Parameter(name="presence_penalty", default=0.0, when_absent=0.0, at_least=-2, at_most=2),
)

PARAMETERS = {parameter.name: parameter for parameter in _TABLE}
