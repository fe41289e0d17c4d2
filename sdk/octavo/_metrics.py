"""What `get_metrics` gives: the series of a server's `/metrics`, in vLLM's types."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client.metrics_core import Metric as Family
from prometheus_client.parser import text_string_to_metric_families

from octavo_api.fleet.fleet import Fleet


@dataclass
class Metric:
    name: str  # a counter's has no `_total`
    labels: dict[str, str]


@dataclass
class Counter(Metric):
    value: int


@dataclass
class Gauge(Metric):
    value: float


@dataclass
class Histogram(Metric):
    count: int
    sum: float
    buckets: dict[str, int]  # by upper bound; each includes those below it, and the last is "+Inf"


@dataclass
class Vector(Metric):
    """Scripts test for this type. vLLM's one vector, of accepted draft tokens by position, is not counted here."""

    values: list[int]


async def read_metrics(fleet: Fleet) -> list[Metric]:
    """The gateway's, then each engine's, which vLLM's label `engine` tells apart."""
    pages = await asyncio.gather(*(replica.connection.metrics() for replica in fleet.replicas.values()))
    families: list[tuple[Family, dict[str, str]]] = [(family, {}) for family in fleet.metrics.registry.collect()]
    for index, page in enumerate(pages):
        families += [(family, {"engine": str(index)}) for family in text_string_to_metric_families(page)]
    return [metric for family, labels in families for metric in _series(family, labels)]


def _series(family: Family, more_labels: dict[str, str]) -> Iterator[Metric]:
    buckets: dict[str, int] = {}
    for sample in family.samples:
        labels = sample.labels | more_labels
        match sample.name.removeprefix(family.name):
            case "":
                yield Gauge(family.name, labels, value=sample.value)
            case "_total":
                yield Counter(family.name, labels, value=int(sample.value))
            case "_bucket":
                buckets[labels["le"]] = int(sample.value)
            case "_sum":  # it follows the buckets of its series
                yield Histogram(family.name, labels, count=buckets["+Inf"], sum=sample.value, buckets=buckets)
                buckets = {}
