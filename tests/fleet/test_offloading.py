"""Real servers whose pool holds fewer conversations than they are given."""

import os
import random

import pytest

from tests.support.servers import Server
from tests.support.services import wait_until
from tests.support.shapes.basic import GEMMA4_SMALL
from tests.support.tiny_models import save_model

LENGTH = 600
CONVERSATIONS = [[random.Random(seed).randrange(3, 300) for _ in range(16)] + [seed + 3] * LENGTH for seed in range(12)]
SMALL_POOL = ["--max-model-len", 640, "--num-gpu-blocks-override", 60]
exhaustive = pytest.mark.exhaustive


def turn(server, prompt):
    """The bits of its answer, and how many tokens were cached."""
    reply = server.complete(prompt, max_tokens=3, seed=1, logprobs=2, ignore_eos=True)
    return reply["choices"][0]["logprobs"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def first_turns(server):
    answers, cached = zip(*(turn(server, prompt) for prompt in CONVERSATIONS), strict=True)
    assert not any(cached)
    return answers


@pytest.mark.parametrize(
    ("family", "changes", "flags"),
    [
        ("qwen3_next", {}, ["--num-gpu-blocks-override", 200]),
        pytest.param("gemma4_text", GEMMA4_SMALL, ["--kv-cache-dtype", "fp8"], marks=exhaustive),
    ],
    ids=["state", "windows"],
)
def test_evicted_conversations_come_back_with_the_same_bits(tmp_path, family, changes, flags):
    model = save_model(tmp_path, family, **changes)
    with Server("serve", model, *SMALL_POOL, *flags, "--kv-offloading-size", 0.2) as server:
        for prompt, expected in zip(CONVERSATIONS, first_turns(server), strict=True):
            answer, cached = turn(server, prompt)
            assert answer == expected
            assert cached >= LENGTH - 16


def test_routing_knows_of_offloaded_blocks(tiny_llama):
    with Server("serve", tiny_llama, "-dp", 2, *SMALL_POOL, "--kv-offloading-size", 0.1) as server:
        server.wait_for_replicas(2)
        first_turns(server)
        assert all(server.metric("vllm:prefix_cache_queries_total", engine=engine) for engine in "01")
        for prompt in random.Random(0).sample(CONVERSATIONS, len(CONVERSATIONS)):
            assert turn(server, prompt)[1] >= LENGTH


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=exhaustive)])
def test_the_disk_outlives_a_worker_and_a_damaged_file_is_computed_again(tiny_llama, tmp_path, ranks):
    def restart_worker():
        server.children("worker")[0].kill()
        wait_until(lambda: server.status() != 200)
        server.wait_until_healthy()

    flags = ["-tp", ranks, "--kv-offloading-size", 0.1, "--kv-offloading-dir", tmp_path]
    with Server("serve", tiny_llama, *SMALL_POOL, *flags) as server:
        answers = first_turns(server)
        restart_worker()
        answer, cached = turn(server, CONVERSATIONS[0])
        assert answer == answers[0]
        assert cached >= LENGTH

        for path in list(tmp_path.glob(f"*/{ranks - 1}/*/*"))[::2]:
            os.truncate(path, 100)
        answer, cached = turn(server, CONVERSATIONS[1])
        assert answer == answers[1]
        assert cached < LENGTH
        assert "is missing or damaged" in server.log()
        server.wait_until_idle()
