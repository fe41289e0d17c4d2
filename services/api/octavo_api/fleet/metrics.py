"""What a gateway knows: tokens and latencies as clients get them. A moved request counts once."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from octavo_api.fleet.job import Job
from octavo_api.requests.choice import Choice
from octavo_runtime.metrics import CHOICE_COUNTS, FIRST_TOKEN_SECONDS, REQUEST_SECONDS, TOKEN_COUNTS, TOKEN_SECONDS


class _Alias(Collector):
    """A histogram under a second name, at no cost for each observation."""

    def __init__(self, name: str, original: Histogram) -> None:
        self._name = name
        self._original = original

    def collect(self) -> Iterator[Metric]:
        for family in self._original.collect():
            alias = Metric(self._name, f"The older name of {family.name}.", family.type)
            for sample in family.samples:
                alias.samples.append(sample._replace(name=sample.name.replace(family.name, self._name)))
            yield alias


class GatewayMetrics:
    def __init__(self, model_name: str) -> None:
        registry = CollectorRegistry()
        self.registry = registry
        self.model_name = model_name

        def counter(name: str, meaning: str) -> Counter:
            return Counter(name, meaning, ["model_name"], registry=registry).labels(model_name)

        def counters(name: str, meaning: str, label: str, values: list[str]) -> dict[str, Counter]:
            family = Counter(name, meaning, ["model_name", label], registry=registry)
            return {value: family.labels(model_name, value) for value in values}

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(name, meaning, ["model_name"], registry=registry).labels(model_name)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(name, meaning, ["model_name"], registry=registry, buckets=buckets).labels(model_name)

        self.moved = counters(
            "octavo_requests_moved", "Requests taken off a replica.", label="reason", values=["crash", "drain", "load"]
        )
        self.refused = counters(
            "octavo_requests_refused",
            "Requests turned away.",
            label="reason",
            values=["overloaded", "unavailable", "poisoned"],
        )
        self.held = gauge("octavo_requests_held", "Requests waiting for a replica.")
        self.idle = gauge("octavo_idle_seconds", "Since the last request ended or a replica came; 0 during a request.")
        self.asleep = gauge("octavo_asleep", "1 while it is scaled to zero, or waking from that.")
        self.replicas_ready = gauge("octavo_replicas_ready", "Replicas that this gateway can use.")
        self.generation_tokens = counter("vllm:generation_tokens", "Tokens generated.")
        self._prompt_tokens = counter("vllm:prompt_tokens", "Prompt tokens, cached ones included.")
        self._ended = counters(
            "vllm:request_success", "Requests ended.", label="finished_reason", values=["stop", "length", "abort"]
        )
        self._first_token = histogram("vllm:time_to_first_token_seconds", "From arrival.", FIRST_TOKEN_SECONDS)
        between_tokens = Histogram(
            "vllm:inter_token_latency_seconds",
            "Between tokens.",
            ["model_name"],
            registry=registry,
            buckets=TOKEN_SECONDS,
        )
        self._between_tokens = between_tokens.labels(model_name)
        registry.register(_Alias("vllm:time_per_output_token_seconds", original=between_tokens))
        self._mean_between_tokens = histogram(
            "vllm:request_time_per_output_token_seconds", "A request's mean time between tokens.", TOKEN_SECONDS
        )
        self._decode_time = histogram(
            "vllm:request_decode_time_seconds", "From the first token to the last.", REQUEST_SECONDS
        )
        self._latency = histogram("vllm:e2e_request_latency_seconds", "From arrival to the end.", REQUEST_SECONDS)
        self._prompt_lengths = histogram("vllm:request_prompt_tokens", "Prompt lengths.", TOKEN_COUNTS)
        self._output_lengths = histogram("vllm:request_generation_tokens", "Output lengths.", TOKEN_COUNTS)
        self._longest_outputs = histogram(
            "vllm:request_max_num_generation_tokens", "The longest of a prompt's n outputs.", TOKEN_COUNTS
        )
        self._max_tokens = histogram("vllm:request_params_max_tokens", "The most tokens asked for.", TOKEN_COUNTS)
        self._num_choices = histogram("vllm:request_params_n", "The choices asked for.", CHOICE_COUNTS)
        self._longest_so_far = 0
        by_tenant = ["model_name", "tenant"]
        self._tenant_prompt_tokens = Counter(
            "octavo_tenant_prompt_tokens", "Prompt tokens, counted at the first token.", by_tenant, registry=registry
        )
        self._tenant_generation_tokens = Counter(
            "octavo_tenant_generation_tokens", "Tokens generated, counted at the end.", by_tenant, registry=registry
        )
        self._tenant_first_token = Histogram(
            "octavo_tenant_time_to_first_token_seconds",
            "From arrival.",
            by_tenant,
            registry=registry,
            buckets=FIRST_TOKEN_SECONDS,
        )

    def note_token(self, job: Job, now: float) -> None:
        if job.last_token_time:
            self._between_tokens.observe(now - job.last_token_time)
        else:
            self._note_first_token(job, now)
        job.last_token_time = now

    def note_end(self, job: Job) -> None:
        choice = job.choice
        num_tokens = len(choice.tokens)
        self._tenant_generation_tokens.labels(self.model_name, job.siblings.tenant).inc(num_tokens)
        if choice.error:
            return
        self._ended[choice.finish_reason or "abort"].inc()
        self._latency.observe(time.monotonic() - choice.prepared.arrived)
        self._prompt_lengths.observe(len(choice.request.prompt_tokens))
        self._output_lengths.observe(num_tokens)
        self._max_tokens.observe(choice.request.max_tokens)
        decode_seconds = job.last_token_time - choice.first_token_time
        self._decode_time.observe(decode_seconds)
        if num_tokens > 1:
            self._mean_between_tokens.observe(decode_seconds / (num_tokens - 1))
        self._note_prompt_end(choice)

    def _note_first_token(self, job: Job, now: float) -> None:
        choice = job.choice
        choice.first_token_time = now
        seconds = now - choice.prepared.arrived
        num_tokens = len(choice.request.prompt_tokens)
        self._first_token.observe(seconds)
        self._prompt_tokens.inc(num_tokens)
        self._tenant_first_token.labels(self.model_name, job.siblings.tenant).observe(seconds)
        self._tenant_prompt_tokens.labels(self.model_name, job.siblings.tenant).inc(num_tokens)

    def _note_prompt_end(self, choice: Choice) -> None:
        """A prompt's choices are noted together and in order, so the last of them completes it."""
        earlier = self._longest_so_far if choice.index else 0
        self._longest_so_far = max(earlier, len(choice.tokens))
        num_choices = choice.prepared.params.n
        if choice.index == num_choices - 1:
            self._longest_outputs.observe(self._longest_so_far)
            self._num_choices.observe(num_choices)
