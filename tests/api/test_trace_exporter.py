import grpc
import pytest

from octavo_api.settings import TraceSettings
from octavo_api.tracing import _exporter


@pytest.mark.parametrize(
    ("scheme", "variables", "is_clear"),
    [
        ("grpc://", {}, False),
        ("", {}, False),
        ("http://", {}, True),
        ("grpc://", {"OTEL_EXPORTER_OTLP_INSECURE": "false"}, False),
        ("grpc://", {"OTEL_EXPORTER_OTLP_TRACES_INSECURE": "true"}, True),
        ("http://", {"OTEL_EXPORTER_OTLP_INSECURE": "false"}, False),
        ("https://", {"OTEL_EXPORTER_OTLP_INSECURE": "true"}, False),
    ],
)
def test_traces_go_in_clear_only_where_opentelemetry_says_so(monkeypatch, scheme, variables, is_clear):
    secured = []
    secure_channel = grpc.secure_channel

    def note(target, *arguments, **options):
        secured.append(target)
        return secure_channel(target, *arguments, **options)

    monkeypatch.setattr("opentelemetry.exporter.otlp.proto.grpc.exporter.secure_channel", note)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    _exporter(TraceSettings(otlp_traces_endpoint=f"{scheme}127.0.0.1:4317").otlp_traces_endpoint).shutdown()
    assert secured == ([] if is_clear else ["127.0.0.1:4317"])
