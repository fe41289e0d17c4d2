"""What a gateway knows: tokens and latencies as clients get them. A moved request counts once."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from octavo_api.fleet.job import Job
from octavo_api.requests.choice import Choice
from octavo_runtime.metrics import REQUEST_SECONDS, ModelMetrics

# The buckets include vLLM's, since dashboards name their bounds.
_LONG = (10, 20, 40, 80, 160, 640, 2560)
FIRST_TOKEN_SECONDS = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, *_LONG)
TOKEN_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
TOKEN_COUNTS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))
CHOICE_COUNTS = (1, 2, 5, 10, 20, 100, 1024)
_MOVES = ["crash", "drain", "load"]
_REFUSALS = ["overloaded", "unavailable", "poisoned"]
_ENDS = ["stop", "length", "abort"]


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


class GatewayMetrics(ModelMetrics):
    def __init__(self, model_name: str) -> None:
        super().__init__(CollectorRegistry(), model_name)

        def counters(name: str, meaning: str, label: str, values: list[str]) -> dict[str, Counter]:
            family = self._add(Counter, name, meaning, label)
            return {value: family.labels(model_name, value) for value in values}

        def gauge(name: str, meaning: str) -> Gauge:
            return self._add(Gauge, name, meaning).labels(model_name)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
            return self._add(Histogram, name, meaning, buckets=buckets).labels(model_name)

        self.moved = counters("octavo_requests_moved", "Requests taken off a replica.", "reason", _MOVES)
        self.refused = counters("octavo_requests_refused", "Requests turned away.", "reason", _REFUSALS)
        self.held = gauge("octavo_requests_held", "Requests waiting for a replica.")
        self.idle = gauge("octavo_idle_seconds", "Since the last request ended or a replica came; 0 during a request.")
        self.asleep = gauge("octavo_asleep", "1 while it is scaled to zero, or waking from that.")
        self.paused = gauge("octavo_paused", "1 while an administrator has paused it, or put it to sleep.")
        self.replicas_ready = gauge("octavo_replicas_ready", "Replicas that this gateway can use.")
        self.generation_tokens = self._add(Counter, "vllm:generation_tokens", "Tokens generated.").labels(model_name)
        prompt_tokens = self._add(Counter, "vllm:prompt_tokens", "Prompt tokens, cached ones included.")
        self._prompt_tokens = prompt_tokens.labels(model_name)
        self._ended = counters("vllm:request_success", "Requests ended.", "finished_reason", _ENDS)
        self._first_token = histogram("vllm:time_to_first_token_seconds", "From arrival.", FIRST_TOKEN_SECONDS)
        gaps = self._add(Histogram, "vllm:inter_token_latency_seconds", "Between tokens.", buckets=TOKEN_SECONDS)
        self._between_tokens = gaps.labels(model_name)
        self.registry.register(_Alias("vllm:time_per_output_token_seconds", original=gaps))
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
        self._tenant_prompt_tokens = self._add(
            Counter, "octavo_tenant_prompt_tokens", "Prompt tokens, counted at the first token.", "tenant"
        )
        self._tenant_generation_tokens = self._add(
            Counter, "octavo_tenant_generation_tokens", "Tokens generated, counted at the end.", "tenant"
        )
        self._tenant_first_token = self._add(
            Histogram,
            "octavo_tenant_time_to_first_token_seconds",
            "From arrival.",
            "tenant",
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
