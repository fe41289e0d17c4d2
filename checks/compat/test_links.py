"""Old and new processes serve each other, as they must during a rolling upgrade."""

import itertools
import os
import signal

import pytest

from checks.compat.deployment import Deployment
from checks.compat.trees import models, tree
from checks.compat.workload import EVERY_PARAMETER, REPORTED, SAMPLING, TEXT, answer, assert_same

AGES = ("old", "new")
# Long enough to be caught in mid-flight. The grammar cannot end it, and its state must be rebuilt after a move.
STREAM = EVERY_PARAMETER | REPORTED
STREAM |= {"prompt": "a", "max_tokens": 3000, "logprobs": 0}
STREAM |= {"structured_outputs": {"regex": "([a-m]{3},[n-z]{2}:){1000}"}}


def joined(chunks) -> dict[str, list]:
    """How tokens fall into chunks depends on timing."""
    whole = {"tokens": [], "logprobs": []}
    for chunk in chunks:
        whole["tokens"] += chunk["token_ids"]
        whole["logprobs"] += chunk["logprobs"]["token_logprobs"]
    return whole


@pytest.fixture(scope="module")
def released():
    """What the release answers with no new process among its own."""
    with Deployment(models() / "llama") as deployment:
        deployment.start_replica(engine=tree("old"), worker=tree("old"))
        client = deployment.start_gateway(tree("old"))
        return {"answers": answer(client, SAMPLING | TEXT), "stream": joined(client.stream(STREAM))}


@pytest.mark.parametrize(
    ("gateway", "engine", "worker"), [ages for ages in itertools.product(AGES, repeat=3) if "new" in ages]
)
def test_gateway_engine_worker(released, gateway, engine, worker):
    with Deployment(models() / "llama") as deployment:
        # Guesses cross both links, and may not change a token.
        guessing = ["--speculative-config", '{"method": "ngram"}']
        deployment.start_replica(engine=tree(engine), worker=tree(worker), worker_flags=guessing)
        client = deployment.start_gateway(tree(gateway))
        assert_same(released["answers"], answer(client, SAMPLING | TEXT))


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(AGES)))
@pytest.mark.parametrize("gateway", AGES)
def test_a_stream_fails_over(released, gateway, first, second):
    """Between engines of both ages. The workers are of one, since the release's hash of the weights is another."""
    with Deployment(models() / "llama") as deployment:
        doomed = deployment.start_replica(engine=tree(first), worker=tree(first), index=0)
        client = deployment.start_gateway(tree(gateway), replicas=2)
        chunks = client.stream(STREAM)
        opening = next(chunks)
        os.kill(doomed.ranks[0].pid, signal.SIGSTOP)  # or it would finish while the other replica starts
        deployment.start_replica(engine=tree(second), worker=tree(first), index=1)
        deployment.wait_until(lambda: client.metric("octavo_replicas_ready") == 2)
        doomed.engine.kill()
        assert_same(released["stream"], joined([opening, *chunks]))
        assert client.metric("octavo_requests_moved_total") == 1


@pytest.mark.parametrize("family", ["mistral", "qwen2"])
def test_windows_with_an_old_engine_or_an_old_worker(family):
    def stream(engine, worker):
        with Deployment(models() / family) as deployment:
            deployment.start_replica(engine=tree(engine), worker=tree(worker))
            return joined(deployment.start_gateway(tree("new")).stream(STREAM | {"max_tokens": 400}))

    with_old_engine = stream(engine="old", worker="new")
    assert_same(with_old_engine, stream(engine="new", worker="old"))
    assert_same(with_old_engine, stream(engine="new", worker="new"))
