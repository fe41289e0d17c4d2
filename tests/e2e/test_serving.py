"""One release of SmolLM2, which each test leaves to the next."""

import json
import os
import urllib.parse

import openai
import pytest

from tests.e2e.cluster import INGRESS, SMOL, SMOL_VALUE, is_ready, run, uids, wait_for
from tests.e2e.load import (
    Load,
    assert_routes_retrieval,
    assert_token_by_token,
    await_ingress,
    client_of,
    status,
    undisturbed_texts,
)


@pytest.fixture(scope="module")
def release(cpu_release):
    with cpu_release("octavo", {"model": SMOL_VALUE}).installed() as release:
        await_ingress(release)
        yield release


@pytest.fixture(scope="module")
def expected(release):
    return undisturbed_texts(release)


@pytest.fixture
def pair(release, expected):
    """The release with two replicas and two gateways."""
    if release.values.get("replicas") != 2:
        release.apply("upgrade", {"replicas": 2, "api": {"replicas": 2}})
    wait_for("two replicas are ready", lambda: release.has_ready(2, 2))
    return release


def moved(release):
    return sum(release.metric(pod, "octavo_requests_moved_total") for pod in release.pods("api"))


def busiest(release):
    """The replica to disturb: one with requests in flight."""
    loads = [release.metric(f"engine-{i}", "octavo_requests_in_flight") for i in range(2)]
    assert max(loads) > 0
    return loads.index(max(loads))


def test_helm_test_and_the_curl_in_the_notes(release, tmp_path):
    assert "Succeeded" in release.helm("test").stdout
    (tmp_path / ".curlrc").write_text(f'connect-to = "::{urllib.parse.urlsplit(INGRESS).netloc}"\n')
    reply = run("sh", "-e", text=release.notes.partition("Then:")[2], env=os.environ | {"CURL_HOME": str(tmp_path)})
    assert "Paris" in json.loads(reply.stdout)["choices"][0]["text"]


def test_openai_streams_through_the_ingress_token_by_token(release):
    assert_token_by_token(release)


def test_the_ingress_needs_the_key_and_hides_the_metrics(release):
    with pytest.raises(openai.AuthenticationError):
        client_of(release, "wrong").models.list()
    assert client_of(release, "another").models.list().data[0].id == SMOL
    assert status(release, "/metrics") == 404
    assert release.metric(next(iter(release.pods("api"))), "octavo_replicas_ready") == 1


def test_the_ingress_routes_the_paths_outside_v1(release):
    assert_routes_retrieval(release)


def test_the_link_has_tls_by_default(release):
    assert release.engine_ports() == {"8003"}


def test_images_run_unprivileged_and_only_the_workers_has_torch(release):
    probe = "import importlib.util as u, os; print(os.getuid(), os.statvfs('/').f_flag & 1, bool(u.find_spec('torch')))"
    for name in release.pods():
        output = release.namespace.kubectl("exec", f"{release.name}-{name}", "--", "python", "-c", probe).stdout
        assert output.split() == ["10001", "1", str(name.startswith("worker"))], name


def test_deleting_a_worker_changes_no_stream(pair, expected):
    with Load(pair, expected, 6) as load:
        load.await_round()
        before = moved(pair)
        pair.delete(f"worker-{busiest(pair)}")
        wait_for("the replica is back", lambda: pair.has_ready(2, 2))
        load.await_round()
    print(f"  {moved(pair) - before:.0f} streams moved")
    assert moved(pair) > before


def test_deleting_an_engine_changes_no_stream_and_reloads_no_weights(pair, expected):
    def containers():
        return [pod["status"]["containerStatuses"][0]["containerID"] for pod in pair.pods("worker").values()]

    with Load(pair, expected, 6) as load:
        load.await_round()
        workers, before, replica = containers(), moved(pair), busiest(pair)
        pair.delete(f"engine-{replica}")
        wait_for("the replica is back", lambda: pair.has_ready(2, 2))
        wait_for("it serves", lambda: pair.metric(f"engine-{replica}", "octavo_requests_in_flight"))
        load.await_round()
    print(f"  {moved(pair) - before:.0f} streams moved")
    assert moved(pair) > before
    assert containers() == workers
    assert pair.log(f"worker-{replica}").count("] loading ") == 1


def test_a_drain_cannot_take_both_replicas(pair):
    def evict(pod, query=""):
        name = f"{pair.name}-{pod}"
        body = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}})
        path = f"/api/v1/namespaces/{pair.namespace.name}/pods/{name}/eviction{query}"
        return pair.namespace.kubectl("create", "--raw", path, "--filename", "-", text=body, check=False)

    wait_for("a worker may be evicted", lambda: evict("worker-0").returncode == 0, 60)
    assert "disruption budget" in evict("engine-1", "?dryRun=All").stderr


def test_an_upgrade_of_all_tiers_changes_no_stream(pair, expected):
    def secret():
        return pair.namespace.get("secret", f"{pair.name}-link")["data"]

    old, old_secret = uids(pair.pods()), secret()
    changes = {service: {"flags": {"log-format": "json"}} for service in ("api", "engine", "worker", "scaler")}
    with Load(pair, expected, 6) as load, pair.history("engine", "worker") as history:
        load.await_round()
        pair.apply("upgrade", changes)
        assert not old & uids(pair.pods("engine", "worker")), "helm returned before the workers were replaced"
        wait_for("all old pods have gone", lambda: not old & uids(pair.pods()))
        load.await_round()
    for pods in history:
        ready = {name for name, pod in pods.items() if is_ready(pod)}
        assert any({f"engine-{i}", f"worker-{i}"} <= ready for i in range(2)), ready
    assert secret() == old_secret


def test_a_bad_upgrade_stops_at_one_replica_and_rolls_back(pair, expected):
    def complaint():
        statuses = pair.pods("worker").get("worker-1", {}).get("status", {}).get("containerStatuses", [{}])
        return statuses[0].get("lastState", {}).get("terminated", {}).get("message")

    def first_replica():
        return uids({name: pod for name, pod in pair.pods("engine", "worker").items() if name.endswith("-0")})

    good, untouched = pair.values, first_replica()
    with Load(pair, expected, 4) as load:
        pair.apply("upgrade", {"worker": {"flags": {"max-model-length": 64}}}, wait=False)
        pair.values = good
        assert "did you mean --max-model-len" in wait_for("the new worker has failed", complaint)
        load.await_round()
        pair.helm("rollback", "--wait")
        wait_for("both replicas are back", lambda: pair.has_ready(2, 2))
        load.await_round()
    assert first_replica() == untouched


def test_the_hpa_adds_a_replica_under_load_and_removes_it(release, expected):
    def count():
        return release.namespace.get("statefulset", f"{release.name}-engine")["spec"]["replicas"]

    def is_active(name):
        conditions = release.namespace.get("hpa", f"{release.name}-{name}")["status"].get("conditions", ())
        return any(c["type"] == "ScalingActive" and c["status"] == "True" for c in conditions)

    window = {"scaleDown": {"stabilizationWindowSeconds": 20}}
    replicas = {"enabled": True, "maxReplicas": 3, "targetRequestsInFlight": 4, "behavior": window}
    gateways = {"enabled": True, "minReplicas": 1, "maxReplicas": 2}
    before = count()
    release.apply("upgrade", {"autoscaling": replicas, "api": {"autoscaling": gateways}}, wait=False)
    assert count() == before
    wait_for("both HPAs have their metrics", lambda: is_active("replicas") and is_active("api"))
    wait_for("one replica is left while idle", lambda: release.has_ready(1, 1))

    with Load(release, expected, 7) as load, release.history("engine", "worker") as history:
        wait_for("the HPA asks for two replicas", lambda: count() == 2)
        wait_for("both are ready", lambda: release.has_ready(2, 2))
        wait_for("the new one serves", lambda: release.metric("engine-1", "vllm:request_queue_time_seconds_count") > 7)
        grown = uids(release.pods("engine", "worker"))
        release.apply("upgrade", {"scaler": {"flags": {"log-level": "debug"}}})
        assert (count(), uids(release.pods("engine", "worker"))) == (2, grown)
        load.clients = 2
        wait_for("one replica is left", lambda: release.has_ready(1, 1))
        load.await_round()

    assert not any("engine-2" in pods for pods in history), "a loading replica made the HPA overshoot"
    for pods in history:
        assert not ("engine-1" in pods and "deletionTimestamp" in pods.get("worker-1", {}).get("metadata", ()))
