"""The holds with which the chart begins an upgrade across a change of protocol."""

import json
import shutil
import subprocess

import pytest
import yaml

from octavo_proto import PROTOCOL_VERSION
from tests.chart.rendering import CHART, render, tool, workload

HPA = {"autoscaling": {"enabled": True, "maxReplicas": 8}}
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
def kept_old(tmp_path_factory):
    """Evaluates `octavo.handover` in a copy of the chart, in which a value is the stand-in for `lookup`."""
    chart = tmp_path_factory.mktemp("handover") / "octavo"
    shutil.copytree(CHART, chart, ignore=shutil.ignore_patterns("*.schema.json", "NOTES.txt", "tests"))
    for path in chart.glob("templates/*.yaml"):
        path.unlink()
    source = chart / "templates/_handover.tpl"
    source.write_text(source.read_text().replace("$live := lookup ", "$live := .Values.live }}{{ $_ := list "))
    (chart / "templates/answer.yaml").write_text('kept: {{ include "octavo.handover" . }}')

    def evaluate(live, values):
        command = [tool("helm"), "template", chart, "--kube-version", "1.31.0", "-f", "-"]
        done = subprocess.run(command, input=json.dumps(values | {"live": live}), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return yaml.safe_load(done.stdout)["kept"]

    return evaluate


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
def test_how_many_replicas_stay_old(kept_old, live, values, kept):
    assert kept_old(live, values) == kept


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
