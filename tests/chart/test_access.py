import pytest

from tests.chart.rendering import container, render, template

SERVICES = ("api", "engine", "worker", "scaler")


def holders(objects, variable):
    return {service for service in SERVICES if variable in {v["name"] for v in container(objects, service)["env"]}}


def test_tenants_reach_the_gateways_and_the_test_pod_alone():
    objects = render(secrets={"tenants": {"name": "llm"}})
    assert holders(objects, "OCTAVO_TENANTS") == {"api"}
    (given,) = objects["Pod/octavo-test"]["spec"]["containers"][0]["env"]
    assert given == {"name": "TENANTS", "valueFrom": {"secretKeyRef": {"name": "llm", "key": "tenants"}}}


def test_values_from_before_there_were_tenants_still_render():
    assert not holders(render(secrets={"tenants": None}), "OCTAVO_TENANTS")


@pytest.mark.parametrize(("flags", "expected"), [({}, set()), ({"tokenizer": "org/gated"}, {"api"})])
def test_the_hub_token_reaches_only_pods_that_download(flags, expected):
    values = {"model": {"name": "m", "hostPath": "/m"}, "secrets": {"hubToken": {"name": "llm"}}}
    assert holders(render(api={"flags": flags}, **values), "HF_TOKEN") == expected


@pytest.mark.parametrize(
    ("flag", "value"), [("tenants", "tenants"), ("tenants.a.api_key", "tenants"), ("hf_token", "hubToken")]
)
def test_a_secret_cannot_be_put_on_a_command_line(flag, value):
    done = template(api={"flags": {flag: "hush"}})
    assert f"use the value secrets.{value}" in done.stderr


def test_the_ingress_routes_the_root_path():
    ingress = render(ingress={"enabled": True}, api={"flags": {"root_path": "llm/"}})["Ingress/octavo-api"]
    paths = [route["path"] for route in ingress["spec"]["rules"][0]["http"]["paths"]]
    assert "/llm/v1" in paths
    assert all(path.startswith("/llm/") for path in paths)
