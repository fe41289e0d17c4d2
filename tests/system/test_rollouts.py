"""What a trainer reads from a rollout, through all three processes: processed logprobs, routed experts and a seed."""

import base64
import io

import numpy as np
import pytest

from octavo import LLM, SamplingParams
from octavo_api.dialects.openai.reply_schemas import ChatCompletion, Completion
from tests.support.routers import assert_routed_as_in_transformers
from tests.support.servers import Server, events
from tests.support.tiny_models import random_model, save_model

FAMILY = "qwen2_moe"
PROMPT = list(range(260, 300))
FLAGS = "--enable-return-routed-experts", "--logprobs-mode", "processed_logprobs", "--cpu-threads", 1


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("experts"), FAMILY, max_position_embeddings=1 << 15)


@pytest.fixture(scope="module")
def server(folder):
    with Server("serve", folder, *FLAGS, "--kv-cache-memory-bytes", "256M") as server:
        yield server


def experts_of(choice):
    return np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))


def assert_right(choice, prompt=PROMPT):
    assert_routed_as_in_transformers(random_model(FAMILY), prompt + choice["token_ids"], experts_of(choice))


def test_each_choice_has_its_experts_however_it_ends(server):
    request = {"n": 2, "seed": 1, "max_tokens": 20, "return_token_ids": True, "allowed_token_ids": [260, 261, 262]}
    reply = server.complete(PROMPT, **request)
    Completion.model_validate(reply)
    for choice in reply["choices"]:
        assert experts_of(choice).dtype == np.uint8
        assert_right(choice)
    first = reply["choices"][0]
    cut = server.complete(PROMPT, **request, stop=first["text"][4:8], routed_experts_prompt_start=35)
    assert cut["usage"]["prompt_tokens_details"]["cached_tokens"] == 32
    length = len(PROMPT) + len(cut["choices"][0]["token_ids"])
    assert length < len(PROMPT) + 20
    np.testing.assert_array_equal(experts_of(cut["choices"][0]), experts_of(first)[35 : length - 1])

    chat = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 4, "return_token_ids": True}
    reply = server.post("/v1/chat/completions", chat).json()
    ChatCompletion.model_validate(reply)
    assert_right(reply["choices"][0], reply["prompt_token_ids"])


def test_a_dropped_tokens_logprob_is_a_number_and_a_prompts_are_raw(server):
    request = {"max_tokens": 1, "logprobs": 3, "prompt_logprobs": 0}
    (narrow,), (wide,) = (server.complete(PROMPT[:3], top_k=k, **request)["choices"] for k in (1, 0))
    assert list(narrow["logprobs"]["top_logprobs"][0].values()) == [0, -9999, -9999]
    assert narrow["prompt_logprobs"] == wide["prompt_logprobs"]


def test_too_many_experts_for_one_reply_are_refused(server):
    for fields, param, words in [
        ({"prompt": PROMPT, "routed_experts_prompt_start": 41}, "routed_experts_prompt_start", "has 40 tokens"),
        ({"prompt": [[5] * 30000] * 16, "n": 1024}, "prompt", "at most 268435456 bytes of routed experts"),
    ]:
        error = server.post("/v1/completions", fields).json()["error"]
        assert (error["code"], error["param"]) == (400, param)
        assert words in error["message"]


def assert_a_rollout_survives_a_killed_worker(server):
    sampling = {"max_tokens": 400, "ignore_eos": True, "logprobs": 0, "temperature": 0.7, "top_p": 0.9}
    body = {"token_ids": PROMPT, "sampling_params": sampling}
    chunks = []
    for chunk in filter(None, events(server.post("/inference/v1/generate", body | {"stream": True}, stream=True))):
        if not chunks:
            server.children("worker")[-1].kill()
        chunks.append(chunk)
    assert server.metric("octavo_requests_moved_total", reason="crash") == 1
    sampling["seed"] = chunks[0]["seed"]
    reply = server.post("/inference/v1/generate", body)
    assert reply.status_code == 200, reply.text + server.log()
    again = reply.json()
    (expected,) = again["choices"]
    pieces = [chunk["choices"][0] for chunk in chunks]
    assert [each for piece in pieces for each in piece["logprobs"]["content"]] == expected["logprobs"]["content"]
    assert pieces[-1]["routed_experts"] == expected["routed_experts"]
    assert {chunk["system_fingerprint"] for chunk in chunks} == {again["system_fingerprint"]}
    assert_right(expected)


def test_a_rollout_survives_a_killed_worker(server):
    assert_a_rollout_survives_a_killed_worker(server)


@pytest.mark.exhaustive
def test_ranks_that_each_hold_half_of_the_experts_report_them_all(folder, server):
    with Server("serve", folder, *FLAGS, "-tp", 2, "--enable-expert-parallel") as split:
        assert_a_rollout_survives_a_killed_worker(split)
        assert split.complete("a")["system_fingerprint"] != server.complete("a")["system_fingerprint"]


def test_a_result_in_python_replays_on_a_server_with_its_fingerprint(folder, server):
    flags = {"enable_return_routed_experts": True, "logprobs_mode": "processed_logprobs", "speculative_config": "none"}
    with LLM(folder, cpu_threads=1, max_model_len=64, **flags) as llm:
        results = llm.generate([{"prompt_token_ids": PROMPT}] * 2, SamplingParams(n=2, ignore_eos=True), use_tqdm=False)
    assert results[0].seed != results[1].seed
    for result in results:
        reply = server.complete(PROMPT, n=2, ignore_eos=True, seed=result.seed, return_token_ids=True)
        assert reply["system_fingerprint"] == result.system_fingerprint
        for choice, output in zip(reply["choices"], result.outputs, strict=True):
            assert choice["token_ids"] == output.token_ids
            np.testing.assert_array_equal(experts_of(choice), output.routed_experts)
