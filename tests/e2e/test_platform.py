"""The Gateway API and scaling to zero."""

import time

import pytest

from tests.e2e.cluster import GATEWAY, SMOL_VALUE, wait_for
from tests.e2e.load import (
    Load,
    assert_routes_retrieval,
    assert_token_by_token,
    await_ingress,
    client_of,
    status,
    stream,
    undisturbed_texts,
)


@pytest.mark.skipif(not GATEWAY, reason="E2E_GATEWAY names no Gateway")
def test_a_route_streams_and_moves_traffic_by_weight(cpu_release):
    def served():
        gateways = ((each, next(iter(each.pods("api")))) for each in (blue, green))
        return [each.metric(pod, "vllm:request_success_total") for each, pod in gateways]

    def greens_share():
        before = served()
        with client_of(blue) as client:
            for _ in range(40):
                client.completions.create(model=SMOL_VALUE["name"], prompt="a", max_tokens=1)
        return (served()[1] - before[1]) / 40

    values = {"model": SMOL_VALUE, "ingress": {"enabled": False}}
    blue, green = cpu_release("octavo-blue", values), cpu_release("octavo-green", values)
    space, _, name = GATEWAY.partition("/")
    route = {"enabled": True, "parentRefs": [{"namespace": space, "name": name}], "hostnames": [blue.host]}
    blue.values["httpRoute"] = route
    with blue.installed(), green.installed():
        await_ingress(blue)
        assert_token_by_token(blue)
        assert_routes_retrieval(blue)
        assert greens_share() == 0
        with Load(blue, undisturbed_texts(blue), 2) as load:
            for weight in (25, 100):
                shares = {"weight": 100 - weight, "otherReleases": [{"release": green.name, "weight": weight}]}
                blue.apply("upgrade", {"httpRoute": shares})
                load.await_round()
        assert greens_share() == 1
        blue.apply("upgrade", {"httpRoute": {"weight": 300}})
        wait_for("a quarter goes to green", lambda: 0.1 <= greens_share() <= 0.4, 60)


def test_it_sleeps_wakes_for_a_request_and_sleeps_again(cpu_release):
    values = {"model": SMOL_VALUE, "scaleToZero": {"enabled": True, "quietSeconds": 15}}
    with cpu_release("octavo-zero", values | {"autoscaling": {"enabled": True}}).installed() as release:
        await_ingress(release)
        expected, _ = stream(release, client_of(release), case=0)
        wait_for("no replica is left", lambda: release.has_ready(0, 0))

        (gateway,) = release.pods("api")
        release.delete(gateway)  # the new one has never met an engine
        wait_for("a new gateway is healthy", lambda: status(release, "/health") == 200)
        assert client_of(release).models.list().data
        release.apply("upgrade", {"scaler": {"flags": {"log-level": "debug"}}})
        assert release.has_ready(0, 0)

        started = time.monotonic()
        text, wait = stream(release, client_of(release), case=0)
        print(f"  the waking request had its first token after {wait:.1f} s")
        assert text == expected
        wait_for("no replica is left", lambda: release.has_ready(0, 0))
        print(f"  zero to one to zero, with 15 s of quiet: {time.monotonic() - started:.0f} s")

        release.apply("upgrade", {"scaleToZero": {"enabled": False}})
        wait_for("the replica is back once sleeping is off", lambda: release.has_ready(1, 1))
