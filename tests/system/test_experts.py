"""Mixtures of experts through all three processes."""

import pytest

from tests.support.accuracy import assert_matches_transformers
from tests.support.servers import GRANITE, Server, events
from tests.support.services import assert_one_line_error, free_port, run_octavo
from tests.support.tiny_models import save_model


def assert_a_stream_survives_a_killed_worker(server, tokens):
    request = {"messages": [{"role": "user", "content": "Tell me a long story."}], "stream": True, "logprobs": True}
    request |= {"seed": 3, "max_tokens": tokens, "ignore_eos": True}

    def read(kill):
        text = ""
        logprobs = []
        for event in filter(None, events(server.post("/v1/chat/completions", request, stream=True))):
            (choice,) = event["choices"]
            text += choice["delta"].get("content") or ""
            logprobs += (choice["logprobs"] or {"content": []})["content"]
            if kill and logprobs:
                server.children("worker")[-1].kill()
                kill = False
        return text, logprobs

    expected = read(kill=False)
    assert len(expected[1]) == tokens
    assert read(kill=True) == expected
    assert server.metric("octavo_requests_moved_total", reason="crash") == 1


def test_a_stream_survives_a_killed_rank_that_held_half_of_the_experts(tmp_path):
    with Server("serve", save_model(tmp_path, "qwen2_moe"), "-tp", 2, "--enable-expert-parallel") as server:
        assert_a_stream_survives_a_killed_worker(server, tokens=300)


def test_expert_parallelism_is_refused_for_a_dense_model(tiny_llama):
    assert_one_line_error(
        run_octavo("serve", tiny_llama, "--enable-expert-parallel", "--port", free_port()), "--enable-expert-parallel"
    )


@pytest.mark.exhaustive
@pytest.mark.timeout(900)
def test_granites_published_weights():
    with Server("serve", GRANITE, "--dtype", "float32", "--kv-cache-memory-bytes", "1G", wait=False) as server:
        server.wait_until_healthy(seconds=600)  # it downloads 2.7 GB
        question = [{"role": "user", "content": "What is the capital of France?"}]
        reply = server.client.chat.completions.create(model=GRANITE, messages=question, temperature=0, max_tokens=12)
        assert "Paris" in reply.choices[0].message.content
        assert_matches_transformers(server, GRANITE)
        assert_a_stream_survives_a_killed_worker(server, tokens=60)
