"""The real command, against a stand-in API server."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import requests

from octavo_scaler.plan import pods_to_forget, stranded_pods
from octavo_scaler.service import with_flags
from octavo_scaler.settings import ScalerSettings
from octavo_scaler.snapshot import read_release
from tests.scaler import letters
from tests.support.servers import Server
from tests.support.services import Service, free_port, wait_until


def stateful_set(service, replicas, revision="old", size="2"):
    labels, annotations = {"app.kubernetes.io/component": service}, {"octavo/nodes-per-replica": size}
    return {
        "metadata": {"name": service, "uid": service, "generation": 1, "labels": labels, "annotations": annotations},
        "spec": {"replicas": replicas},
        "status": {"observedGeneration": 1, "updateRevision": revision},
    }


def pod(service, index):
    metadata = {
        "name": f"{service}-{index}",
        "uid": f"uid-{service}-{index}",
        "labels": {"controller-revision-hash": "old"},
        "ownerReferences": [{"uid": service}],
    }
    return {"metadata": metadata, "status": {"conditions": [{"type": "Ready", "status": "True"}]}}


def test_it_scales_upgrades_and_rides_out_an_outage(api):
    def status(path):
        try:
            return requests.get(f"http://{address}{path}", timeout=10)
        except requests.ConnectionError:
            return None

    def workers():
        return api.objects["statefulsets"]["worker"]["spec"]["replicas"]

    def deleted():
        return [body["preconditions"]["uid"] for method, _, _, body in api.requests if method == "DELETE"]

    address = f"127.0.0.1:{free_port()}"
    with Service("scaler", "--selector", "release=a", "--status-address", address) as scaler:
        wait_until(lambda: "--selector matches 0 StatefulSets" in scaler.log(), 120)
        assert (status("/livez").status_code, status("/readyz").status_code) == (200, 503)

        api.put("statefulsets", stateful_set("engine", 2))
        api.put("statefulsets", stateful_set("worker", 1))
        wait_until(lambda: workers() == 4 and status("/readyz"))

        for item in (pod("engine", 0), pod("engine", 1), *(pod("worker", i) for i in range(4)), pod("api", "x")):
            api.put("pods", item)
        api.put("statefulsets", stateful_set("worker", 4, revision="new"))
        wait_until(lambda: len(deleted()) == 2 and "octavo_worker_groups_outdated 1.0" in status("/metrics").text)

        api.fault = 503
        api.put("statefulsets", stateful_set("engine", 3))
        wait_until(lambda: status("/readyz").status_code == 503)
        api.end_watches()
        api.fault = None
        wait_until(lambda: workers() == 6)

        api.put("statefulsets", stateful_set("engine", 1))
        wait_until(lambda: workers() == 4)  # the second engine's pod is still there
        assert deleted()[:2] == ["uid-worker-2", "uid-worker-3"]
        api.remove("pods", "engine-1")
        wait_until(lambda: workers() == 2)

        api.remove("pods", "engine-0")
        api.put("statefulsets", stateful_set("engine", 0))
        wait_until(lambda: workers() == 0)  # with no --wake-replicas, zero stays
    assert scaler.process.returncode == 0
    assert "Traceback" not in scaler.log()


@pytest.mark.parametrize(
    ("sets", "message"),
    [
        ([stateful_set("engine", 1), stateful_set("engine", 1), stateful_set("worker", 1)], "matches 2"),
        ([stateful_set("engine", 1), stateful_set("worker", 1, size="0")], "octavo/nodes-per-replica .* '0'"),
    ],
)
def test_it_acts_only_on_whole_models(sets, message):
    release = read_release([*sets, stateful_set("b-engine", 1), stateful_set("b-worker", 1)], [], [])
    (problem,) = release.problems
    assert re.search(message, problem)
    assert [model.engines.name for model in release.models] == ["b-engine"]


def test_a_handover_waits_until_helm_has_reached_every_model():
    def has_all_holds(protocol):
        other[0]["spec"]["template"] = {"metadata": {"labels": {"octavo/protocol": protocol}}}
        return read_release([*held, *other], [stateful_set("api", 1)], []).handover.has_all_holds

    held, other = ([stateful_set(prefix + service, 1) for service in ("engine", "worker")] for prefix in ("", "b-"))
    held[0]["metadata"]["annotations"]["octavo/handover"] = "7"
    assert (has_all_holds("6"), has_all_holds("7")) == (False, True)


def test_each_model_of_a_real_gateway_sleeps_and_wakes_by_itself(api, tiny_llama, tmp_path):
    def engines():
        return [api.objects["statefulsets"][f"{name}-engine"]["spec"]["replicas"] for name in quiet_seconds]

    port = free_port()
    gateway = pod("api", "x")
    gateway["metadata"]["labels"]["app.kubernetes.io/component"] = "api"
    gateway["status"]["podIP"] = "127.0.0.1"
    api.put("pods", gateway)
    quiet_seconds = {"a": "1", "b": "1", "patient": "9999", "unknown": "1"}
    for name, seconds in quiet_seconds.items():
        item = stateful_set(f"{name}-engine", 3)
        annotations = {"model-name": f'org/"{name}"', "scale-to-zero-after": seconds, "wake-replicas": "3"}
        item["metadata"]["annotations"] = {f"octavo/{key}": value for key, value in annotations.items()}
        api.put("pods", pod(f"{name}-engine", 0))
        api.put("statefulsets", item)
        api.put("statefulsets", stateful_set(f"{name}-worker", 2))
    api.put("statefulsets", stateful_set("half-removed-worker", 1))
    models = [{"model": str(tiny_llama), "served-model-name": f'org/"{name}"'} for name in ("a", "b", "patient")]
    (tmp_path / "models.json").write_text(json.dumps({"models": models}))
    sleeping = [
        "--models-file",
        tmp_path / "models.json",
        "--engine-service",
        "engines",
        "--link-secret",
        "open sesame",
    ]
    sleeping += ["--scale-to-zero", "--status-address", f"127.0.0.1:{port}"]
    with Service("scaler", "--selector", "a=b", "--gateway-status-port", port), Server("api", *sleeping) as server:
        wait_until(lambda: engines() == [0, 0, 3, 3])
        assert (server.status("/health"), server.status("/v1/models"), server.metric("octavo_asleep")) == (200, 200, 3)
        with ThreadPoolExecutor() as pool:
            body = {"model": 'org/"b"', "prompt": "a"}
            pool.submit(requests.post, f"{server.url}/v1/completions", json=body, timeout=60)
            wait_until(lambda: engines()[1] == 3)
            server.process.kill()
        assert engines() == [0, 3, 3, 3]


def test_the_flags_override_a_models_annotations():
    def seen(**flags):
        model = with_flags(replace(letters.model("R", "R"), **own), ScalerSettings(selector="a=b", **flags))
        return model.quiet_seconds, model.wake_replicas

    own = {}
    assert [seen(), seen(scale_to_zero_after=5), seen(wake_replicas=2)] == [(None, 0), (5, 1), (None, 2)]
    own = {"quiet_seconds": 60, "wake_replicas": 3}
    assert [seen(), seen(scale_to_zero_after=5), seen(wake_replicas=2)] == [(60, 3), (5, 3), (60, 2)]


def test_it_wakes_replicas_that_may_no_longer_sleep_and_lifts_a_handovers_holds(api):
    def gateway(name, **labels):
        item = pod("api", name)
        item["metadata"]["labels"] = {"app.kubernetes.io/component": "api"} | labels
        item["status"]["phase"] = "Running"
        return item

    def spec(kind, name):
        return api.objects[kind][name]["spec"]

    def readiness():
        return requests.get(f"http://{address}/readyz", timeout=10).status_code

    address = f"127.0.0.1:{free_port()}"
    api.put("statefulsets", stateful_set("engine", 0))
    api.put("statefulsets", stateful_set("worker", 0))
    with Service("scaler", "--selector", "a=b", "--wake-replicas", 1, "--status-address", address):
        wait_until(lambda: [item["spec"]["replicas"] for item in api.objects["statefulsets"].values()] == [1, 2], 120)

        for item in (gateway("old"), pod("engine", 1), pod("engine", 2), *(pod("worker", i) for i in range(2, 6))):
            api.put("pods", item)
        holds = {"paused": True, "minReadySeconds": 10**9}
        api.put("deployments", {"metadata": stateful_set("api", 1)["metadata"], "spec": holds})
        engines = stateful_set("engine", 3)
        engines["metadata"]["annotations"]["octavo/handover"] = "7"
        engines["spec"]["updateStrategy"] = {"rollingUpdate": {"partition": 2}}
        api.put("statefulsets", engines)
        wait_until(lambda: spec("deployments", "api") == {"minReadySeconds": 10**9})

        api.put("pods", gateway("new", **{"octavo/protocol": "7"}))
        wait_until(lambda: spec("deployments", "api") == {})
        assert spec("statefulsets", "engine")["updateStrategy"] == {"rollingUpdate": {"partition": 1}}
        assert readiness() == 503

        evicted = gateway("old")
        evicted["status"]["phase"] = "Failed"
        api.put("pods", evicted)
        wait_until(lambda: readiness() == 200)
        assert spec("statefulsets", "engine")["updateStrategy"] == {}


def test_only_a_dead_nodes_pod_that_writes_to_no_claim_is_forgotten():
    def worker(index, deleted="2020-01-01T00:00:00Z", containers_ready="True", volumes=()):
        item = pod("worker", index) | {"spec": {"volumes": list(volumes)}}
        item["metadata"]["deletionTimestamp"] = deleted
        statuses = {"Ready": "False", "ContainersReady": containers_ready}
        item["status"]["conditions"] = [{"type": name, "status": status} for name, status in statuses.items()]
        return item

    pods = [
        worker(0, volumes=[{"persistentVolumeClaim": {"claimName": "models", "readOnly": True}}]),
        worker(1, volumes=[{"persistentVolumeClaim": {"claimName": "cache"}}]),
        worker(2, deleted="2999-01-01T00:00:00Z"),
        worker(3, containers_ready="False"),  # its kubelet said so itself
    ]
    (model,) = read_release([stateful_set("engine", 2), stateful_set("worker", 4)], [], pods).models
    assert [each.name for each in stranded_pods(model)] == ["worker-0", "worker-1"]
    assert [each.name for each in pods_to_forget(model)] == ["worker-0"]
