"""The chart, rendered by helm with no cluster."""

import functools
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts/octavo"
KEYS = {"apiKey": {"name": "llm"}}  # as `secrets`


def tool(name):
    if not (path := shutil.which(name)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not on PATH: .ci/tools installs it")
    return path


@functools.cache
def _template(values, release, arguments):
    command = [
        tool("helm"),
        "template",
        release,
        CHART,
        "-n",
        "space",
        "--kube-version",
        "1.31.0",
        *arguments,
        "-f",
        "-",
    ]
    return subprocess.run(command, input=values, capture_output=True, text=True, timeout=60)


def template(*arguments, release="octavo", **values):
    """A model is named for those who give no other arguments."""
    values = values if arguments else {"model": {"name": "org/model"}} | values
    return _template(json.dumps(values), release, arguments)


def render(*arguments, **values):
    """The objects, by `Kind/name`. Tests share them, and must not change them."""
    done = template(*arguments, **values)
    assert done.returncode == 0, done.stderr
    return _objects(done.stdout)


@functools.cache
def _objects(manifests):
    objects = filter(None, yaml.load_all(manifests, yaml.CSafeLoader))
    return {f"{item['kind']}/{item['metadata']['name']}": item for item in objects}


def workload(objects, service):
    return objects[f"{'Deployment' if service in ('api', 'scaler') else 'StatefulSet'}/octavo-{service}"]


def pod(objects, service):
    return workload(objects, service)["spec"]["template"]["spec"]


def container(objects, service):
    return pod(objects, service)["containers"][0]


def command_line(objects, service, index=0):
    """The words that `octavo SERVICE` gets in the pod of that index, after the kubelet and any shell."""
    spec = container(objects, service)
    words = [word.replace("$$", "$") for word in (*spec.get("command", ()), *spec["args"])]
    if "command" not in spec:
        return words
    words[2], replaced = re.subn(f"exec octavo {service}", r"printf '%s\\n'", words[2])
    assert replaced == 1
    environment = {"POD_INDEX": str(index), "POD_IP": "192.0.2.7", "PATH": os.defpath}
    return subprocess.run(words, env=environment, capture_output=True, text=True, check=True).stdout.splitlines()
