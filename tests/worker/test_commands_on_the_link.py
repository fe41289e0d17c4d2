"""Commands to a worker's processes, with weights from a stand-in for the Hub."""

import pytest

from octavo_proto.steps import Command, Sleep, StageWeights, SwapWeights
from tests.support.commands import WAKE_ALL, retrained
from tests.support.engine_link import worker_and_engine
from tests.support.hub import NAME, StandInHub, commit_of, hub_environment

PROMPT = [3, 4, 5]


@pytest.mark.exhaustive
@pytest.mark.parametrize("ranks", [1, 2])
def test_revisions_come_and_go_while_a_worker_serves(tiny_llama, tmp_path, tmp_path_factory, ranks):
    flags = "-tp", ranks, "--kv-cache-memory-bytes", "4M", "--speculative-config", "none"
    with (
        StandInHub(main=tiny_llama, tuned=retrained(tiny_llama, tmp_path / "tuned")) as hub,
        worker_and_engine(NAME, tmp_path_factory.mktemp("link"), *flags, env=hub_environment(hub, tmp_path)) as (
            _,
            engine,
        ),
    ):
        first = engine.attach()
        old = engine.next_logprobs(PROMPT)
        assert "absent" in engine.command(StageWeights(NAME, "absent")).error
        tuned = engine.command(StageWeights(NAME, commit_of("tuned")))
        assert engine.next_logprobs(PROMPT) == old
        assert engine.command(SwapWeights()).worker.weights_hash == tuned.weights_hash != first.weights_hash
        new = engine.next_logprobs(PROMPT)
        assert new != old

        # An attachment waits for a sleep. It does not wait for staging, whose answer and weights are dropped.
        engine.send(Command(7, Sleep(level=2)))
        assert engine.attach().id == 7
        assert engine.receive().asleep == ["weights", "kv_cache"]
        engine.command(WAKE_ALL)
        assert engine.next_logprobs(PROMPT) == new
        engine.send(Command(8, StageWeights(NAME, commit_of("main"))))
        assert engine.attach().weights_hash == tuned.weights_hash
        assert engine.command(SwapWeights()).error == "no weights are staged"

        engine.command(StageWeights(NAME, commit_of("main")))
        assert engine.command(SwapWeights()).worker == first
        assert engine.next_logprobs(PROMPT) == old
