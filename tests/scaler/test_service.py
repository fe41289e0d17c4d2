"""The real command, against a stand-in API server."""

import pytest
import requests

from octavo_scaler.snapshot import ReleaseError, read_release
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
    assert scaler.process.returncode == 0
    assert "Traceback" not in scaler.log()


@pytest.mark.parametrize(
    ("sets", "message"),
    [
        ([stateful_set("engine", 1), stateful_set("engine", 1), stateful_set("worker", 1)], "matches 2"),
        ([stateful_set("engine", 1), stateful_set("worker", 1, size="0")], "octavo/nodes-per-replica .* '0'"),
    ],
)
def test_it_acts_only_on_one_whole_release(sets, message):
    with pytest.raises(ReleaseError, match=message):
        read_release(sets, [])
