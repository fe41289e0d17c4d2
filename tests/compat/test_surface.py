"""The Python API, the commands, the routes, the metrics and the chart's values keep all that the release had."""

import contextlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import requests
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.compat import list_python_api
from tests.compat.facts import assert_all_remain, schema_facts
from tests.support.servers import Server
from tests.support.services import Service, free_port, wait_until

CHART = Path(__file__).parents[2] / "charts" / "octavo"
PROBES = ["/health", "/ping", "/livez", "/readyz", "/metrics"]
# OpenAPI lists the rest.
UNLISTED = [("GET", "/v1/models/"), ("GET", "/docs"), ("GET", "/redoc"), ("POST", "/ping")]
UNLISTED += [(method, path) for method in ("GET", "HEAD") for path in PROBES]


def test_python_api():
    assert_all_remain("python", list_python_api.facts())


def test_commands_and_flags():
    script = Path(__file__).with_name("list_commands.py")  # in a process of its own, since commands set up logging
    assert_all_remain("commands", json.loads(subprocess.check_output([sys.executable, script])))


def default_facts(place, value):
    if isinstance(value, dict):
        yield f"{place} is a mapping"
        for key, inner in value.items():
            yield from default_facts(f"{place}.{key}", inner)
    else:
        yield f"{place} is {value!r} by default"


def test_chart_values():
    schema = json.loads((CHART / "values.schema.json").read_text())
    defaults = yaml.safe_load((CHART / "values.yaml").read_text())
    assert_all_remain("chart", [*schema_facts("values", schema, schema), *default_facts("values", defaults)])


@pytest.fixture(scope="module")
def urls(tiny_llama):
    """Of a gateway, and of each service's status port."""
    ports = {role: free_port() for role in ("api", "engine", "worker")}
    status = {role: ["--status-address", f"127.0.0.1:{port}"] for role, port in ports.items()}
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())  # pytest's own are too long for a socket's name
        to_worker = ["--worker-address", f"unix:{folder}/worker"]
        to_engine = ["--engine-address", f"unix:{folder}/engine"]
        small_cache = ["--num-gpu-blocks-override", 64, "--max-model-len", 128]  # its size is a label
        stack.enter_context(Service("worker", tiny_llama, *small_cache, *to_worker, *status["worker"]))
        stack.enter_context(Service("engine", *to_worker, *to_engine, *status["engine"]))
        flags = [*to_engine, *status["api"], "--engine-metrics", "--served-model-name", "tiny"]
        gateway = stack.enter_context(Server("api", tiny_llama, *flags))
        gateway.complete("a")  # some series appear only once a request has been served
        yield {role: f"http://127.0.0.1:{port}" for role, port in ports.items()} | {"gateway": gateway.url}


def route_facts(urls):
    document = requests.get(f"{urls['gateway']}/openapi.json", timeout=30).json()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            bodies = {"request": operation.get("requestBody", {})} | operation["responses"]
            for name, body in bodies.items():
                place = f"{method.upper()} {path} {name}"
                yield place
                for content in body.get("content", {}).values():
                    yield from schema_facts(place, content.get("schema"), document=document)
    for name, url in urls.items():
        for method, path in UNLISTED:
            if requests.request(method, url + path, timeout=30).ok:
                yield f"{name} answers {method} {path}"


def test_routes_and_their_fields(urls):
    assert_all_remain("routes", route_facts(urls))


def metric_facts(service, url):
    reply = requests.get(f"{url}/metrics", timeout=30)
    for family in text_string_to_metric_families(reply.text if reply.ok else ""):
        yield f"{service} has the {family.type} {family.name}"
        for sample in family.samples if family.name != "python_info" else ():
            # The labels' values too, since dashboards select by reason and by bucket.
            labels = {label: value for label, value in sample.labels.items() if label != "model_name"}
            yield from (f"{service} has {sample.name}{{{label}={value}}}" for label, value in labels.items())


def test_metrics(urls):
    assert_all_remain("metrics", [fact for name, url in urls.items() for fact in metric_facts(name, url)])


def is_live(url):
    with contextlib.suppress(requests.ConnectionError):
        return requests.get(f"{url}/livez", timeout=30).ok


def test_scaler_metrics(api):
    address = f"127.0.0.1:{free_port()}"
    with Service("scaler", "--selector", "release=a", "--status-address", address):
        wait_until(lambda: is_live(f"http://{address}"), seconds=120)
        assert_all_remain("scaler", metric_facts("scaler", f"http://{address}"))
