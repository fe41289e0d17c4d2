"""The holds with which the chart begins an upgrade across a change of protocol."""

import json
import re
import shutil
import subprocess

import pytest

from octavo_proto import PROTOCOL_VERSION
from tests.chart.rendering import CHART, parsed, render, tool, workload

HPA = {"autoscaling": {"enabled": True, "maxReplicas": 8}}
STAND_IN = r"(get .Values.live \1 | default dict)"
PLAIN = {"tls": {"link": {"mode": "disabled"}}}


def running(replicas, protocol=PROTOCOL_VERSION - 1, ports=("grpc", "grpc-tls"), partition=None):
    """The engines' StatefulSet before the upgrade. With a partition, a handover is under way."""
    labels = {"octavo/protocol": str(protocol)} if protocol else {"app": "with no protocol, as in 0.2.0"}
    pod = {"metadata": {"labels": labels}, "spec": {"containers": [{"ports": [{"name": name} for name in ports]}]}}
    item = {"metadata": {}, "spec": {"replicas": replicas, "template": pod}}
    if partition is not None:
        item["metadata"]["annotations"] = {"octavo/handover": str(protocol)}
        item["spec"]["updateStrategy"] = {"rollingUpdate": {"partition": partition}}
    return item


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    """Renders a copy of the chart, in which a value with objects by name is the stand-in for `lookup`."""
    chart = tmp_path_factory.mktemp("handover") / "octavo"
    shutil.copytree(CHART, chart, ignore=shutil.ignore_patterns("*.schema.json"))
    for path in (chart / "templates/_handover.tpl", chart / "templates/models-file.yaml"):
        text, count = re.subn(
            r'lookup "[\w/]+" "\w+" .Release.Namespace (\(include .*?\)\))', STAND_IN, path.read_text()
        )
        assert count == 1
        path.write_text(text)

    def evaluate(live, values):
        command = [tool("helm"), "template", "octavo", chart, "--kube-version", "1.31.0", "-f", "-"]
        values = {"model": {"name": "m"}, "live": live} | values
        done = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return parsed(done.stdout)

    return evaluate


def kept_old(objects, service="engine"):
    return workload(objects, service)["spec"].get("updateStrategy", {}).get("rollingUpdate", {}).get("partition")


@pytest.mark.parametrize(
    ("live", "values", "kept"),
    [
        ({}, {"replicas": 4}, None),
        (running(4, PROTOCOL_VERSION), {"replicas": 4}, None),
        (running(4), {"replicas": 4}, 2),
        (running(3, protocol=None), {"replicas": 3}, 2),
        (running(1), {"replicas": 1}, 1),
        (running(1), {"replicas": 4}, 1),  # a pod below the partition would start old, beside new workers
        (running(4), {"replicas": 2}, 1),
        (running(5), HPA, 3),
        (running(0), {"scaleToZero": {"enabled": True}}, None),
        (running(2, PROTOCOL_VERSION, ports=["grpc"]), {"replicas": 2}, 1),
        (running(2, PROTOCOL_VERSION, ports=["grpc"]), {"replicas": 2} | PLAIN, None),
        (running(3, PROTOCOL_VERSION, partition=1), {"replicas": 3}, 1),
        ({}, {"forceHandover": True} | HPA, 4),  # the scaler lowers it to half of those that run
    ],
)
def test_how_many_replicas_stay_old(upgraded, live, values, kept):
    assert kept_old(upgraded({"octavo-engine": live}, values)) == kept


def test_one_models_handover_holds_the_gateways_and_keeps_the_old_ones_file(upgraded):
    old_file = {f"protocol-{PROTOCOL_VERSION - 1}.json": "as it was"}
    values = {"replicas": 4, "models": [{"model": {"name": name}} for name in ("old", "added")]}
    live = {"octavo-engine": running(0), "octavo-old-engine": running(4), "octavo-models": {"data": old_file}}
    objects = upgraded(live, values | {"scaleToZero": {"enabled": True}})
    assert [kept_old(objects, service) for service in ("engine", "old-engine", "added-engine")] == [None, 2, None]
    assert workload(objects, "api")["spec"]["paused"]
    files = objects["ConfigMap/octavo-models"]["data"]
    assert old_file.items() < files.items()

    afterwards = upgraded({"octavo-models": {"data": files}}, values)
    assert list(afterwards["ConfigMap/octavo-models"]["data"]) == [f"protocol-{PROTOCOL_VERSION}.json"]


def test_the_pods_are_labelled_with_the_protocol_that_the_source_speaks():
    for service in ("api", "engine"):
        labels = workload(render(), service)["spec"]["template"]["metadata"]["labels"]
        assert labels["octavo/protocol"] == str(PROTOCOL_VERSION), "change Chart.yaml, and run make manifests"


def test_a_handover_holds_both_rollouts_and_changes_no_pod():
    usual, held = render(replicas=3), render(replicas=3, forceHandover=True)
    gateways, engines = workload(held, "api")["spec"], workload(held, "engine")
    assert gateways["paused"]
    assert 86400 < gateways["minReadySeconds"] < gateways["progressDeadlineSeconds"]
    assert engines["spec"]["updateStrategy"] == {"rollingUpdate": {"partition": 2}}
    assert engines["metadata"]["annotations"]["octavo/handover"] == str(PROTOCOL_VERSION)
    for service in ("api", "engine", "worker", "scaler"):  # or the next upgrade would restart them all
        assert workload(held, service)["spec"]["template"] == workload(usual, service)["spec"]["template"]
        assert not {"paused", "progressDeadlineSeconds"} & workload(usual, service)["spec"].keys()


def test_only_a_handover_lets_the_scaler_patch_workloads():
    def patchable(objects):
        rules = [rule for rule in objects["Role/octavo-scaler"]["rules"] if "patch" in rule["verbs"]]
        return {name for rule in rules if rule["resources"] != ["statefulsets/scale"] for name in rule["resourceNames"]}

    assert patchable(render(replicas=3)) == set()
    assert patchable(render(replicas=3, forceHandover=True)) == {"octavo-api", "octavo-engine"}
