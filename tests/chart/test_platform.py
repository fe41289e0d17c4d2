"""The Gateway API, TLS and scaling to zero."""

import pytest

from tests.chart.rendering import KEYS, command_line, container, model_settings, pod, render, template, workload

PARENTS = [{"name": "web"}]
KEDA = {"keda": {"enabled": True, "prometheusAddress": "http://p"}}


def flag_names(objects, service):
    return {word.partition("=")[0] for word in command_line(objects, service)}


def test_values_from_before_these_features_still_render():
    objects = render(tls=None, httpRoute=None, scaleToZero=None, models=None, aliases=None)
    assert objects.keys() == render().keys()
    assert pod(objects, "api") == pod(render(), "api")


def test_the_route_is_untimed_hides_the_metrics_and_shares_by_weight():
    route = {"enabled": True, "parentRefs": PARENTS, "weight": 0, "otherReleases": [{"release": "next", "weight": 5}]}
    rules = render(httpRoute=route, secrets=KEYS)["HTTPRoute/octavo-api"]["spec"]["rules"]
    (theirs,) = (name for name in render(release="next") if name.startswith("Service/") and name.endswith("-api"))
    assert rules
    for rule in rules:
        assert set(rule["timeouts"].values()) == {"0s"}
        assert len(rule["matches"]) <= 8  # the Gateway API's limit before 1.2
        assert not any("/metrics".startswith(match["path"]["value"]) for match in rule["matches"])
        weights = {f"Service/{each['name']}": each["weight"] for each in rule["backendRefs"]}
        assert weights == {"Service/octavo-api": 0, theirs: 5}


@pytest.mark.parametrize(
    ("mode", "is_offered", "is_used", "is_required"),
    [
        (None, True, True, False),
        ("disabled", False, False, False),
        ("offered", True, False, False),
        ("enabled", True, True, False),
        ("required", True, True, True),
    ],
)
def test_the_links_modes(mode, is_offered, is_used, is_required):
    objects = render(tls={"link": {"mode": mode}}) if mode else render()
    assert ("initContainers" in pod(objects, "engine")) == is_offered
    assert ("initContainers" in pod(objects, "api")) == is_used
    assert ("--engine-tls-address" in flag_names(objects, "engine")) == is_offered
    assert ("--link-ca-certs" in flag_names(objects, "api")) == is_used
    assert ("--require-link-tls" in flag_names(objects, "engine")) == is_required
    assert pod(objects, "worker") == pod(render(), "worker")  # so no weights are reloaded


def test_with_https_the_probes_need_no_certificate():
    objects = render(tls={"api": {"secretName": "web", "clientCASecretName": "clients"}})
    assert {"--ssl-certfile", "--ssl-ca-certs", "--status-address"} <= flag_names(objects, "api")
    assert container(objects, "api")["readinessProbe"]["httpGet"]["port"] == "metrics"


@pytest.mark.parametrize("autoscaling", [{}, {"enabled": True}, KEDA], ids=["alone", "HPA", "KEDA"])
def test_one_party_scales_to_zero(autoscaling):
    objects = render(scaleToZero={"enabled": True}, autoscaling=autoscaling)
    by_keda = objects.get("ScaledObject/octavo-engine", {}).get("spec", {}).get("idleReplicaCount") == 0
    by_scaler = "octavo/scale-to-zero-after" in workload(objects, "engine")["metadata"]["annotations"]
    assert (by_keda, by_scaler) == (autoscaling is KEDA, autoscaling is not KEDA)
    assert ("octavo-engine" in str(objects["Role/octavo-scaler"]["rules"])) == by_scaler
    assert model_settings(objects)[0].scale_to_zero
    assert "replicas" not in workload(objects, "engine")["spec"]  # or an upgrade would wake it


def test_under_an_hpa_the_scaler_lifts_a_count_of_zero():
    objects = render(autoscaling={"enabled": True, "minReplicas": 2})
    annotations = workload(objects, "engine")["metadata"]["annotations"]
    assert annotations == {"octavo/model-name": "org/model", "octavo/wake-replicas": "2"}
    assert "octavo-engine" in str(objects["Role/octavo-scaler"]["rules"])
    assert "octavo-engine" not in str(render()["Role/octavo-scaler"]["rules"])


def test_the_charts_hpa_and_kedas_can_stand_side_by_side():
    (hpa,) = (item for name, item in render(autoscaling={"enabled": True}).items() if name.startswith("Horizontal"))
    config = render(autoscaling=KEDA)["ScaledObject/octavo-engine"]["spec"]["advanced"]["horizontalPodAutoscalerConfig"]
    assert config == {"behavior": hpa["spec"]["behavior"]}  # so KEDA chooses the name
    assert hpa["metadata"]["name"] not in ("keda-hpa-octavo-engine", "octavo-engine")  # under 0.2.0 it took the second
    assert hpa["metadata"]["annotations"] == {"validations.keda.sh/hpa-ownership": "false"}


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"httpRoute": {"enabled": True}}, "httpRoute.parentRefs"),
        ({"tls": {"link": {"mode": True}}}, "mode"),
        ({"tls": {"api": {"clientCASecretName": "clients"}}}, "needs tls.api.secretName"),
        ({"api": {"flags": {"ssl-certfile": "a"}}}, "use the value tls.api"),
        ({"scaleToZero": {"enabled": True}, "api": {"flags": {"failover": False}}}, "needs the gateways' failover"),
        ({"scaleToZero": {"enabled": True, "quietSeconds": 0}}, "quietSeconds"),
    ],
)
def test_a_mistake_fails_by_name(values, words):
    assert words in template(**values).stderr
