import random
from dataclasses import replace

import pytest

from octavo_scaler.handover import KeepOld, Step, next_step, next_steps
from octavo_scaler.plan import Handover, pods_to_replace
from tests.scaler.letters import model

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
    assert next_step(handover(stage, gateways), model(engines, engines, partition=partition)) == step


@pytest.mark.parametrize(
    ("stage", "engines", "workers"),
    [(PAUSED, "rrR", "rrrrRL"), (PAUSED, "rrR", "rrrrRT"), (SHARING, "rRR", "rrLRRR"), (SHARING, "rRR", "rrR.RR")],
)
def test_a_new_replica_counts_only_once_all_its_pods_are_ready(stage, engines, workers):
    state = model(engines, workers, 2, partition=engines.count("r"))
    assert next_step(handover(stage, "rR"), state) is None


def test_no_step_is_taken_on_a_stale_status():
    state = model("RR", "RR", partition=1)
    assert next_step(handover(PAUSED, "r"), replace(state, engines=replace(state.engines, observed=False))) is None


def test_the_gateways_wait_for_every_model_that_has_a_hold():
    def held(name, engines):
        state = model(engines, engines, partition=1)
        return replace(state, engines=replace(state.engines, name=name), has_hold=True)

    paused, added = handover(PAUSED, "r"), model("LL", "LL")
    assert next_steps(paused, [held("a", "rR"), held("b", "rL")]) == []
    assert next_steps(paused, [held("a", "rR"), held("b", "")]) == [(KeepOld(0), "b")]
    assert next_steps(paused, [held("a", "rR"), held("b", "r"), added]) == [(Step.START_NEW_GATEWAYS, "api")]
    assert next_steps(replace(paused, has_all_holds=False), [held("a", "rR")]) == []


class Replicas:
    """One model's part of the stand-in below. Pods are letters, as in `workload`."""

    def __init__(self, name, count, size):
        self.name, self.size, self.partition, self.has_hold = name, size, (count + 1) // 2, True
        self.pods = {"engine": ["r"] * count, "worker": ["r"] * (count * size)}

    def engines(self):
        """One is ready only while all its workers are, and have its protocol."""
        engines, workers = self.pods["engine"], self.pods["worker"]
        groups = [set(workers[i * self.size : (i + 1) * self.size]) for i in range(len(engines))]
        unready = {"r": "l", "R": "L"}
        return [own if group == {own} else unready.get(own, own) for own, group in zip(engines, groups, strict=True)]

    def snapshot(self):
        state = model(self.engines(), self.pods["worker"], self.size, partition=self.partition)
        return replace(state, engines=replace(state.engines, name=self.name), has_hold=self.has_hold)

    def run_stateful_set(self):
        waiting = [i for i, state in enumerate(self.engines()) if i >= self.partition and state != "R"]
        if waiting and self.pods["engine"][waiting[-1]] == "r":
            self.pods["engine"][waiting[-1]] = "t"


class Cluster:
    """A stand-in for Kubernetes' controllers, with the scaler's real decisions. It has a model for each count."""

    def __init__(self, counts, size, gateways, broken=""):
        self.broken, self.num_gateways, self.gateways, self.stage = broken, gateways, ["r"] * gateways, PAUSED
        self.models = {str(number): Replicas(str(number), count, size) for number, count in enumerate(counts)}

    def run_scaler(self):
        states = [each.snapshot() for each in self.models.values()]
        for each, state in zip(self.models.values(), states, strict=True):
            for pod in pods_to_replace(state):
                each.pods["worker"][int(pod.name.split("-")[1])] = "t"
        for step, name in next_steps(handover(self.stage, self.gateways), states):
            match step:
                case Step.START_NEW_GATEWAYS:
                    self.stage = SHARING
                case Step.STOP_OLD_GATEWAYS:
                    self.stage = STOPPING
                case Step.FINISH:
                    self.models[name].has_hold, self.models[name].partition = False, 0
                case KeepOld(replicas):
                    self.models[name].partition = replicas

    def run_deployment(self):
        gateways = self.gateways
        old, new = gateways.count("r"), gateways.count("L") + gateways.count("R")
        if self.stage != PAUSED and new < self.num_gateways and old + new <= self.num_gateways:
            gateways.append("L")
        elif self.stage == STOPPING and old and old + gateways.count("R") > self.num_gateways:
            gateways[gateways.index("r")] = "t"

    def run_kubelet(self, chance):
        of_models = [item for each in self.models.values() for item in each.pods.items()]
        service, pods = chance.choice([*of_models, ("api", self.gateways)])
        i = chance.randrange(len(pods))
        moves = {"t": ".", ".": "." if service == "api" else "L", "L": "L" if service == self.broken else "R"}
        pods[i] = moves.get(pods[i], pods[i])

    def run(self, chance, turns):
        """Yields each model's engines, and the gateways, after each turn of one party."""
        parties = [self.run_scaler, self.run_deployment, *[lambda: self.run_kubelet(chance)] * 3]
        parties += [each.run_stateful_set for each in self.models.values()]
        for _ in range(turns):
            chance.choice(parties)()
            yield [each.engines() for each in self.models.values()], self.gateways


@pytest.mark.parametrize("counts", [[1], [2], [3], [4], [5], [1, 3], [2, 5, 1]], ids=str)
def test_a_handover_ends_and_half_of_each_models_replicas_serve_throughout(counts):
    for seed in range(20):
        chance = random.Random(seed)
        cluster = Cluster(counts, size=chance.randint(1, 2), gateways=chance.randint(1, 3))
        for models, gateways in cluster.run(chance, turns=20000):
            for engines in models:
                assert "r" in engines or not set(gateways) & set("rt"), "an old gateway has lost its replicas"
                if len(engines) > 1:
                    assert "R" in engines or "R" not in gateways, "a new gateway has traffic and no replica"
                    assert 2 * sum(state in gateways for state in engines if state in "rR") >= len(engines)
            if set().union(*models) == {"R"} and set(gateways) <= set("R."):
                break
        assert set().union(*models) == {"R"}
        assert not any(each.has_hold for each in cluster.models.values())


@pytest.mark.parametrize(("broken", "old_replicas"), [("engine", 3), ("worker", 3), ("api", 2)])
def test_the_old_pods_go_on_serving_if_a_new_image_never_becomes_ready(broken, old_replicas):
    *_, ([engines], gateways) = Cluster([4], size=1, gateways=2, broken=broken).run(random.Random(0), turns=2000)
    assert (engines.count("r"), gateways.count("r")) == (old_replicas, 2)
