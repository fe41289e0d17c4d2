import random
from dataclasses import replace

import pytest

from octavo_scaler.plan import Demand, engine_count, pods_to_replace, worker_count
from tests.scaler.letters import model


@pytest.mark.parametrize(
    ("engines", "replicas", "size", "count"),
    [
        ("R", 3, 1, 3),
        ("RL", 2, 4, 8),
        ("RT", 1, 2, 4),  # draining
        ("R.T", 1, 1, 3),
        ("R", 1, 2, 2),
        ("R.", 2, 1, 2),  # an engine between two pods keeps its workers
        ("", 0, 2, 0),
    ],
)
def test_workers_follow_the_engines(engines, replicas, size, count):
    assert worker_count(model(engines, "R", size, replicas)) == count


@pytest.mark.parametrize(
    ("state", "replaced"),
    [
        (model("RR", "RR"), []),
        (model("RL", "RL"), []),
        (model("RR", "rrrr", 2), [2, 3]),
        (model("RL", "rrtt", 2), []),
        (model("RL", "rr..", 2), []),
        (model("RL", "rrRL", 2), []),
        (model("RL", "rrRR", 2), []),  # its engine has yet to attach
        (model("RR", "rrRR", 2), [0, 1]),
        (model("RR", "rrrt", 2), [2]),  # the last scaler stopped half way
        (model("LR", "lLrr", 2), [0]),  # one pod was deleted, and came back updated
        (model("RLL", "rll"), [1, 2]),  # undoing an upgrade that never became ready
        (model("rr", "rr"), []),  # the engines' rollout is about to start
        (model("rt", "rr"), []),
        (model("rL", "rr"), [1]),
        (model("LL", "rr"), [1]),  # new engines that cannot use the old workers
        (model("RT", "Rr", replicas=1), []),
        (model("rR", "rR", partition=1), []),
        (model("lR", "lR", partition=1), []),  # its worker restarts, and must stay old
        (model("lL", "lr", partition=1), [1]),
    ],
)
def test_which_pods_are_replaced(state, replaced):
    assert [pod.name for pod in pods_to_replace(state)] == [f"worker-{i}" for i in replaced]


@pytest.mark.parametrize("side", ["engines", "workers"])
def test_nothing_is_replaced_on_a_stale_status(side):
    state = model("RR", "rr")
    assert pods_to_replace(replace(state, **{side: replace(getattr(state, side), observed=False)})) == []


def test_an_upgrade_ends_replaces_each_pod_once_and_takes_one_replica_down_at_a_time():
    for seed in range(100):
        upgrade(random.Random(seed))


def upgrade(chance):
    """Against a stand-in for the StatefulSet controllers, in which pods advance in a random order."""
    replicas, size = chance.randint(1, 4), chance.randint(1, 3)
    engines, workers, replaced = [chance.choice("rR")] * replicas, ["r"] * (replicas * size), []

    def has_workers(i):
        return set(workers[i * size : (i + 1) * size]) <= set("rR")

    for _ in range(3000):
        shown = [state if has_workers(i) or state in "t." else "lL"[state.isupper()] for i, state in enumerate(engines)]
        assert sum(state not in "rR" for state in shown) <= 1
        if set(shown + workers) == {"R"}:
            break
        if doomed := [int(pod.name.split("-")[1]) for pod in pods_to_replace(model(shown, workers, size))]:
            replaced += doomed
            workers = ["t" if i in doomed else state for i, state in enumerate(workers)]
            continue
        pods = chance.choice([engines, workers])
        i = chance.randrange(len(pods))
        its_turn = pods is engines and set(shown[i + 1 :]) <= {"R"}
        pods[i] = {"t": ".", ".": "L", "L": "R", "r": "t" if its_turn else "r"}.get(pods[i], pods[i])
    assert set(engines + workers) == {"R"}
    assert sorted(replaced) == list(range(replicas * size))


QUIET, BUSY, WAITING = Demand(held=0, idle_seconds=60), Demand(held=0, idle_seconds=59), Demand(held=1, idle_seconds=0)


@pytest.mark.parametrize(
    ("engines", "gateways", "count"),
    [
        ("RR", [QUIET, QUIET], 0),
        ("RRRR", [QUIET, BUSY], 4),
        ("R", [QUIET, None], 3),
        ("R", [], 3),
        ("L", [QUIET], 3),
        ("", [QUIET, BUSY, None], 0),
        ("", [None, WAITING], 3),
    ],
)
def test_replicas_sleep_only_if_all_gateways_are_quiet_and_wake_for_any(engines, gateways, count):
    assert engine_count(replace(model(engines, "R"), quiet_seconds=60, wake_replicas=3), gateways) == count


def test_replicas_do_not_sleep_during_a_handover():
    state = replace(model("rR", "rR"), quiet_seconds=60, wake_replicas=1)
    assert engine_count(state, [QUIET], is_handover=True) == 2
