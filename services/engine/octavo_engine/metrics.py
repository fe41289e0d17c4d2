"""What only an engine knows. Gateways count tokens and latencies, so that no series is on both."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

from prometheus_client import CollectorRegistry, Histogram, generate_latest
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from octavo_engine.scheduling.scheduler import Scheduler, Totals
from octavo_proto import engine_pb2 as pb
from octavo_runtime.metrics import REQUEST_SECONDS

_SLEEP_STATES = ("awake", "weights_offloaded", "discard_all")  # vLLM's names, by level


def sleep_state(asleep: Sequence[str], pause: pb.Pause | None) -> str:
    level = 2 if pause and pause.drops_weights else 1
    return _SLEEP_STATES[level if asleep else 0]


class EngineMetrics(Collector):
    """Read from the scheduler when scraped, so a step pays nothing."""

    def __init__(self, model_name: str) -> None:
        self.model_name = model_name
        self.totals = Totals()
        self.scheduler: Scheduler | None = None  # None while no worker is attached
        self.sleep_state = "awake"
        self._registry = CollectorRegistry()
        self._registry.register(self)
        # Each takes the seconds of one request.
        self.queue_time = self._histogram("vllm:request_queue_time_seconds", "From arriving to being scheduled.")
        self.prefill_time = self._histogram("vllm:request_prefill_time_seconds", "From then to the first token.")
        self.inference_time = self._histogram("vllm:request_inference_time_seconds", "From then to the last token.")

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        scheduler = self.scheduler  # read once, since a scrape may run on another thread
        running = len(scheduler.running) if scheduler else 0
        waiting = len(scheduler.waiting) if scheduler else 0
        usage = 1 - scheduler.cache.pool.num_free / scheduler.cache.pool.size if scheduler else 0
        yield self._gauge("vllm:num_requests_running", "Requests in the running batch.", running)
        yield self._gauge("vllm:num_requests_waiting", "Requests waiting to run.", waiting)
        yield self._gauge("octavo_requests_in_flight", "Requests running or waiting.", running + waiting)
        yield self._gauge("vllm:kv_cache_usage_perc", "The share of KV blocks that requests hold, 0 to 1.", usage)
        states = GaugeMetricFamily("vllm:engine_sleep_state", "1 for its state.", labels=["model_name", "sleep_state"])
        for state in _SLEEP_STATES:
            states.add_metric([self.model_name, state], state == self.sleep_state)
        yield states
        totals = self.totals
        yield self._counter("vllm:num_preemptions", "Requests that lost their blocks to others.", totals.preemptions)
        yield self._counter("vllm:prefix_cache_queries", "Tokens looked up.", totals.prefix_cache_queries)
        yield self._counter("vllm:prefix_cache_hits", "Tokens found in the prefix cache.", totals.prefix_cache_hits)
        yield self._counter("vllm:spec_decode_num_draft_tokens", "Draft tokens proposed.", totals.draft_tokens)
        yield self._counter("vllm:spec_decode_num_accepted_tokens", "Draft tokens accepted.", totals.accepted_tokens)
        if scheduler:
            sizes = {"block_size": scheduler.capacity.block_size, "num_gpu_blocks": scheduler.capacity.num_blocks}
            yield self._gauge("vllm:cache_config_info", "The KV cache.", 1, **sizes)

    def _histogram(self, name: str, meaning: str) -> Callable[[float], None]:
        """Its series is looked up when it is used, since the model's name is known only once a worker is attached."""
        family = Histogram(name, meaning, labelnames=["model_name"], buckets=REQUEST_SECONDS, registry=self._registry)
        series = cache(family.labels)
        return lambda seconds: series(self.model_name).observe(seconds)

    def _gauge(self, name: str, meaning: str, value: float, **labels: int) -> Metric:
        family = GaugeMetricFamily(name, meaning, labels=["model_name", *labels])
        family.add_metric([self.model_name, *map(str, labels.values())], value)
        return family

    def _counter(self, name: str, meaning: str, value: float) -> Metric:
        family = CounterMetricFamily(name, meaning, labels=["model_name"])
        family.add_metric([self.model_name], value)
        return family
