"""Models with each kind of cache, in two real replicas with an FP8 cache and speculation."""

import itertools

import pytest

from tests.support.servers import Server, events
from tests.support.shapes.basic import GEMMA4_SMALL
from tests.support.tiny_models import save_model


@pytest.mark.parametrize(
    ("family", "changes", "blocks", "cached"),
    [
        ("gemma4_text", GEMMA4_SMALL, 120, 2784),
        ("qwen3_next", {}, 999, 288),
        pytest.param("deepseek_v3", {}, 999, 2784, marks=pytest.mark.exhaustive),
        pytest.param("nemotron_h", {}, 999, 288, marks=pytest.mark.exhaustive),
        pytest.param("deepseek_v4", {"compress_rate_hca": 128}, 99, 2688, marks=pytest.mark.exhaustive),
    ],
    ids=["windows", "state", "latent", "mamba2", "compressed"],
)
def test_a_stream_survives_a_worker_and_its_next_turn_is_cached(tmp_path, family, changes, blocks, cached):
    model = save_model(tmp_path, family, **changes)
    flags = [
        "--kv-cache-dtype",
        "fp8",
        "--num-gpu-blocks-override",
        blocks,
        "--speculative-config",
        '{"method": "ngram"}',
    ]
    body = {"prompt": list(range(3, 303)), "max_tokens": 2500, "seed": 1, "ignore_eos": True, "return_token_ids": True}
    with Server("serve", model, "-dp", 2, *flags) as server:
        server.wait_for_replicas(2)
        chunks = filter(None, events(server.post("/v1/completions", body | {"stream": True}, stream=True)))
        opening = next(chunks)
        (serving,) = (
            index for index in range(2) if server.metric("vllm:prefix_cache_queries_total", engine=str(index))
        )
        server.child("worker", serving).kill()
        tokens = [token for chunk in itertools.chain([opening], chunks) for token in chunk["choices"][0]["token_ids"]]
        assert server.metric("octavo_requests_moved_total", reason="crash") == 1
        turn = server.complete(body["prompt"] + tokens + [5])
        assert turn["usage"]["prompt_tokens_details"]["cached_tokens"] in range(cached, 2800, 16)
        assert server.post("/v1/completions", body).json()["choices"][0]["token_ids"] == tokens
