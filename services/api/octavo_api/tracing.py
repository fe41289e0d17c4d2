"""OpenTelemetry. None of it is imported unless a collector is named."""

import logging
import os
import threading
import time
from collections.abc import Mapping
from functools import partial
from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from octavo_api.fleet.job import Job
from octavo_api.requests.prepared import PreparedRequest
from octavo_runtime import __version__

Headers = Mapping[str, str]

_FLUSH_SECONDS = 0.5
MAX_TRACED_CHOICES = 16  # of one call, that get spans of their own


def _nanoseconds(monotonic: float) -> int:
    return time.time_ns() - int((time.monotonic() - monotonic) * 1e9)


class CallTrace:
    """Its spans are made from times that are kept anyway, so a token costs nothing. They hold no text."""

    def __init__(
        self, tracer: trace.Tracer, first: PreparedRequest, reply_id: str, model: str, operation: str, headers: Headers
    ) -> None:
        self._tracer = tracer
        self._arrived = first.arrived
        self._first_token = float("inf")
        self._finish_reasons: list[str] = []
        self._span = tracer.start_span(
            "llm_request",  # vLLM's name for it
            context=TraceContextTextMapPropagator().extract(headers),
            kind=trace.SpanKind.SERVER,
            start_time=_nanoseconds(first.arrived),
            attributes={
                "gen_ai.operation.name": operation,
                "gen_ai.provider.name": "octavo",
                "gen_ai.request.model": model,
                "gen_ai.request.id": reply_id,
                "gen_ai.response.id": reply_id,
            },
        )
        if first.message.max_tokens:
            self._span.set_attribute("gen_ai.request.max_tokens", first.message.max_tokens)
            self._span.set_attribute("gen_ai.request.temperature", first.params.temperature)
            self._span.set_attribute("gen_ai.request.top_p", first.params.top_p)
            self._span.set_attribute("gen_ai.request.choice.count", first.params.n)

    def note_move(self, job: Job, reason: str) -> None:
        attributes = {"reason": reason, "choice": job.choice.index, "tokens": len(job.choice.tokens)}
        self._span.add_event("move", attributes | {"to": job.address or "the next replica"})  # type: ignore[arg-type]

    def note_end(self, job: Job) -> None:
        choice = job.choice
        self._first_token = min(self._first_token, job.timeline.first_token or self._first_token)
        if choice.error:
            self._span.set_status(trace.StatusCode.ERROR)
            self._span.set_attribute("error.type", type(choice.error).__name__)
        if len(self._finish_reasons) == MAX_TRACED_CHOICES or not self._span.is_recording():
            return
        self._finish_reasons.append(job.finish_reason)
        for name, (start, end) in job.timeline.phases().items():
            if name != "decode" or choice.request.max_tokens:
                self._add_phase(name, job, start=start, end=end)

    def end(self, prompt_tokens: int, cached_tokens: int, completion_tokens: int) -> None:
        self._span.set_attributes(
            {
                "gen_ai.response.finish_reasons": self._finish_reasons,
                "gen_ai.usage.input_tokens": prompt_tokens,
                "gen_ai.usage.cache_read.input_tokens": cached_tokens,
                "gen_ai.usage.output_tokens": completion_tokens,
                # vLLM's names
                "gen_ai.usage.prompt_tokens": prompt_tokens,
                "gen_ai.usage.completion_tokens": completion_tokens,
                "gen_ai.latency.e2e": time.monotonic() - self._arrived,
            }
        )
        if self._first_token != float("inf"):
            self._span.set_attribute("gen_ai.latency.time_to_first_token", self._first_token - self._arrived)
        self._span.end()

    def _add_phase(self, name: str, job: Job, start: float, end: float) -> None:
        context = trace.set_span_in_context(self._span)
        span = self._tracer.start_span(
            name, context, start_time=_nanoseconds(start), attributes={"choice": job.choice.index}
        )
        span.end(end_time=_nanoseconds(end))


def _exporter(endpoint: str) -> SpanExporter:
    url = urlsplit(endpoint)
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL", "")
    has_path = bool(url.path.strip("/"))
    if url.scheme != "grpc" and (has_path or protocol.startswith("http")):
        return HttpExporter(endpoint=endpoint if has_path else url._replace(path="/v1/traces").geturl())
    return GrpcExporter(endpoint=endpoint)  # which decides on TLS by the scheme and OpenTelemetry's variables


class Tracer:
    """Sends spans to a collector from a thread and a bounded queue, so that no request ever waits for it."""

    def __init__(self, endpoint: str) -> None:
        logging.getLogger("opentelemetry.trace").setLevel(logging.ERROR)  # it would quote a caller's bad headers
        resource = Resource.create({"service.version": __version__})
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "octavo"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self.begin = partial(CallTrace, self._provider.get_tracer("octavo", __version__))

    def flush(self) -> None:
        """Before the exit, which an absent collector must not hold up."""
        flushing = threading.Thread(target=self._provider.force_flush, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_SECONDS)
