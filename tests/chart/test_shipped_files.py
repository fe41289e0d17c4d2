"""What lies beside the chart and must agree with it or with the source: manifests, images and monitoring."""

import importlib.metadata
import re
import subprocess
import sys
import tomllib

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from octavo_runtime import __version__
from tests.chart.rendering import CHART, ROOT, tool
from tests.support.prometheus import MONITORING, alert_queries, dashboard_queries, keda_queries


def promtool(*arguments):
    done = subprocess.run([tool("promtool"), *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def requirement_names(lines):
    return {canonicalize_name(Requirement(line).name) for line in lines if not line.startswith("#")}


def test_the_plain_manifests_are_current_and_hold_no_secret():
    tool("helm")
    fresh = subprocess.run(
        [ROOT / "k8s/render.sh", "--values", ROOT / "k8s/values/cpu.yaml"], capture_output=True, text=True, check=True
    ).stdout
    committed = (ROOT / "k8s/octavo.yaml").read_text()
    assert committed == fresh, "run make manifests"
    assert not {"Secret", "Pod"} & {item["kind"] for item in yaml.load_all(committed, yaml.CSafeLoader)}
    renamed = yaml.safe_load((ROOT / "k8s/kustomization.yaml").read_text())["images"]
    assert {image["name"] for image in renamed} == set(re.findall(r'image: "(.*):', committed))


def test_the_chart_names_this_versions_images():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__


def test_the_images_between_them_install_every_dependency_at_a_pinned_version():
    needed = requirement_names(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    pinned = requirement_names((ROOT / "constraints.txt").read_text().splitlines())
    listed = {
        path.parent.name: requirement_names(path.read_text().splitlines())
        for path in ROOT.glob("services/*/requirements.txt")
    }
    assert set(listed) == {"api", "engine", "scaler", "worker"}
    # The worker's Dockerfile chooses torch's build, and only `octavo bench` draws.
    assert needed - {"torch", "matplotlib"} <= set().union(*listed.values()) <= pinned - {"torch"}


def installed_with(requirements):
    names, pending = set(), [Requirement(line) for line in requirements if not line.startswith("#")]
    while pending:
        wanted = pending.pop()
        if (name := canonicalize_name(wanted.name)) not in names or wanted.extras:
            names.add(name)
            for each in map(Requirement, importlib.metadata.requires(name) or ()):
                if not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in {"", *wanted.extras}):
                    pending.append(each)
    return names


@pytest.mark.parametrize("service", ["api", "engine", "scaler", "worker"])
@pytest.mark.exhaustive
def test_an_images_own_requirements_suffice_for_the_imports_that_its_build_tries(service):
    folder = ROOT / "services" / service
    requirements = (folder / "requirements.txt").read_text().splitlines() + ["torch"] * (service == "worker")
    installed = installed_with(requirements) | {"octavo"}
    owners = importlib.metadata.packages_distributions()
    absent = {module for module, names in owners.items() if installed.isdisjoint(map(canonicalize_name, names))}
    (imports,) = re.findall(r'python -c "(import octavo.*?)"', (folder / "Dockerfile").read_text().replace("\\\n", ""))
    hiding = f"import sys; sys.modules.update(dict.fromkeys({absent} - sys.stdlib_module_names))"
    subprocess.run([sys.executable, "-c", f"{hiding}; {imports}"], check=True)


def queries():
    yield from dashboard_queries()
    yield from alert_queries()
    adapter = yaml.safe_load((MONITORING / "prometheus-adapter.yaml").read_text())["rules"]["custom"][0]
    filling = {"GroupBy": "pod", "Series": adapter["seriesQuery"].partition("{")[0], "LabelMatchers": 'namespace="a"'}
    yield re.sub(r"<<\.(\w+)>>", lambda slot: filling[slot[1]], adapter["metricsQuery"])
    yield from keda_queries()
    yield from keda_queries(scaleToZero={"enabled": True})


def test_every_query_parses(tmp_path):
    rules = [{"record": f"query{number}", "expr": query} for number, query in enumerate(queries())]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": [{"name": "all", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "rules.yaml", MONITORING / "alerts.yaml")


def test_every_query_reads_metrics_that_a_service_declares():
    source = "".join(path.read_text() for path in ROOT.glob("services/*/*/**/*.py"))
    names = set(re.findall(r"(?:vllm:|octavo_)\w+", " ".join(queries())))
    assert len(names) > 10
    assert not {name for name in names if f'"{re.sub("_total$|_bucket$", "", name)}"' not in source}


def test_alerts_fire_when_they_should():
    promtool("test", "rules", ROOT / "tests/chart/alerts_test.yaml")


def test_pip_may_take_no_transformers_that_is_older_than_the_tested_one():
    """Older releases tokenize some models wrongly, with no error."""
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (required,) = (each for each in map(Requirement, dependencies) if each.name == "transformers")
    major, minor = re.search(r"(?m)^transformers==(\d+)\.(\d+)", (ROOT / "constraints.txt").read_text()).groups()
    assert f"{major}.{minor}" in required.specifier
    assert f"{major}.{int(minor) - 1}" not in required.specifier
