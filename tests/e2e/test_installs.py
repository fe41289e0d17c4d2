"""Installs that never come to serve: GPU pods, the plain manifests, what the chart looks up, and a mistake."""

import json
import os

import pytest

from tests.e2e.cluster import CHART, ROOT, Release, run, wait_for

GPU = "nvidia.com/gpu"
NO_REPLICAS = {"replicas": 0, "api": {"replicas": 0}}


def scheduling(pod):
    return next((c for c in pod["status"].get("conditions", ()) if c["type"] == "PodScheduled"), None)


@pytest.mark.parametrize(
    ("file", "changes", "pods", "gpus"),
    [
        ("gpu-1.yaml", {}, 1, 1),
        ("gpu-8.yaml", {}, 1, 8),
        ("two-nodes.yaml", {}, 2, 8),
        ("two-nodes.yaml", {"tensorParallelSize": 8}, 2, 4),
    ],
)
def test_gpu_pods_are_scheduled(namespace, file, changes, pods, gpus):
    manifests = run("helm", "template", "gpu", CHART, "-n", namespace.name, "-f", ROOT / "k8s/values" / file).stdout
    # A Pod Security violation in a template is only a warning.
    namespace.kubectl("label", "--overwrite", "namespace", namespace.name, "pod-security.kubernetes.io/warn=restricted")
    namespace.kubectl("apply", "--dry-run=server", "--warnings-as-errors", "--filename", "-", text=manifests)

    nodes = namespace.get("nodes")["items"]
    room = sum(int(node["status"]["allocatable"].get(GPU, 0)) // gpus for node in nodes)
    if not room:
        pytest.skip(f"the manifests were accepted, but no node has {gpus} GPUs")
    # Only the GPUs are to decide where a pod fits, and no worker is to start.
    small = {"resources": {"requests": {"cpu": "10m", "memory": "64Mi"}}}
    worker = small | {"cache": {"size": ""}, "image": "localhost/never-built"}
    values = changes | {"worker": worker, "engine": small, "api": {"replicas": 0}}
    with Release(namespace, "octavo-gpu", file, values).installed(wait=False) as release:

        def judged():
            workers = list(release.pods("worker").values())
            return len(workers) == pods and all(map(scheduling, workers)) and workers

        workers = wait_for("the scheduler has judged each worker", judged, 120)
        assert [pod["spec"]["containers"][0]["resources"]["limits"][GPU] for pod in workers] == [str(gpus)] * pods
        waiting = [scheduling(pod)["message"] for pod in workers if scheduling(pod)["status"] != "True"]
        print(f"  {pods - len(waiting)} of {pods} pods with {gpus} GPUs are scheduled; the nodes have room for {room}")
        assert len(waiting) == max(pods - room, 0)
        assert all(f"Insufficient {GPU}" in message for message in waiting)


def test_the_plain_manifests_are_accepted(namespace, tmp_path):
    overlay = {"namespace": namespace.name, "resources": [os.path.relpath(ROOT / "k8s", tmp_path)]}
    (tmp_path / "kustomization.yaml").write_text(json.dumps(overlay))
    applied = namespace.kubectl("apply", "--dry-run=server", "--warnings-as-errors", "--kustomize", tmp_path).stdout
    assert "statefulset.apps/octavo-worker" in applied


def test_no_route_leads_to_another_release_that_has_no_key(namespace):
    route = {"enabled": True, "parentRefs": [{"name": "web"}], "otherReleases": [{"release": "octavo-b", "weight": 1}]}
    ours = json.dumps({"model": {"name": "m"}, "secrets": {"apiKey": {"name": "keys"}}, "httpRoute": route})
    with Release(namespace, "octavo-b", "cpu.yaml", NO_REPLICAS).installed(wait=False):
        command = "helm", "template", "octavo-a", CHART, "-n", namespace.name, "--dry-run=server", "--values", "-"
        assert "would publish the release octavo-b with no key" in run(*command, text=ours, check=False).stderr


def test_going_back_from_keda_leaves_an_hpa(namespace):
    def autoscalers():
        return [item["metadata"] for item in namespace.get("hpa")["items"] if "octavo-back" in item["metadata"]["name"]]

    values = NO_REPLICAS | {"image": {"tag": "never-built"}}
    with Release(namespace, "octavo-back", "cpu.yaml", values).installed(wait=False) as release:
        # A stand-in for KEDA, which copies Helm's marks from a ScaledObject to its HPA. A ConfigMap plays the owner.
        namespace.kubectl("create", "configmap", "scaled-object")
        owner = {"apiVersion": "v1", "kind": "ConfigMap", "name": "scaled-object"}
        owner["uid"] = namespace.get("configmap", "scaled-object")["metadata"]["uid"]
        engines = namespace.get("statefulset", "octavo-back-engine")["metadata"]
        target = {"apiVersion": "apps/v1", "kind": "StatefulSet", "name": engines["name"]}
        for name in (engines["name"], f"keda-hpa-{engines['name']}"):
            metadata = {key: engines[key] for key in ("labels", "annotations")} | {"ownerReferences": [owner]}
            hpa = {"apiVersion": "autoscaling/v2", "kind": "HorizontalPodAutoscaler"}
            hpa |= {"metadata": metadata | {"name": name}, "spec": {"scaleTargetRef": target, "maxReplicas": 4}}
            namespace.kubectl("create", "--filename", "-", text=json.dumps(hpa))

        release.apply("upgrade", {"autoscaling": {"enabled": True}}, wait=False)
        namespace.kubectl("delete", "configmap", "scaled-object")
        wait_for("KEDA's are collected", lambda: not any("ownerReferences" in each for each in autoscalers()), 120)
        assert len(autoscalers()) == 1


def test_a_wrong_model_name_is_one_line_in_the_log_and_the_termination_message(cpu_release):
    def ended():
        pods = release.pods("api", "worker")
        states = {
            name: status["lastState"].get("terminated") or status["state"].get("terminated")
            for name, pod in pods.items()
            for status in pod["status"].get("containerStatuses", ())
        }
        return len(states) == 2 and all(states.values()) and states

    with cpu_release("octavo-typo", {"model": {"name": "HuggingFaceTB/SmolLM2-135M-Instrcut"}}).installed(
        wait=False
    ) as release:
        for name, state in wait_for("the gateway and the worker have given up", ended, 300).items():
            print(f"  {name}: {state['message']}")
            assert state["exitCode"] == 1
            assert state["message"].startswith("cannot load model 'HuggingFaceTB/SmolLM2-135M-Instrcut'")
            assert "\n" not in state["message"]
            log = wait_for("its log is whole", lambda name=name: "error" in (text := release.log(name)) and text, 120)
            assert log.splitlines() == [f"octavo: error: {state['message']}"]
