"""Running services keep the release's routes, fields and metrics."""

import json
import socket
from collections.abc import Iterator

import pytest

from checks.compat.client import Client
from checks.compat.deployment import Deployment
from checks.compat.facts import assert_all_remain, schema_facts
from checks.compat.processes import free_port
from checks.compat.trees import Tree, models, tree
from checks.compat.workload import SAMPLING

PROBES = ["/health", "/ping", "/livez", "/readyz", "/metrics"]
# OpenAPI lists the rest.
UNLISTED = [("GET", "/v1/models/"), ("GET", "/docs"), ("GET", "/redoc"), ("POST", "/ping")]
UNLISTED += [(method, path) for method in ("GET", "HEAD") for path in PROBES]


def start_services(deployment: Deployment, side: Tree) -> dict[str, Client]:
    statuses = {role: Client(free_port()) for role in ("engine", "worker", "api")}
    flags = {role: ["--status-address", f"127.0.0.1:{client.port}"] for role, client in statuses.items()}
    deployment.start_replica(engine=side, worker=side, engine_flags=flags["engine"], worker_flags=flags["worker"])
    gateway = deployment.start_gateway(side, flags=[*flags["api"], "--engine-metrics"])
    gateway.choices(SAMPLING["seeded"])  # some series appear only once a request has been served
    return statuses | {"gateway": gateway}


@pytest.fixture(scope="module")
def services():
    """For each tree, a client of the gateway and of each service's status port."""
    with Deployment(models() / "llama") as old, Deployment(models() / "llama") as new:
        yield {"old": start_services(old, tree("old")), "new": start_services(new, tree("new"))}


def test_routes_and_their_fields(services):
    def facts(side: Tree) -> Iterator[str]:
        document = services[side.name]["gateway"].request("GET", "/openapi.json").json()
        for path, operations in document["paths"].items():
            for method, operation in operations.items():
                bodies = {"request": operation.get("requestBody", {})} | operation["responses"]
                for name, body in bodies.items():
                    place = f"{method.upper()} {path} {name}"
                    yield place
                    for content in body.get("content", {}).values():
                        yield from schema_facts(place, content.get("schema"), document=document)
        for name, client in services[side.name].items():
            yield from (f"{name} answers {method} {path}" for method, path in UNLISTED if client.request(method, path))

    assert_all_remain(facts, such_as="POST /v1/completions request.min_p may be number")


def metric_facts(service: str, client: Client) -> Iterator[str]:
    if not client.is_healthy("/metrics"):
        return
    for family in client.metric_families():
        yield f"{service} has the {family.type} {family.name}"
        for sample in family.samples:
            # The labels' values too, since dashboards select by reason and by bucket.
            yield from (f"{service} has {sample.name}{{{label}={value}}}" for label, value in sample.labels.items())


def test_metrics(services):
    def facts(side: Tree) -> Iterator[str]:
        for name, client in services[side.name].items():
            yield from metric_facts(name, client)

    assert_all_remain(facts, such_as="engine has the gauge vllm:num_requests_running")


def test_scaler_metrics(tmp_path):
    def facts(side: Tree) -> Iterator[str]:
        status = Client(free_port())
        with Deployment(models() / "llama") as deployment:
            flags = ["--selector", "release=a", "--status-address", f"127.0.0.1:{status.port}"]
            deployment.start(side, "scaler", *flags, KUBECONFIG=str(kubeconfig))
            deployment.wait_until(lambda: status.is_healthy("/livez"))
            yield from metric_facts("scaler", status)

    # The scaler shows its metrics while it waits for its cluster, which here is a port that never answers.
    with socket.create_server(("127.0.0.1", 0)) as cluster:
        kubeconfig = tmp_path / "kubeconfig"
        settings = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{cluster.getsockname()[1]}"}}],
            "users": [{"name": "u", "user": {"token": "t"}}],
        }
        kubeconfig.write_text(json.dumps(settings))
        assert_all_remain(facts, such_as="scaler has the gauge octavo_worker_groups_outdated")
