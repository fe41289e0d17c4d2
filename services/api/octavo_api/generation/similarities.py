"""sentence-transformers' scores for two vectors. A distance is negated, so that the higher is always the closer."""

import math
import operator
from collections.abc import Callable, Sequence

from octavo_runtime.pooling import Similarity

Vector = Sequence[float]


def _dot(first: Vector, second: Vector) -> float:
    return math.fsum(map(operator.mul, first, second))


def _cosine(first: Vector, second: Vector) -> float:
    norms = math.hypot(*first) * math.hypot(*second)
    return _dot(first, second) / norms if norms else 0.0


def _euclidean(first: Vector, second: Vector) -> float:
    return -math.dist(first, second)


def _manhattan(first: Vector, second: Vector) -> float:
    return -math.fsum(map(abs, map(operator.sub, first, second)))


SIMILARITIES: dict[Similarity, Callable[[Vector, Vector], float]] = {
    "cosine": _cosine,
    "dot": _dot,
    "euclidean": _euclidean,
    "manhattan": _manhattan,
}
