"""Sending spans to a collector: from a thread and a bounded queue, so that no request ever waits for it."""

import logging
import os
import threading
from functools import partial
from urllib.parse import urlsplit

from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

from octavo_api.tracing.spans import CallTrace
from octavo_runtime import __version__

_FLUSH_SECONDS = 0.5


def _exporter(endpoint: str) -> SpanExporter:
    url = urlsplit(endpoint)
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL", "")
    has_path = bool(url.path.strip("/"))
    if url.scheme != "grpc" and (has_path or protocol.startswith("http")):
        return HttpExporter(endpoint=endpoint if has_path else url._replace(path="/v1/traces").geturl())
    return GrpcExporter(endpoint=endpoint)  # which decides on TLS by the scheme and OpenTelemetry's variables


class Tracer:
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
