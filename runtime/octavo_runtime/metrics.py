"""What the services' metrics share. The buckets include vLLM's, since dashboards name their bounds."""

from collections.abc import Iterator

import prometheus_client
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]

_LONG = (10, 20, 40, 80, 160, 640, 2560)
FIRST_TOKEN_SECONDS = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, *_LONG)
TOKEN_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_MINUTES = tuple(60 * minutes for minutes in (1, 2, 4, 8, 16, 32, 128))
REQUEST_SECONDS = (0.01, 0.1, 0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, *_MINUTES)
TOKEN_COUNTS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))
CHOICE_COUNTS = (1, 2, 5, 10, 20, 100, 1024)
HTTP_SECONDS = (0.1, 0.5, 1, 5, 30, 120)


class _Process(Collector):
    def __init__(self, labels: dict[str, str]) -> None:
        self._labels = labels

    def collect(self) -> Iterator[Metric]:
        for family in prometheus_client.REGISTRY.collect():
            labelled = Metric(family.name, family.documentation, family.type)
            labelled.samples = [sample._replace(labels=sample.labels | self._labels) for sample in family.samples]
            yield labelled


def process_page(**labels: str) -> bytes:
    """This process's CPU time, memory and descriptors, which prometheus_client keeps in its default registry."""
    return prometheus_client.generate_latest(_Process(labels))
