"""One replica of GPT-2 on two worker pods. It has no neighbour, so its streams wait out each disturbance."""

import pytest

from tests.e2e.cluster import MODELS, uids, wait_for
from tests.e2e.load import Load, await_ingress, client_of, undisturbed_texts

MODEL = "openai-community/gpt2"
# Greedy generation by transformers, in float32.
PROMPT = "The capital of France is"
CONTINUATION = (
    " the capital of the French Republic, and the capital of the French Republic is "
    "the capital of the French Republic.\n\n"
)


@pytest.fixture(scope="module")
def release(namespace, cpu_release):
    values = {
        "model": {"name": MODEL} | ({"hostPath": f"{MODELS}/gpt2"} if MODELS else {}),
        "tensorParallelSize": 2,
        "nodesPerReplica": 2,
        "api": {"flags": {"hold-timeout": 280}},
    }
    namespace.enforce("privileged" if MODELS else "restricted")
    try:
        with cpu_release("octavo-nodes", values).installed() as release:
            wait_for("the replica is ready", lambda: release.has_ready(engines=1, workers=2))
            await_ingress(release)
            yield release
    finally:
        namespace.enforce("restricted")


@pytest.fixture(scope="module")
def expected(release):
    return undisturbed_texts(release)


def test_it_answers_as_transformers_does(release):
    assert "ready on 2 x cpu" in release.log("worker-0")
    reply = client_of(release).completions.create(model=MODEL, prompt=PROMPT, temperature=0, max_tokens=24)
    assert reply.choices[0].text == CONTINUATION


@pytest.mark.parametrize("pod", ["worker-1", "worker-0"])
def test_it_recovers_from_losing_a_pod(release, expected, pod):
    with Load(release, expected, 2) as load:
        load.await_round()
        release.delete(pod)
        wait_for("the replica is back", lambda: release.has_ready(engines=1, workers=2))
        load.await_round()


def test_an_upgrade_replaces_the_group_once(release, expected):
    old = uids(release.pods("worker"))
    with Load(release, expected, 2) as load:
        load.await_round()
        release.apply("upgrade", {"worker": {"flags": {"max-num-seqs": 64}}})
        new = uids(release.pods("worker"))
        load.await_round()
    wait_for("the replica is ready", lambda: release.has_ready(engines=1, workers=2))
    workers = release.pods("worker")
    assert uids(workers) == new and not old & new
    assert [pod["status"]["containerStatuses"][0]["restartCount"] for pod in workers.values()] == [0, 0]
