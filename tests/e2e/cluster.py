"""The cluster that KUBECONFIG names, driven as a user would: with kubectl and helm."""

import contextlib
import json
import os
import re
import subprocess
import threading
import time
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts/octavo"
IMAGES = {"registry": os.environ.get("E2E_REGISTRY", "localhost"), "tag": os.environ.get("E2E_TAG", "")}
INGRESS, INGRESS_CLASS = os.environ.get("E2E_INGRESS", "http://127.0.0.1"), os.environ.get("E2E_INGRESS_CLASS", "")
MODELS, CACHE = os.environ.get("E2E_MODELS"), os.environ.get("E2E_CACHE")
GATEWAY = os.environ.get("E2E_GATEWAY")  # NAMESPACE/NAME
RELEASED_CHART, RELEASED_TAG = os.environ.get("E2E_RELEASED"), os.environ.get("E2E_RELEASED_TAG", "released")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
API_KEY = "e2e-key"


def model_value(name):
    return {"name": name} | ({"persistentVolumeClaim": "models", "subPath": name.partition("/")[2]} if MODELS else {})


SMOL_VALUE = model_value(SMOL)


def run(*command, text=None, check=True, **options):
    done = subprocess.run(list(map(str, command)), input=text, capture_output=True, text=True, **options)
    assert not (check and done.returncode), f"{' '.join(map(str, command))}\n{done.stdout}{done.stderr}"
    return done


def wait_for(what, condition, seconds=600):
    started = time.monotonic()
    while not (result := condition()):
        assert time.monotonic() - started < seconds, f"waited {seconds} s for {what}"
        time.sleep(1)
    print(f"  {what}: {time.monotonic() - started:.0f} s")
    return result


def is_ready(pod):
    ready = any(c["type"] == "Ready" and c["status"] == "True" for c in pod["status"].get("conditions", ()))
    return ready and "deletionTimestamp" not in pod["metadata"]


def uids(pods):
    return {pod["metadata"]["uid"] for pod in pods.values()}


def merged(base, changes):
    return base | {
        key: merged(base[key], value) if isinstance(value, dict) and key in base else value
        for key, value in changes.items()
    }


class Namespace:
    def __init__(self, name):
        self.name = name

    def kubectl(self, *arguments, **options):
        return run("kubectl", "--namespace", self.name, *arguments, **options)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output", "json").stdout)

    def create(self, kind, name, spec):
        body = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name, "labels": {"e2e": self.name}}}
        self.kubectl("create", "--filename", "-", text=json.dumps(body | {"spec": spec}))

    def enforce(self, level):
        self.kubectl("label", "--overwrite", "namespace", self.name, f"pod-security.kubernetes.io/enforce={level}")

    def claim(self, name, folder):
        """A claim on a folder of the nodes. Unlike a host path, it is allowed at the restricted level."""
        volume, common = f"{self.name}-{name}", {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
        self.create("PersistentVolume", volume, common | {"capacity": {"storage": "1Gi"}, "hostPath": {"path": folder}})
        request = {"volumeName": volume, "resources": {"requests": {"storage": "1Gi"}}}
        self.create("PersistentVolumeClaim", name, common | request)


class Release:
    def __init__(self, namespace, name, values_file, values):
        self.namespace, self.name, self.host = namespace, name, f"{name}.{namespace.name}.test"
        self.chart = CHART
        self._values_file = ROOT / "k8s/values" / values_file
        self.values = merged({"image": IMAGES}, values)

    def helm(self, command, *arguments, **options):
        return run("helm", command, self.name, *arguments, "--namespace", self.namespace.name, **options)

    def apply(self, command, changes=None, wait=True):
        """`command` is install or upgrade. The changes add to the earlier ones."""
        self.values = merged(self.values, changes or {})
        started, waiting = time.monotonic(), ["--wait", "--timeout", "15m"] if wait else []
        values = ["--values", self._values_file, "--values", "-"]
        output = self.helm(command, self.chart, *values, *waiting, text=json.dumps(self.values)).stdout
        print(f"  helm {command}{' --wait' * wait}: {time.monotonic() - started:.0f} s")
        return output

    @contextlib.contextmanager
    def installed(self, wait=True):
        try:
            self.notes = self.apply("install", wait=wait)
            yield self
        finally:
            self.helm("uninstall", "--ignore-not-found")
            wait_for("no pod is left after helm uninstall", lambda: not self.pods(), 120)

    def pods(self, *services):
        """By their names less the release's, such as worker-0."""
        selector = f"app.kubernetes.io/instance={self.name}"
        selector += f",app.kubernetes.io/component in ({','.join(services)})" if services else ""
        items = self.namespace.get("pods", "--selector", selector)["items"]
        return {pod["metadata"]["name"].removeprefix(f"{self.name}-"): pod for pod in items}

    def has_ready(self, engines, workers):
        pods = self.pods("engine", "worker")
        wanted = {f"engine-{i}" for i in range(engines)} | {f"worker-{i}" for i in range(workers)}
        return set(pods) == wanted and all(map(is_ready, pods.values()))

    def holds(self):
        """What a handover has left on the gateways' and the engines' rollouts."""
        gateways = self.namespace.get("deployment", f"{self.name}-api")["spec"]
        strategy = self.namespace.get("statefulset", f"{self.name}-engine")["spec"]["updateStrategy"]
        fields = gateways | strategy.get("rollingUpdate", {})
        return [name for name in ("paused", "minReadySeconds", "partition") if fields.get(name)]

    def delete(self, pod):
        self.namespace.kubectl("delete", "pod", f"{self.name}-{pod}")

    def log(self, pod, *options):
        return self.namespace.kubectl("logs", f"{self.name}-{pod}", *options).stdout

    def engine_ports(self):
        """Those at which the gateways have met engines."""
        logs = "".join(self.log(gateway) for gateway in self.pods("api"))
        return set(re.findall(r"using the engine at \S+:(\d+)", logs))

    def metric(self, pod, name):
        """The sum of a pod's series of that name."""
        port = 8000 if pod.startswith("api") else 9090
        path = f"/api/v1/namespaces/{self.namespace.name}/pods/{self.name}-{pod}:{port}/proxy/metrics"
        families = text_string_to_metric_families(self.namespace.kubectl("get", "--raw", path).stdout)
        return sum(sample.value for family in families for sample in family.samples if sample.name == name)

    @contextlib.contextmanager
    def history(self, *services):
        """Collects their pods about once a second."""
        seen, done = [], threading.Event()

        def sample():
            while not done.wait(0.7):
                seen.append(self.pods(*services))

        thread = threading.Thread(target=sample)
        thread.start()
        try:
            yield seen
            assert seen and thread.is_alive()
        finally:
            done.set()
            thread.join()
