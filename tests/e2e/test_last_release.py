"""`helm upgrade` from the last release, which has another protocol, under load."""

import contextlib

import pytest

from tests.e2e.cluster import CHART, IMAGES, RELEASED_CHART, RELEASED_TAG, SMOL_VALUE, is_ready, uids, wait_for
from tests.e2e.load import Load, await_ingress, undisturbed_texts

pytestmark = pytest.mark.skipif(not RELEASED_CHART, reason="E2E_RELEASED names no chart")


@contextlib.contextmanager
def installed_from_last_release(release, replicas):
    release.chart = RELEASED_CHART
    release.values |= {"model": SMOL_VALUE, "replicas": replicas, "image": IMAGES | {"tag": RELEASED_TAG}}
    with release.installed():
        wait_for("the replicas are ready", lambda: release.has_ready(replicas, replicas))
        await_ingress(release)
        release.chart = CHART
        yield release


def is_old(pod):
    return pod["spec"]["containers"][0]["image"].endswith(f":{RELEASED_TAG}")


def gateways(pods):
    return [pod for name, pod in pods.items() if name.startswith("api-")]


def serving(pods, old):
    """How many replicas of one release are ready, and have a gateway that takes traffic."""
    ready = {name for name, pod in pods.items() if is_ready(pod) and is_old(pod) == old}
    if not any(name.startswith("api-") for name in ready):
        return 0
    return sum(name.replace("engine", "worker") in ready for name in ready if name.startswith("engine-"))


def assert_old_gateways_keep_a_replica(history):
    """Also while they only finish their streams."""
    for pods in history:
        if any(is_old(pod) and pod["status"]["phase"] == "Running" for pod in gateways(pods)):
            assert all(is_old(pods[name]) and is_ready(pods[name]) for name in ("engine-0", "worker-0"))


def test_two_of_three_replicas_serve_throughout_a_bad_upgrade_its_rollback_and_a_good_one(cpu_release):
    def cannot_start():
        statuses = release.pods("worker").get("worker-2", {}).get("status", {}).get("containerStatuses", [{}])
        return "Image" in statuses[0].get("state", {}).get("waiting", {}).get("reason", "")

    with installed_from_last_release(cpu_release("octavo-three", {}), replicas=3) as release:
        expected = undisturbed_texts(release)
        assert release.engine_ports() == {"8001"}
        load = Load(release, expected, 4, across_releases=True)
        with load, release.history("api", "engine", "worker") as history:
            good, old_gateways = release.values, uids(release.pods("api"))
            release.apply("upgrade", {"image": IMAGES, "worker": {"image": "localhost/never-built"}}, wait=False)
            release.values = good
            wait_for("the new worker cannot start", cannot_start)
            load.await_round()
            release.helm("rollback", "--wait")
            wait_for("all replicas are back", lambda: release.has_ready(3, 3))
            assert uids(release.pods("api")) == old_gateways
            assert not release.holds()

            release.apply("upgrade", {"image": IMAGES})
            assert not any(map(is_old, release.pods().values())), "helm returned too soon"
            load.await_round()

        counts = [(serving(pods, old=True), serving(pods, old=False)) for pods in history]
        print(f"  old and new replicas that served: {list(dict.fromkeys(counts))}")
        assert min(old + new for old, new in counts) == 2
        for pods in history:
            assert all(serving(pods, is_old(pod)) for pod in gateways(pods) if is_ready(pod))
        assert_old_gateways_keep_a_replica(history)
        assert release.engine_ports() == {"8003"}
        assert not release.holds()

        kept, engines = uids(release.pods("api", "worker")), uids(release.pods("engine"))
        with Load(release, undisturbed_texts(release), 4) as load:
            release.apply("upgrade", {"tls": {"link": {"mode": "required"}}})
            load.await_round()
        assert uids(release.pods("api", "worker")) == kept
        assert not engines & uids(release.pods("engine"))


def test_with_one_replica_requests_wait_and_none_fails(cpu_release):
    # In this mode the new gateway reaches the old engine, and finds out its protocol.
    with installed_from_last_release(cpu_release("octavo-one", {"tls": {"link": {"mode": "offered"}}}), 1) as release:
        old = uids(release.pods())
        with Load(release, undisturbed_texts(release), 3, across_releases=True) as load, release.history() as history:
            release.apply("upgrade", {"image": IMAGES}, wait=False)
            wait_for("the replica is new", lambda: not old & uids(release.pods()) and release.has_ready(1, 1))
            load.await_round()
        assert_old_gateways_keep_a_replica(history)
        assert all(any(map(is_ready, gateways(pods))) for pods in history)
        assert not release.holds()
