"""Traces and metrics of two real replicas, one of which dies in the middle of a stream."""

import math
import os
import re
import secrets

import pytest

from tests.support.collector import Collector, attributes
from tests.support.prometheus import Prometheus, alert_queries, dashboard_queries, keda_queries
from tests.support.servers import Server
from tests.support.services import Service, assert_one_line_error, free_port, run_octavo, wait_until

PARENT = "00f067aa0ba902b7"


@pytest.fixture(scope="module")
def collector():
    with Collector() as running:
        yield running


@pytest.fixture(scope="module")
def server(tiny_llama, collector):
    flags = ["-dp", 2, "--served-model-name", "tiny", "--otlp-traces-endpoint", collector.endpoint]
    flags += ["--num-gpu-blocks-override", 128]  # so that blocks are evicted
    with Server("serve", tiny_llama, *flags, env=os.environ | {"OTEL_BSP_SCHEDULE_DELAY": "50"}) as running:
        running.wait_for_replicas(2)
        yield running


def traced(is_sampled=True):
    trace_id = secrets.token_hex(16)
    return trace_id, {"traceparent": f"00-{trace_id}-{PARENT}-0{is_sampled:d}"}


def test_a_request_that_fails_over_is_one_trace(server, collector):
    trace_id, headers = traced()
    chunks = filter(None, server.stream("my secret", headers, max_tokens=1500, seed=1, ignore_eos=True))
    next(chunks)
    (serving,) = (index for index in range(2) if server.metric("vllm:prefix_cache_queries_total", engine=str(index)))
    server.child("worker", serving).kill()
    assert list(chunks)[-1]["choices"][0]["finish_reason"] == "length"

    queue, prompt, decode, root = spans = wait_until(lambda: collector.trace(trace_id))
    assert [span.name for span in spans] == ["queue", "prompt", "decode", "llm_request"]
    assert [span.parent_span_id.hex() for span in spans] == [root.span_id.hex()] * 3 + [PARENT]
    assert queue.start_time_unix_nano < prompt.end_time_unix_nano < decode.end_time_unix_nano
    assert [(event.name, attributes(event)["reason"]) for event in root.events] == [("move", "crash")]
    expected = {"request.model": "tiny", "operation.name": "text_completion", "usage.output_tokens": 1500}
    assert {name: attributes(root)[f"gen_ai.{name}"] for name in expected} == expected
    assert "secret" not in str(spans)
    assert re.search(r"1500 out, .* preemptions=0 moves=1 .* finish_reason=length", server.log())


def test_a_large_call_has_a_bounded_trace_and_an_unsampled_one_has_none(server, collector):
    (unsampled_id, unsampled), (trace_id, headers) = traced(is_sampled=False), traced()
    for each in (unsampled, {"traceparent": "nonsense"}, headers | {"tracestate": "a forged line"}):
        assert server.post("/v1/completions", {"prompt": "a", "n": 40, "max_tokens": 2}, headers=each)
    assert len(wait_until(lambda: collector.trace(trace_id))) == 1 + 3 * 16
    assert not collector.trace(unsampled_id)
    assert "forged" not in server.log()


def test_requests_end_while_the_collector_hangs(server, collector):
    collector.answers.clear()
    before = collector.num_exports
    wait_until(lambda: server.complete("a", max_tokens=1) and collector.num_exports > before)
    assert all(server.complete("a", n=16, max_tokens=1)["choices"] for _ in range(50))  # more than its queue holds
    collector.answers.set()


@pytest.mark.parametrize("endpoint", ["ftp://host", "http://", "host:port"])
def test_a_wrong_endpoint_is_one_line(endpoint):
    assert_one_line_error(run_octavo("serve", "unused", "--otlp-traces-endpoint", endpoint), "--otlp-traces-endpoint")


def test_every_shipped_query_has_data_in_a_real_prometheus(server, tmp_path, api):
    def lacking():
        server.complete([5] * 1000, max_tokens=3, ignore_eos=True, cache_salt=secrets.token_hex())
        return [query for query in queries if not any(map(math.isfinite, prometheus.values(query)))]

    queries = [re.sub(r"\$namespace|\$model", ".*", query) for query in dashboard_queries()]
    # Each comparison then keeps its series, whichever way it turns out.
    queries += [re.sub(r" (>|==) ", r" \1 bool ", query) for query in alert_queries()]
    queries += keda_queries(model={"name": "tiny"}, scaleToZero={"enabled": True})
    pods = {
        "octavo-engine-0": f"127.0.0.1:{server.port}",  # `serve` has all its services' metrics at one address
        "octavo-api-a-b": f"127.0.0.1:{server.port}",
        "octavo-scaler-a-b": f"127.0.0.1:{free_port()}",
    }
    scaler = ["scaler", "--selector", "release=a", "--status-address", pods["octavo-scaler-a-b"]]
    with Service(*scaler), Prometheus(tmp_path, pods) as prometheus:
        try:
            wait_until(lambda: not lacking(), 60)
        finally:
            print(*lacking(), sep="\n")
