"""A model with cache groups and an FP8 cache, in two real replicas whose pools are small."""

import itertools

from tests.support.servers import Server, events
from tests.support.tiny_models import GEMMA4_SMALL, save_model


def test_a_stream_far_past_its_window_survives_a_worker_and_its_next_turn_is_cached(tmp_path):
    model = save_model(tmp_path, "gemma4_text", **GEMMA4_SMALL)
    body = {"prompt": list(range(3, 303)), "max_tokens": 2500, "seed": 1, "ignore_eos": True, "return_token_ids": True}
    with Server("serve", model, "-dp", 2, "--kv-cache-dtype", "fp8", "--num-gpu-blocks-override", 120) as server:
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
        assert turn["usage"]["prompt_tokens_details"]["cached_tokens"] == 2784
        assert server.post("/v1/completions", body).json()["choices"][0]["token_ids"] == tokens
