"""Speculation must change nothing but the speed."""

import itertools
import json
import random

import pytest

from tests.support.replicas import Replica
from tests.support.servers import Server, events, metric
from tests.support.tiny_models import save_model

CONFIG = '{"method": "ngram", "num_speculative_tokens": 7, "prompt_lookup_min": 1, "disable_by_batch_size": 12}'
STYLES = [
    {"temperature": 0},
    {"temperature": 0, "logprobs": 2, "frequency_penalty": 0.02, "repetition_penalty": 1.01},
    {"temperature": 0.3, "top_k": 3, "stop_token_ids": [21, 40], "min_tokens": 30},
    {"temperature": 1, "allowed_token_ids": [7, 8], "n": 3},
    {"temperature": 1, "guided_regex": "(ab|c){20}", "echo": True, "logprobs": 1},
]


def test_the_same_tokens_at_any_temperature_also_preempted_and_at_the_edge_of_the_context(tiny, tiny_llama):
    flags = "--max-model-len", 128, "--num-gpu-blocks-override", 12, "--max-num-batched-tokens", 24, "--cpu-threads", 1
    chance = random.Random(0)
    with Server("serve", tiny_llama, "--speculative-config", CONFIG, *flags) as speculating:
        for seed, style in enumerate(STYLES * 3):
            prompts = [chance.choices(range(5, 12), k=48) for _ in range(1 + seed % 4)]
            for _ in range(2):  # and then from the cache, with what was just generated
                ask = style | {"seed": seed, "max_tokens": 128 - len(prompts[0]), "return_token_ids": True}
                expected = tiny.complete(prompts, **ask)["choices"]
                assert speculating.complete(prompts, **ask)["choices"] == expected
                prompts = [
                    (choice["prompt_token_ids"] + choice["token_ids"] + [5] * 99)[:113] for choice in expected[:2]
                ]
                style = {name: value for name, value in style.items() if name != "min_tokens"}
        drafted, accepted = (
            speculating.metric(f"vllm:spec_decode_num_{kind}_tokens_total") for kind in ("draft", "accepted")
        )
        assert drafted > accepted > 100
        assert speculating.metric("vllm:num_preemptions_total") > 0
        speculating.wait_until_idle()


@pytest.mark.exhaustive
def test_streams_move_from_a_draft_model_to_a_replica_that_does_not_speculate(tmp_path):
    model = save_model(tmp_path / "model", num_hidden_layers=6)  # or no draft token would pay
    draft = json.dumps({"model": save_model(tmp_path / "draft", num_hidden_layers=1), "quantization": "int4"})
    speculating, plain = Replica(model), Replica(model)
    speculating.env["OCTAVO_SPECULATIVE_CONFIG"] = draft
    plain.env["OCTAVO_SPECULATIVE_CONFIG"] = "none"
    common = {"prompt": [5, 6], "max_tokens": 2000, "seed": 1, "temperature": 9, "return_token_ids": True}
    bodies = [common | {"allowed_token_ids": [7, 8]}, common | {"guided_regex": "(a|b){1500}"}]

    def tokens_of(chunks):
        return [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]

    with speculating, Server("api", "--engine-address", speculating.address, plain.address, env=speculating.env) as api:
        streams = [
            filter(None, events(api.post("/v1/completions", body | {"stream": True}, stream=True))) for body in bodies
        ]
        openings = [list(itertools.islice(stream, 30)) for stream in streams]
        engine = f"http://127.0.0.1:{speculating.status['engine']}"
        assert metric(engine, "vllm:spec_decode_num_accepted_tokens_total") > 0
        speculating.kill("worker")
        with plain:
            moved = [tokens_of([*opening, *stream]) for opening, stream in zip(openings, streams, strict=True)]
            assert api.metric("octavo_requests_moved_total", reason="crash") == 2
            assert moved == [tokens_of([api.post("/v1/completions", body).json()]) for body in bodies]
