"""The chart, rendered by helm with no cluster."""

import functools
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from octavo import _flags
from octavo._cli import COMMANDS
from octavo._gateway import read_catalog
from octavo_api.catalog import WrongEntry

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
    return parsed(done.stdout)


@functools.cache
def parsed(manifests):
    objects = filter(None, yaml.load_all(manifests, yaml.CSafeLoader))
    return {f"{item['kind']}/{item['metadata']['name']}": item for item in objects}


def workload(objects, service):
    """A listed model's services have its id before them, as in `embed-engine`."""
    return objects[f"{'Deployment' if service in ('api', 'scaler') else 'StatefulSet'}/octavo-{service}"]


def pod(objects, service):
    return workload(objects, service)["spec"]["template"]["spec"]


def container(objects, service):
    return pod(objects, service)["containers"][0]


def volumes(objects, service):
    """By where they are mounted."""
    named = {volume["name"]: volume for volume in pod(objects, service)["volumes"]}
    return {mount["mountPath"]: named.get(mount["name"]) for mount in container(objects, service)["volumeMounts"]}


def models_file(objects):
    """What the gateways find at their --models-file."""
    name, key = settings(objects, "api").models_file.removeprefix("configmap:").split("/")
    return json.loads(objects[f"ConfigMap/{name}"]["data"][key])


def settings(objects, service, index=0):
    """What the real command makes of its pod's command line."""
    command = service.rpartition("-")[2]
    return _flags.from_arguments(COMMANDS[command].settings, command, "", command_line(objects, service, index))


def model_settings(objects):
    """What the real gateway makes of its command line and its file, for each model."""
    file = SimpleNamespace(read=json.dumps(models_file(objects)).encode)  # a stand-in for the API server
    gateway = settings(objects, "api").model_copy(update={"link_secret": "a stand-in for the Secret"})
    models = read_catalog(gateway, file).models
    assert not [each.mistake for each in models if isinstance(each, WrongEntry)]
    return models


def command_line(objects, service, index=0):
    """The words that `octavo SERVICE` gets in the pod of that index, after the kubelet and any shell."""
    spec = container(objects, service)
    words = [word.replace("$$", "$") for word in (*spec.get("command", ()), *spec["args"])]
    if "command" not in spec:
        return words
    words[2], replaced = re.subn("exec octavo (engine|worker)", r"printf '%s\\n'", words[2])
    assert replaced == 1
    environment = {"POD_INDEX": str(index), "POD_IP": "192.0.2.7", "PATH": os.defpath}
    return subprocess.run(words, env=environment, capture_output=True, text=True, check=True).stdout.splitlines()
