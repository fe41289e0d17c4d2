"""What a gateway knows: tokens and latencies as clients get them. A moved request counts once."""

import time

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from octavo_api.fleet.job import Job
from octavo_runtime.metrics import FIRST_TOKEN_SECONDS, REQUEST_SECONDS, TOKEN_COUNTS, TOKEN_SECONDS


class GatewayMetrics:
    def __init__(self, model_name: str) -> None:
        registry = CollectorRegistry()
        self.registry = registry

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
            "octavo_requests_moved", "Requests taken off a replica.", label="reason", values=["crash", "drain"]
        )
        self.refused = counters(
            "octavo_requests_refused",
            "Requests turned away.",
            label="reason",
            values=["overloaded", "unavailable", "poisoned"],
        )
        self.held = gauge("octavo_requests_held", "Requests waiting for a replica.")
        self.replicas_ready = gauge("octavo_replicas_ready", "Replicas that this gateway can use.")
        self.generation_tokens = counter("vllm:generation_tokens", "Tokens generated.")
        self._prompt_tokens = counter("vllm:prompt_tokens", "Prompt tokens, cached ones included.")
        self._ended = counters(
            "vllm:request_success", "Requests ended.", label="finished_reason", values=["stop", "length", "abort"]
        )
        self._first_token = histogram("vllm:time_to_first_token_seconds", "From arrival.", FIRST_TOKEN_SECONDS)
        self._between_tokens = histogram("vllm:inter_token_latency_seconds", "Between tokens.", TOKEN_SECONDS)
        self._latency = histogram("vllm:e2e_request_latency_seconds", "From arrival to the end.", REQUEST_SECONDS)
        self._prompt_lengths = histogram("vllm:request_prompt_tokens", "Prompt lengths.", TOKEN_COUNTS)
        self._output_lengths = histogram("vllm:request_generation_tokens", "Output lengths.", TOKEN_COUNTS)

    def note_token(self, job: Job, now: float) -> None:
        if job.last_token_time:
            self._between_tokens.observe(now - job.last_token_time)
        else:
            self._first_token.observe(now - job.choice.prepared.arrived)
            self._prompt_tokens.inc(len(job.choice.request.prompt_tokens))
        job.last_token_time = now

    def note_end(self, job: Job) -> None:
        choice = job.choice
        if choice.error:
            return
        self._ended[choice.finish_reason or "abort"].inc()
        self._latency.observe(time.monotonic() - job.choice.prepared.arrived)
        self._prompt_lengths.observe(len(choice.request.prompt_tokens))
        self._output_lengths.observe(len(choice.tokens))
