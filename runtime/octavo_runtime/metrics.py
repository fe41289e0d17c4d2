"""What the services' metrics share. The buckets include vLLM's, since dashboards name their bounds."""

from collections.abc import Iterable
from typing import Any, TypeVar

import prometheus_client
from prometheus_client.metrics import MetricWrapperBase
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector, CollectorRegistry

prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]

_Kind = TypeVar("_Kind", bound=MetricWrapperBase)
_MINUTES = tuple(60 * minutes for minutes in (1, 2, 4, 8, 16, 32, 128))
REQUEST_SECONDS = (0.01, 0.1, 0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, *_MINUTES)
HTTP_SECONDS = (0.1, 0.5, 1, 5, 30, 120)


class ModelMetrics:
    """Metrics whose first label is vLLM's `model_name`."""

    def __init__(self, registry: CollectorRegistry, model_name: str) -> None:
        self.registry = registry
        self.model_name = model_name

    def _add(self, kind: type[_Kind], name: str, meaning: str, *labels: str, **options: Any) -> _Kind:
        return kind(name, meaning, ["model_name", *labels], registry=self.registry, **options)


class _Page(list[Metric], Collector):
    def collect(self) -> list[Metric]:
        return self


def labelled_page(families: Iterable[tuple[Metric, dict[str, str]]]) -> bytes:
    """Each family's samples gain the labels beside it. Families of one name become one."""
    by_name: dict[str, Metric] = {}
    for family, labels in families:
        merged = by_name.setdefault(family.name, Metric(family.name, family.documentation, family.type))
        merged.samples += [sample._replace(labels=sample.labels | labels) for sample in family.samples]
    return prometheus_client.generate_latest(_Page(by_name.values()))


def process_page() -> bytes:
    """This process's CPU time, memory and descriptors, which prometheus_client keeps in its default registry."""
    return prometheus_client.generate_latest()
