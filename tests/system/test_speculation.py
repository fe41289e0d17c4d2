"""Speculation must change nothing but the speed. The workers here draft whatever their steps' timings are."""

import json
import random
import sys

import pytest

from tests.support.methods import METHODS, PATTERN, A, C, save_for
from tests.support.replicas import Replica
from tests.support.servers import Server, events, metric
from tests.support.services import Service, run_octavo, wait_until

CONFIG = {"method": "ngram", "num_speculative_tokens": 7, "prompt_lookup_min": 1, "disable_by_batch_size": 12}
STYLES = [
    {"temperature": 0},
    {"temperature": 0, "logprobs": 2, "frequency_penalty": 0.02, "repetition_penalty": 1.01},
    {"temperature": 0.3, "top_k": 3, "stop_token_ids": [21, 40], "min_tokens": 30},
    {"temperature": 1, "allowed_token_ids": [7, 8], "n": 3},
    {"temperature": 1, "guided_regex": "(ab|c){20}", "echo": True, "logprobs": 1},
]
MOVED_STYLES = {
    "greedy": {"temperature": 0, "frequency_penalty": 0.2},
    "grammar": {"temperature": 2, "guided_regex": PATTERN},
}


class EagerReplica(Replica):
    """Its worker makes every draft that it can, and dies once a request is `fatal_length` tokens long."""

    def __init__(self, model, config, *flags, fatal_length=10**9):
        super().__init__(model)
        self.env["OCTAVO_STALL_TIMEOUT"] = "60"
        self.url = f"http://127.0.0.1:{self.status['engine']}"
        flags = *flags, "--speculative-config", json.dumps(config)
        flags += "--status-address", f"127.0.0.1:{self.status['worker']}"
        command = [sys.executable, "-m", "tests.support.drafts", str(fatal_length)]
        self.services["worker"] = Service("worker", *flags, command=command, env=self.env)

    def draft_tokens(self):
        return [metric(self.url, f"vllm:spec_decode_num_{kind}_tokens_total") for kind in ("draft", "accepted")]


def test_the_same_tokens_at_any_temperature_also_preempted_and_at_the_edge_of_the_context(tiny, tiny_llama):
    flags = "--max-model-len", 128, "--num-gpu-blocks-override", 12, "--max-num-batched-tokens", 24
    chance = random.Random(0)
    with (
        EagerReplica(tiny_llama, CONFIG, *flags) as replica,
        Server("api", "--engine-address", replica.address, env=replica.env) as speculating,
    ):
        speculating.wait_for_replicas(1)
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
        drafted, accepted = replica.draft_tokens()
        assert drafted > accepted > 100
        assert metric(replica.url, "vllm:num_preemptions_total") > 0
        wait_until(lambda: replica.in_flight() == metric(replica.url, "vllm:kv_cache_usage_perc") == 0)


def test_bench_gives_the_drafts_of_each_load_under_vllms_keys(tiny_llama, tmp_path):
    (tmp_path / "prompts.json").write_text(json.dumps(["a b c a b c a b c a b"]))
    flags = "--dataset", tmp_path / "prompts.json", "--num-prompts", 2, "--max-concurrency", 1, 2, "--temperature", 0
    with (
        EagerReplica(tiny_llama, CONFIG) as replica,
        Server("api", "--engine-address", replica.address, "--engine-metrics", env=replica.env) as api,
    ):
        api.wait_for_replicas(1)
        assert run_octavo("bench", "--url", api.url, *flags, "--output-json", tmp_path / "r.json").returncode == 0
        drafted, accepted = replica.draft_tokens()
    loads = json.loads((tmp_path / "r.json").read_text())["results"]
    assert 0 < sum(load["spec_decode_draft_tokens"] for load in loads) <= drafted  # the warm-up may draft too
    assert 0 < sum(load["spec_decode_accepted_tokens"] for load in loads) <= accepted
    for load in loads:
        rates = load["spec_decode_per_position_acceptance_rates"]
        assert rates == sorted(rates, reverse=True) and 0 < rates[0] <= 1
        assert 1 + sum(rates) == pytest.approx(load["spec_decode_acceptance_length"])
        share = load["spec_decode_accepted_tokens"] / load["spec_decode_draft_tokens"]
        assert load["spec_decode_acceptance_rate"] == pytest.approx(100 * share)


def tokens_and_logprobs(chunks):
    """By choice."""
    found = {}
    for choice in (choice for chunk in filter(None, chunks) for choice in chunk["choices"]):
        scores = choice["logprobs"]["token_logprobs"], choice["logprobs"]["top_logprobs"]
        found.setdefault(choice["index"], []).extend(zip(choice["token_ids"], *scores, strict=True))
    return found


@pytest.mark.parametrize(
    ("method", "style"),
    [
        pytest.param(method, style, marks=[] if (method, style) == ("auto", "grammar") else pytest.mark.exhaustive)
        for method in METHODS
        for style in MOVED_STYLES
    ],
)
def test_streams_move_to_a_replica_that_does_not_speculate(tmp_path, method, style):
    model, config = save_for(method, tmp_path)
    plain = Replica(model)
    plain.env |= {"OCTAVO_SPECULATIVE_CONFIG": "none", "OCTAVO_STALL_TIMEOUT": "60"}
    body = {"prompt": [[A, C, A], [C, C, A]], "max_tokens": 200, "seed": 1, "logit_bias": {A: 30, C: 30}}
    body |= {"logprobs": 2, "return_token_ids": True, "stream": True} | MOVED_STYLES[style]
    with (
        EagerReplica(model, config, fatal_length=100) as speculating,
        Server("api", "--engine-address", speculating.address, plain.address, env=speculating.env) as api,
    ):
        api.wait_for_replicas(1)
        stream = events(api.post("/v1/completions", body, stream=True))
        assert speculating.services["worker"].process.wait(120) == 71
        with plain:
            moved = tokens_and_logprobs(stream)
            drafted, accepted = speculating.draft_tokens()
            assert drafted > accepted > 0
            assert api.metric("octavo_requests_moved_total", reason="crash") == 2
            assert [len(each) for each in moved.values()] == [200, 200]
            assert moved == tokens_and_logprobs(events(api.post("/v1/completions", body, stream=True)))
