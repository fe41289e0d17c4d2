from unittest.mock import MagicMock

import pytest
from fastapi.routing import iter_route_contexts

from octavo_api.app import create_app
from octavo_api.settings import ApiSettings
from tests.chart.rendering import KEYS, container, render, template

SERVICES = ("api", "engine", "worker", "scaler")
WAYS_OUT = {
    "ingress.enabled": {"ingress": {"enabled": True}},
    "httpRoute.enabled": {"httpRoute": {"enabled": True, "parentRefs": [{"name": "web"}]}},
    "service.type=NodePort": {"service": {"type": "NodePort"}},
    "service.type=LoadBalancer": {"service": {"type": "LoadBalancer"}},
}
CLIENT_CERTIFICATES = {"api": {"secretName": "web", "clientCASecretName": "clients"}}
PROBES = {"/livez", "/readyz", "/metrics"}
SCHEMA_PAGES = {"/openapi.json", "/docs", "/docs/oauth2-redirect", "/redoc"}


def holders(objects, variable):
    return {service for service in SERVICES if variable in {v["name"] for v in container(objects, service)["env"]}}


def test_tenants_reach_the_gateways_and_the_test_pod_alone():
    objects = render(secrets={"tenants": {"name": "llm"}})
    assert holders(objects, "OCTAVO_TENANTS") == {"api"}
    (given,) = objects["Pod/octavo-test"]["spec"]["containers"][0]["env"]
    assert given == {"name": "TENANTS", "valueFrom": {"secretKeyRef": {"name": "llm", "key": "tenants"}}}


def test_values_from_before_there_were_tenants_still_render():
    assert not holders(render(secrets={"tenants": None}), "OCTAVO_TENANTS")


def test_the_hub_token_reaches_no_worker_that_downloads_nothing():
    values = {"model": {"name": "m", "hostPath": "/m"}, "secrets": {"hubToken": {"name": "llm"}}}
    assert holders(render(**values), "HF_TOKEN") == {"api"}


@pytest.mark.parametrize(
    ("flag", "value"), [("tenants", "tenants"), ("tenants.a.api_key", "tenants"), ("hf_token", "hubToken")]
)
def test_a_secret_cannot_be_put_on_a_command_line(flag, value):
    done = template(api={"flags": {flag: "hush"}})
    assert f"use the value secrets.{value}" in done.stderr


def test_the_ingress_routes_the_root_path():
    objects = render(ingress={"enabled": True}, secrets=KEYS, api={"flags": {"root_path": "llm/"}})
    paths = [route["path"] for route in objects["Ingress/octavo-api"]["spec"]["rules"][0]["http"]["paths"]]
    assert "/llm/v1" in paths
    assert all(path.startswith("/llm/") for path in paths)


def test_both_routes_publish_all_the_gateways_paths_but_the_probes_and_the_schema():
    def published(prefixes, exact):
        assert exact <= served
        return exact | {path for path in served if any(f"{path}/".startswith(f"{each}/") for each in prefixes)}

    stand_in = MagicMock()  # no route is called
    app = create_app(stand_in, ApiSettings(model="m"), tenants=stand_in, metrics=stand_in)
    served = {route.path for route in iter_route_contexts(app.routes)}
    objects = render(secrets=KEYS, **WAYS_OUT["ingress.enabled"], **WAYS_OUT["httpRoute.enabled"])
    paths = objects["Ingress/octavo-api"]["spec"]["rules"][0]["http"]["paths"]
    matches = [match["path"] for rule in objects["HTTPRoute/octavo-api"]["spec"]["rules"] for match in rule["matches"]]
    for kinds in (
        {path["path"]: path["pathType"] for path in paths},
        {each["value"]: each["type"] for each in matches},
    ):
        exact = {path for path, kind in kinds.items() if kind == "Exact"}
        assert served - published(kinds.keys() - exact, exact) == PROBES | SCHEMA_PAGES


@pytest.mark.parametrize("way", WAYS_OUT)
def test_no_api_is_published_without_a_key(way):
    done = template(**WAYS_OUT[way])
    assert done.returncode != 0
    assert all(words in done.stderr for words in (way, "secrets.apiKey.name", "api.allowUnauthenticated=true"))


def from_secret(**options):
    return {"env": [{"name": "VLLM_API_KEY", "valueFrom": {"secretKeyRef": {"name": "a", "key": "b", **options}}}]}


@pytest.mark.parametrize(
    ("values", "is_published"),
    [
        ({"secrets": KEYS}, True),
        ({"secrets": {"tenants": {"name": "llm"}}}, True),
        ({"tls": CLIENT_CERTIFICATES}, True),
        ({"api": {"env": [{"name": "OCTAVO_API_KEY", "value": "hush"}]}}, True),
        ({"api": from_secret()}, True),
        ({"api": {"allowUnauthenticated": True}}, True),
        ({"api": from_secret(optional=True)}, False),
        ({"tls": {"api": {"secretName": "web"}}}, False),
        ({"tls": CLIENT_CERTIFICATES, "api": {"flags": {"ssl_cert_reqs": 1}}}, False),
        ({"secrets": {"hubToken": {"name": "llm"}}}, False),
    ],
)
def test_what_lets_an_api_be_published(values, is_published):
    done = template(ingress={"enabled": True}, **values)
    assert (done.returncode == 0, "with no key" in done.stderr) == (is_published, not is_published), done.stderr
