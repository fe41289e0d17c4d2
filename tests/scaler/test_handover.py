import random

import pytest

from octavo_scaler.handover import KeepOld, Step, next_step
from octavo_scaler.plan import Handover, pods_to_replace
from tests.scaler.letters import release, workload

PAUSED, SHARING, STOPPING = (True, True), (False, True), (False, False)  # is_paused, keeps_old_gateways


def handover(stage, gateways):
    """`gateways` has an r for an old one that is ready, a t if it is draining, and an R or an L for a new one."""
    return Handover("api", *stage, has_old_gateway=bool(set(gateways) & set("rt")), has_new_gateway="R" in gateways)


@pytest.mark.parametrize(
    ("stage", "gateways", "engines", "partition", "step"),
    [
        (PAUSED, "r", "rrLR", 2, None),
        (PAUSED, "r", "rrRR", 2, Step.START_NEW_GATEWAYS),
        (PAUSED, "r", "lR", 1, Step.START_NEW_GATEWAYS),  # the old replica is lost, so there is no time to lose
        (PAUSED, "r", "r", 1, Step.START_NEW_GATEWAYS),
        (PAUSED, "r", "rr", 2, KeepOld(1)),  # scaled down from four
        (PAUSED, "r", "", 1, KeepOld(0)),  # scaled to zero
        (PAUSED, "r", "", 0, Step.START_NEW_GATEWAYS),
        (SHARING, "rL", "rR", 1, None),
        (SHARING, "rL", "r", 1, None),
        (SHARING, "rR", "r", 1, Step.STOP_OLD_GATEWAYS),
        (SHARING, "rR", "rR", 1, Step.STOP_OLD_GATEWAYS),
        (SHARING, "", "rR", 1, Step.STOP_OLD_GATEWAYS),
        (SHARING, "rR", "rrR", 2, KeepOld(1)),
        (SHARING, "rR", "rLR", 1, None),
        (SHARING, "rR", "rRR", 1, Step.STOP_OLD_GATEWAYS),
        (STOPPING, "tR", "rR", 1, None),
        (STOPPING, "R", "rR", 1, Step.FINISH),
    ],
)
def test_the_next_step(stage, gateways, engines, partition, step):
    assert next_step(handover(stage, gateways), workload("engine", engines, len(engines), partition=partition)) == step


def test_no_step_is_taken_on_a_stale_status():
    assert next_step(handover(PAUSED, "r"), workload("engine", "RR", 2, observed=False, partition=1)) is None


class Cluster:
    """A stand-in for Kubernetes' controllers, with the scaler's real decisions. Pods are letters, as in `workload`."""

    def __init__(self, replicas, size, gateways, broken=""):
        self.size, self.broken, self.num_gateways = size, broken, gateways
        self.pods = {"engine": ["r"] * replicas, "worker": ["r"] * (replicas * size), "api": ["r"] * gateways}
        self.partition, self.stage = (replicas + 1) // 2, PAUSED

    def engines(self):
        """One is ready only while all its workers are, and have its protocol."""
        engines, workers = self.pods["engine"], self.pods["worker"]
        groups = [set(workers[i * self.size : (i + 1) * self.size]) for i in range(len(engines))]
        unready = {"r": "l", "R": "L"}
        return [own if group == {own} else unready.get(own, own) for own, group in zip(engines, groups, strict=True)]

    def run_scaler(self):
        state = release(self.engines(), self.pods["worker"], self.size, partition=self.partition)
        for pod in pods_to_replace(state):
            self.pods["worker"][int(pod.name.split("-")[1])] = "t"
        match self.stage and next_step(handover(self.stage, self.pods["api"]), state.engines):
            case Step.START_NEW_GATEWAYS:
                self.stage = SHARING
            case Step.STOP_OLD_GATEWAYS:
                self.stage = STOPPING
            case Step.FINISH:
                self.stage, self.partition = None, 0
            case KeepOld(replicas):
                self.partition = replicas

    def run_stateful_set(self):
        waiting = [i for i, state in enumerate(self.engines()) if i >= self.partition and state != "R"]
        if waiting and self.pods["engine"][waiting[-1]] == "r":
            self.pods["engine"][waiting[-1]] = "t"

    def run_deployment(self):
        gateways = self.pods["api"]
        old, new = gateways.count("r"), gateways.count("L") + gateways.count("R")
        if self.stage != PAUSED and new < self.num_gateways and old + new <= self.num_gateways:
            gateways.append("L")
        elif self.stage not in (PAUSED, SHARING) and old and old + gateways.count("R") > self.num_gateways:
            gateways[gateways.index("r")] = "t"

    def run_kubelet(self, chance):
        service = chance.choice(list(self.pods))
        pods = self.pods[service]
        i = chance.randrange(len(pods))
        moves = {"t": ".", ".": "." if service == "api" else "L", "L": "L" if service == self.broken else "R"}
        pods[i] = moves.get(pods[i], pods[i])

    def run(self, chance, turns):
        """Yields the engines and the gateways after each turn of one party."""
        parties = [self.run_scaler, self.run_stateful_set, self.run_deployment, *[lambda: self.run_kubelet(chance)] * 3]
        for _ in range(turns):
            chance.choice(parties)()
            yield self.engines(), self.pods["api"]


@pytest.mark.parametrize("replicas", [1, 2, 3, 4, 5])
def test_a_handover_ends_and_half_of_the_replicas_serve_throughout(replicas):
    for seed in range(20):
        chance = random.Random(seed)
        cluster = Cluster(replicas, size=chance.randint(1, 2), gateways=chance.randint(1, 3))
        for engines, gateways in cluster.run(chance, turns=20000):
            assert "r" in engines or not set(gateways) & set("rt"), "an old gateway has lost its replicas"
            if replicas > 1:
                assert "R" in engines or "R" not in gateways, "a new gateway has traffic and no replica"
                assert 2 * sum(state in gateways for state in engines if state in "rR") >= replicas
            if set(engines) == {"R"} and set(gateways) <= set("R."):
                break
        assert (set(engines), cluster.stage) == ({"R"}, None)


@pytest.mark.parametrize(("broken", "old_replicas"), [("engine", 3), ("worker", 3), ("api", 2)])
def test_the_old_pods_go_on_serving_if_a_new_image_never_becomes_ready(broken, old_replicas):
    *_, (engines, gateways) = Cluster(4, size=1, gateways=2, broken=broken).run(random.Random(0), turns=2000)
    assert (engines.count("r"), gateways.count("r")) == (old_replicas, 2)
