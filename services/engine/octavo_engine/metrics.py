"""What only an engine knows. Gateways count tokens and latencies, so that no series is on both."""

import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from octavo_engine.scheduling.scheduler import Scheduler, Totals
from octavo_proto import engine_pb2 as pb
from octavo_proto.steps import Step, StepResult
from octavo_runtime.metrics import REQUEST_SECONDS, Buckets

_SLEEP_STATES = ("awake", "weights_offloaded", "discard_all")  # vLLM's names, by level
_STEP_SECONDS = (0.001, 0.002, 0.004, 0.007, 0.01, 0.015, 0.025, 0.04, 0.06, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_STEP_SIZES = tuple(2**power for power in range(15))
_IDLE_SECONDS = tuple(digit * 10**power / 1000 for power in range(4) for digit in (1, 2, 5))
_IDLE_SECONDS += (10, 20, 30, 60, 120, 300, 600, 1200, 1800, 3600, 21600, 86400)


def sleep_state(asleep: Sequence[str], pause: pb.Pause | None) -> str:
    level = 2 if pause and pause.drops_weights else 1
    return _SLEEP_STATES[level if asleep else 0]


class Load(NamedTuple):
    running: int = 0
    waiting: int = 0
    used_blocks: int = 0  # that requests hold
    cached_blocks: int = 0  # that only the prefix cache holds
    blocks: int = 0

    @property
    def usage(self) -> float:
        return self.used_blocks / (self.blocks or 1)


class EngineMetrics(Collector):
    """All that can be is read from the scheduler when scraped, so that a step pays little."""

    def __init__(self, model_name: str) -> None:
        self.model_name = model_name
        self.totals = Totals()
        self.generated_tokens = 0
        self._num_drafts = 0
        self._accepted_at = Counter[int]()  # by position in a draft
        self.scheduler: Scheduler | None = None  # None while no worker is attached
        self.sleep_state = "awake"
        self._steps: deque[Step] = deque()  # in flight, oldest first
        self._step_start = 0.0  # of the oldest: when it was sent, or else when the one before it ended
        self._histograms: list[tuple[Buckets, str, str]] = []
        histogram = self._histogram
        self.queue_time = histogram("vllm:request_queue_time_seconds", "From arriving to being scheduled.")
        self.prefill_time = histogram("vllm:request_prefill_time_seconds", "From then to the first token.")
        self.inference_time = histogram("vllm:request_inference_time_seconds", "From then to the last token.")
        self.step_time = histogram("octavo_step_seconds", "The time that a step takes.", _STEP_SECONDS)
        self.step_tokens = histogram("vllm:iteration_tokens_total", "The tokens that a step computes.", _STEP_SIZES)
        self.step_requests = histogram("octavo_step_requests", "The requests in a step.", _STEP_SIZES)
        self.evictions = histogram(
            "vllm:kv_block_idle_before_evict_seconds", "From a cached block's last use to its eviction.", _IDLE_SECONDS
        )
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def watch(self, scheduler: Scheduler) -> None:
        """A new scheduler, which has no step in flight."""
        self.scheduler = scheduler
        self._steps.clear()
        self._accepted_at.update(dict.fromkeys(range(scheduler.capacity.max_draft_tokens), 0))
        scheduler.cache.pool.note_eviction = lambda last_use: self.evictions.observe(time.monotonic() - last_use)

    def note_step(self, step: Step) -> None:
        if not self._steps:
            self._step_start = time.monotonic()
        self._steps.append(step)

    def note_result(self, result: StepResult, now: float) -> None:
        if counts := self._steps.popleft().counts:  # else it was a probe, or only copied blocks
            self.step_time.observe(now - self._step_start)
            self.step_tokens.observe(sum(counts.values()) + result.accepted)
            self.step_requests.observe(len(counts))
            self.generated_tokens += len(result.ids)
        self._step_start = now
        self._num_drafts += result.num_drafts
        if result.accepted:  # a request has one token more than were accepted of its draft
            for num_tokens, num_requests in Counter(Counter(result.ids).values()).items():
                self._accepted_at.update(dict.fromkeys(range(num_tokens - 1), num_requests))

    def load(self) -> Load:
        scheduler = self.scheduler  # read once, since a scrape may run on another thread
        if scheduler is None:
            return Load()
        pool = scheduler.cache.pool
        used = pool.size - pool.num_free
        return Load(len(scheduler.running), len(scheduler.waiting), used, pool.num_cached, pool.size)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        load = self.load()
        yield self._gauge("vllm:num_requests_running", "Requests in the running batch.", load.running)
        yield self._gauge("vllm:num_requests_waiting", "Requests waiting to run.", load.waiting)
        yield self._gauge("octavo_requests_in_flight", "Requests running or waiting.", load.running + load.waiting)
        yield self._gauge("vllm:kv_cache_usage_perc", "The share of KV blocks that requests hold, 0 to 1.", load.usage)
        blocks = GaugeMetricFamily("octavo_kv_cache_blocks", "The KV cache's blocks.", labels=["model_name", "state"])
        blocks.add_metric([self.model_name, "used"], load.used_blocks)
        blocks.add_metric([self.model_name, "cached"], load.cached_blocks)
        blocks.add_metric([self.model_name, "empty"], load.blocks - load.used_blocks - load.cached_blocks)
        yield blocks
        yield self._counter("octavo_kv_cache_evictions", "Cached blocks that were reused.", self.evictions.count)
        for buckets, name, meaning in self._histograms:
            yield buckets.family(name, meaning, self.model_name)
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
        yield self._counter("vllm:spec_decode_num_drafts", "Drafts, each for one request and step.", self._num_drafts)
        accepted = CounterMetricFamily(
            "vllm:spec_decode_num_accepted_tokens_per_pos", "By position in a draft.", labels=["model_name", "position"]
        )
        for position, count in self._accepted_at.copy().items():
            accepted.add_metric([self.model_name, str(position)], count)
        yield accepted
        if scheduler := self.scheduler:
            sizes = {"block_size": scheduler.capacity.block_size, "num_gpu_blocks": scheduler.capacity.num_blocks}
            yield self._gauge("vllm:cache_config_info", "The KV cache.", 1, **sizes)

    def _histogram(self, name: str, meaning: str, bounds: Sequence[float] = REQUEST_SECONDS) -> Buckets:
        buckets = Buckets(bounds)
        self._histograms.append((buckets, name, meaning))
        return buckets

    def _gauge(self, name: str, meaning: str, value: float, **labels: int) -> Metric:
        family = GaugeMetricFamily(name, meaning, labels=["model_name", *labels])
        family.add_metric([self.model_name, *map(str, labels.values())], value)
        return family

    def _counter(self, name: str, meaning: str, value: float) -> Metric:
        family = CounterMetricFamily(name, meaning, labels=["model_name"])
        family.add_metric([self.model_name], value)
        return family
